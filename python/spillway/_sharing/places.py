"""The reads and writes of what micro-batches share, and which of them taking turns would cross."""

import threading
from collections import defaultdict
from types import ModuleType
from typing import NamedTuple

from torch import Tensor, nn

from spillway._sharing.events import Key
from spillway._sharing.objects import Made, classes_of, is_read_by_library

ANY = Key("any")
# The item that belongs to one micro-batch, as in `results[index]`.
OWN = Key("variable")


class Use(NamedTuple):
    key: Key
    # The number of times that the micro-batch may have handed over before, or None if not known.
    # All of them go through one turn in the plain loop's order.
    turn: int | None = None

    def may_cross(self, other: "Use") -> bool:
        keys = self.key, other.key
        if OWN in keys:
            overlaps = self.key != other.key
        else:
            overlaps = ANY in keys or self.key.name == other.key.name
        return overlaps and (self.turn is None or self.turn != other.turn)


def _identity(holder: object) -> int:
    """A module's attributes are the globals of its functions."""
    return id(vars(holder) if isinstance(holder, ModuleType) else holder)


def _needs_no_care(holder: object, key: Key) -> bool:
    """Whether it is the micro-batch's own, or `interleave` sees the change as it happens."""
    if isinstance(holder, Tensor):
        return key.kind != "attribute" or hasattr(Tensor, key.name)
    if isinstance(holder, Made):
        return not holder.is_shared
    return isinstance(holder, nn.Module | threading.local | tuple)


class Places:
    """A place is a key of a holder. The holders have to outlast this."""

    def __init__(self) -> None:
        self._reads: defaultdict[int, set[Use]] = defaultdict(set)
        self._writes: defaultdict[int, dict[Use, str]] = defaultdict(dict)
        self._allowed: defaultdict[int, set[Key]] = defaultdict(set)
        self._hazard: str | None = None

    def read(self, holder: object, use: Use) -> None:
        self._reads[_identity(holder)].add(use)
        for kind in classes_of(holder) if use.key.kind == "attribute" else ():
            self._reads[id(kind)].add(use)

    def write(self, holder: object, use: Use, words: str) -> None:
        if not _needs_no_care(holder, use.key):
            self._writes[_identity(holder)].setdefault(use, words)
            if is_read_by_library(holder):
                self.read(holder, Use(use.key))

    def allow_change(self, holder: object, key: Key) -> None:
        """For one that harms nobody, as of a cache."""
        self._allowed[_identity(holder)].add(key)

    def note_hazard(self, words: str) -> None:
        self._hazard = self._hazard or words

    def may_change(self, holder: object, key: object) -> bool:
        """Whether the code has been found to write that attribute or item."""
        written = (use.key for use in self._writes[_identity(holder)])
        keys = {*written, *self._allowed[_identity(holder)]}
        is_viewed = isinstance(holder, threading.local)
        return is_viewed or any(each in (ANY, OWN) or each.name == key for each in keys)

    def find_hazard(self) -> str | None:
        for holder, writes in self._writes.items():
            for write, words in writes.items():
                if any(map(write.may_cross, self._reads[holder])):
                    return f"{words}, and another micro-batch may need what that changes"
        return self._hazard
