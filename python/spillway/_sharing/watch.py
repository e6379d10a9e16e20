"""Notices the changes of shared objects that reading the user's code has not foreseen."""

import itertools
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from spillway._sharing.objects import is_read_by_library
from spillway._sharing.places import Places
from spillway._users_code import Named

# Of a longer container, only the first entries are compared.
_MOST_ENTRIES = 1024


class Change(NamedTuple):
    name: str
    # Such as a cache's first entry, or the first value of what will be replaced from then on.
    is_new_key: bool


def _entries_of(value: Any) -> dict[object, object]:
    if isinstance(value, dict):
        return dict(itertools.islice(dict.items(value), _MOST_ENTRIES))
    if isinstance(value, list | deque | set):
        return dict(enumerate(itertools.islice(value, _MOST_ENTRIES)))
    return dict(vars(value))


def _is_watched(value: object) -> bool:
    if isinstance(value, dict | list | deque | set):
        return True
    is_code = isinstance(value, type | FunctionType | MethodType)
    has_attributes = type(value).__dictoffset__ != 0 and not isinstance(value, nn.Module | Tensor)
    return has_attributes and not is_code and not is_read_by_library(value)


class Watch:
    def __init__(self, shared: Iterable[Named], foreseen: Places) -> None:
        self._foreseen = foreseen
        self._seen = [(name, each, _entries_of(each)) for name, each in shared if _is_watched(each)]

    def next_change(self) -> Change | None:
        """One since the last call. A replaced value comes before a new key."""
        changes = []
        for name, holder, before in self._seen:
            now = _entries_of(holder)
            for key in before.keys() | now.keys():
                is_same = key in before and key in now and before[key] is now[key]
                if not is_same and not self._foreseen.may_change(holder, key):
                    whole = f"{name}.{key}".lstrip(".") if isinstance(key, str) else name
                    changes.append(Change(whole, key not in before))
            before.clear()
            before.update(now)
        return min(changes, key=lambda each: each.is_new_key, default=None)
