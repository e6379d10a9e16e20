"""Decides whether the micro-batches of one call of `interleave` may take turns."""

import functools
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spillway._sharing.interpreter import follow
from spillway._sharing.objects import parts_of
from spillway._sharing.watch import Watch
from spillway._users_code import is_users, reached_by, reason_against_turns, say_no_turns

_say_once = functools.cache(say_no_turns)


def kind_of(work: Any) -> int:
    """The same for every closure of one function."""
    while isinstance(work, functools.partial):
        work = work.func
    return id(getattr(work, "__code__", type(work)))


class Sharing:
    """It reads the code first, and then watches shared objects for changes that it has missed."""

    def __init__(
        self, work: object, batches: Sequence[object], seen: dict[int, str], *, quiet: bool
    ) -> None:
        """`seen` has the reasons that earlier calls have found by watching, by the kind of work."""
        self._kind, self._seen, self._quiet = kind_of(work), seen, quiet
        self._thread_locals: list[tuple[threading.local, dict[str, Any]]] = []
        self._watch: Watch | None = None
        self.reason = reason_against_turns(lambda: self._read(work, batches))
        self._refuse(self.reason or seen.get(self._kind))

    def _read(self, work: object, batches: Sequence[object]) -> str | None:
        parts = [part for batch in batches for part in parts_of(batch)]
        counts = Counter(map(id, parts))
        in_several = (part for part in parts if counts[id(part)] > 1)
        kinds = set(filter(is_users, set(map(type, parts))))
        reached = reached_by(work, *in_several, *kinds)
        values = [value for _, value in reached]
        self._thread_locals = [(v, vars(v)) for v in values if isinstance(v, threading.local)]
        places = follow(work, batches, kinds, values)
        if (hazard := places.find_hazard()) is None:
            self._watch = Watch((each for each in reached if counts[id(each[1])] != 1), places)
        return hazard

    def _refuse(self, reason: str | None) -> None:
        self.reason = self.reason or reason
        if reason and not self._quiet:
            _say_once(reason)

    def copy_thread_locals(self) -> None:
        """Gives this thread the caller's values."""
        for local, callers in self._thread_locals:
            vars(local).clear()
            vars(local).update(callers)

    def look_for_changes(self) -> None:
        """Call it while no micro-batch runs."""
        change = None
        with suppress(RuntimeError):  # another thread has changed the size of a container
            change = self._watch.next_change() if self._watch else None
        if change is not None:
            reason = f"they change `{change.name}` in code that Spillway cannot follow"
            self._refuse(reason)
            if not change.is_new_key:
                self._seen[self._kind] = reason
