"""A call of one of the user's functions, while its code is being followed."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import TypeAlias

from spillway._sharing.events import ANY_SLOT, SUPER, Key, Path, Slot
from spillway._sharing.heap import BATCH, Values
from spillway._sharing.objects import Super, distinct
from spillway._sharing.places import ANY, OWN, Use

Arguments: TypeAlias = dict[Slot, Values]


def with_first(first: Sequence[Values], arguments: Arguments) -> Arguments:
    rest = {k + len(first) if isinstance(k, int) else k: each for k, each in arguments.items()}
    return {**dict(enumerate(first)), **rest}


class Frame:
    def __init__(self, function: FunctionType, arguments: Arguments) -> None:
        self.function = function
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))
        self.variables: defaultdict[str, Values] = defaultdict(list)
        # Reads that only feed the next assignment, as in `total += loss`, with their turns.
        self.updates: list[tuple[object, Use, int]] = []
        self.assigned: set[tuple[Path, int]] = set()
        self.loaded: dict[Path, int] = {}  # with the last such turn
        # Each with the turn in which it is first mentioned.
        self.locks: dict[Path, int] = {}

        named, more, more_keywords = inspect.getargs(function.__code__)
        positional = named[: function.__code__.co_argcount]
        defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self.put(name, [default])
        for slot, values in arguments.items():
            names: Sequence[str | None]
            if isinstance(slot, int):
                names = positional[slot : slot + 1] or [more]
            elif slot == ANY_SLOT:
                names = [*(name for at, name in enumerate(named) if at not in arguments), more]
            else:
                names = [slot if slot in named else more_keywords]
            for name in filter(None, names):
                self.put(name, values)

    def put(self, variable: str, values: Iterable[object]) -> None:
        self.variables[variable] = distinct((*self.variables[variable], *values))

    def place_key(self, key: Key) -> Key:
        if key.kind != "variable":
            return key
        values = self.variables[key.name]
        return OWN if len(values) == 1 and values[0] is BATCH else ANY

    def start_of(self, path: Path) -> tuple[Values, list[Key]]:
        """A global is an item of a dict, and an outer function's variable is in a cell."""
        keys = list(map(self.place_key, path.keys))
        code, cells = self.function.__code__, self._cells
        if path.variable.startswith(SUPER) and "__class__" in cells and code.co_argcount:
            kind = cells["__class__"].cell_contents
            return [Super(each, kind) for each in self.variables[code.co_varnames[0]]], keys
        if path.is_local:
            return self.variables[path.variable], keys
        if path.variable in cells:
            return [cells[path.variable]], [Key("attribute", path.variable), *keys]
        # A builtin is not among them.
        return [self.function.__globals__], [Key("text", path.variable), *keys]

    def only_updates(self, read: Path, assigned: Path | None, turn: int) -> bool:
        """Also true for `self.mean = self.sum / n` just after an assignment to `self.sum`."""
        if assigned is None:
            return False
        is_beside = bool(read.keys) and read.holder() == assigned.holder()
        return read == assigned or (is_beside and (read, turn) in self.assigned)
