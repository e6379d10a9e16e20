"""The objects that a micro-batch's code may come upon, with what that code may have put in them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any, TypeAlias

from torch import Tensor, nn

from spillway._sharing.events import Key
from spillway._sharing.objects import (
    Made,
    Property,
    attribute_of,
    distinct,
    has_items,
    is_read_by_library,
    items_of,
)
from spillway._sharing.places import OWN
from spillway._users_code import is_users

# All that a variable or an expression may refer to.
Values: TypeAlias = list[Any]

# Whatever a model or a library makes for a micro-batch.
FRESH = Made(object)
BATCH = Made(object)
# An unknown value with one of these is hardly an object of the user's.
_COMMON_NAMES = {*dir(Tensor), *dir(dict), *dir(list), *dir(str)}
# So many take a few seconds.
_MOST_LOOKUPS = 1_000_000


class Heap:
    def __init__(self, reached: Sequence[object], batch_kinds: set[type]) -> None:
        self._batch_kinds = batch_kinds
        self.instances: defaultdict[type, Values] = defaultdict(list)
        self._having: defaultdict[str, dict[int, object]] = defaultdict(dict)
        self._stored: dict[tuple[int, str], Values] = {}
        self._stand_ins: dict[tuple[int, str], Any] = {}
        self._lookups = 0
        for value in reached:
            if isinstance(value, type | FunctionType | MethodType):
                continue
            self.instances[type(value)].append(value)
            if isinstance(value, nn.Module) or not is_read_by_library(value):
                for name in getattr(value, "__dict__", ()):
                    self._having[name][id(value)] = value

    def size(self) -> int:
        """It grows with all that is made or stored."""
        tables = *self.instances.values(), *self._having.values(), *self._stored.values()
        made = (each[-1] for each in self.instances.values() if isinstance(each[-1], Made))
        return sum(map(len, tables)) + sum(each.is_shared for each in made)

    def make(self, kind: type) -> object:
        if not any(isinstance(each, Made) for each in self.instances[kind]):
            is_singleton = is_users(type(kind)) or is_users(attribute_of(kind, "__new__"))
            self.instances[kind].append(Made(kind, is_shared=is_singleton))
        return self.instances[kind][-1]

    def copy_of(self, container: object) -> object:
        """It has the same items, and changing it changes nothing that is shared."""
        if type(container) is tuple:
            return container
        return self._stand_ins.setdefault((id(container), "copy"), tuple(items_of(container)))

    def missing_item_of(self, holder: object) -> object:
        """It stands for the containers that have yet to be put there."""
        return self._stand_ins.setdefault((id(holder), "missing"), [])

    def owners_of(self, name: str, values: Values) -> Values:
        """A value of unknown origin may be any object that has the attribute asked of it."""
        if any(each is BATCH or each is FRESH for each in values):
            return [*values, *(self.make(kind) for kind in self._batch_kinds if name in dir(kind))]
        if name in _COMMON_NAMES or any(type(each) is not tuple for each in values):
            return values
        found = [*values, *self._having[name].values()]
        for kind, instances in self.instances.items():
            if (is_users(kind) or issubclass(kind, nn.Module)) and hasattr(kind, name):
                found += instances
        return distinct(found)

    def store(self, holder: object, key: Key, values: Values) -> None:
        if holder is FRESH or holder is BATCH:
            return
        place = id(holder), key.name
        self._stored[place] = distinct((*self._stored.get(place, ()), *values))
        if key.kind == "attribute":
            self._having[key.name][id(holder)] = holder

    def look_up(self, holder: object, key: Key) -> Values:
        self._lookups += 1
        if self._lookups > _MOST_LOOKUPS:
            raise RuntimeError("it reaches too many objects")
        if (key == OWN and has_items(holder)) or holder is FRESH or holder is BATCH:
            return [FRESH]
        if isinstance(holder, Tensor):
            return [holder]
        return distinct(
            (*self._present_in(holder, key), *self._stored.get((id(holder), key.name), ()))
        )

    def _present_in(self, holder: object, key: Key) -> Iterable[object]:
        if key.kind == "attribute":
            return [attribute_of(holder, key.name)]
        methods = [attribute_of(holder, name) for name in ("__getitem__", "__iter__", "__next__")]
        if own := [
            each for each in methods if isinstance(each, MethodType) and is_users(each.__func__)
        ]:
            return map(Property, own[:1] if own[0] is methods[0] else own)
        if not isinstance(holder, dict):
            # The key may be a slice.
            return *items_of(holder), self.copy_of(holder) if has_items(holder) else None
        if key.kind == "text" and dict.__contains__(holder, key.name):
            return [dict.get(holder, key.name)]
        missing = self.missing_item_of(holder)
        is_filled_later = key.kind == "text" or not holder or isinstance(holder, defaultdict)
        return *(
            items_of(holder) if key.kind != "text" else ()
        ), missing if is_filled_later else None
