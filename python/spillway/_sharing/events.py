"""The loads, stores and calls that a function's bytecode has, on any of its branches."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

from spillway._bytecode import with_nested
from spillway._sharing.operations import consumer_of, operations_of

# The variable that gets what the function returns or yields. Values that are on their way to a call
# or a store have variables too, with a `#` in their names.
RESULT = "#result"
# For an argument that may go to any parameter, as in a call with `*args`.
ANY_SLOT = "*"
SUPER = "super()#"
GETS_ATTRIBUTE = {"getattr", "hasattr"}
# These pack the arguments of such a call.
_PACKS = ("BUILD_", "LIST_", "DICT_MERGE", "CALL_INTRINSIC")
# The parameter of a comprehension. Here it has the items, and not their iterator.
_ITEM = ".0"
_MAKES_FUNCTION = {"MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"}
_ENDS_STATEMENT = ("store", "delete", "return", "POP_", "JUMP_", "FOR_ITER")

Slot: TypeAlias = int | str


class Key(NamedTuple):
    """An attribute, or an item by a constant text, by a local variable or by anything else."""

    kind: Literal["attribute", "text", "variable", "any"]
    name: str = ""

    def __str__(self) -> str:
        forms = {"attribute": ".{}", "text": "[{!r}]", "variable": "[{}]", "any": "[...]"}
        return forms[self.kind].format(self.name)


class Path(NamedTuple):
    """Such as `self.totals["loss"]`."""

    variable: str
    is_local: bool
    keys: tuple[Key, ...] = ()

    def holder(self) -> "Path":
        return self._replace(keys=self.keys[:-1])

    def __str__(self) -> str:
        return "".join(map(str, (self.variable.partition("#")[0], *self.keys)))


class Load(NamedTuple):
    path: Path
    value_goes_to: tuple[str, ...] = ()
    items_go_to: tuple[str, ...] = ()
    uses_contents: bool = False  # as an operator or a display does
    feeds: Path | None = None  # what its statement assigns


class Store(NamedTuple):
    path: Path
    value: str
    # After `if key not in cache` or `if cached is None`, whoever comes first fills it for all.
    fills_cache: bool


class Call(NamedTuple):
    function: Path | None
    arguments: dict[Slot, str]
    key: Key  # in `table.get(key)` or `getattr(owner, key)`
    result: str


Event: TypeAlias = Load | Store | Call
# Events that follow each other, after whether they are in a loop.
Block: TypeAlias = tuple[bool, list[Event]]


def _is_comprehension(code: CodeType) -> bool:
    return code.co_varnames[:1] == (_ITEM,)


class _Reader:
    """Follows each value from where it is loaded to the operation that uses it."""

    def __init__(self, code: CodeType, outer: set[str]) -> None:
        self._id, self._outer = id(code), outer
        self._all = operations_of(code, outer)
        self._consumers = [consumer_of(self._all, index) for index in range(len(self._all))]
        # Of a call, the first is the function.
        self._operands: defaultdict[int, list[int]] = defaultdict(list)
        for index, consumer in enumerate(self._consumers):
            self._operands[consumer].append(index)
        self._paths: dict[int, Path] = {}  # by their last operations
        self._augmented: dict[int, Path] = {}  # by the last operations of their holders
        for index, each in enumerate(self._all):
            if each.name in {"load local", "load outer", "store outer"}:
                self._follow(index, Path(each.value, is_local=each.name == "load local"))
            elif each.name == "call":
                self._follow(index, Path(self._result_of(index), is_local=True))
            elif each.name in {"IMPORT_FROM", "LOAD_SUPER_ATTR"}:
                root = "(...)#" if each.name == "IMPORT_FROM" else SUPER
                self._follow(index, Path(root, True, (Key("attribute", each.value),)))
            elif each.name in {"BINARY_OP", "COMPARE_OP", "load constant"} and self._is_holder(
                index
            ):
                self._follow(index, Path("(...)#", is_local=True))

    def blocks(self) -> Iterator[Block]:
        indices = range(len(self._all))
        for is_in_loop, block in itertools.groupby(indices, lambda at: self._all[at].is_in_loop):
            yield is_in_loop, [event for index in block for event in self._events_at(index)]

    def _events_at(self, index: int) -> Iterator[Event]:
        if self._all[index].name == "call":
            yield from self._events_of_call(index)
        if path := self._augmented.get(index):
            yield Load(path, feeds=path)
        if (path := self._paths.get(index)) and self._writes(index):
            yield Store(path, self._variable(index), self._fills_cache(index, path))
        elif path and not self._is_called(index):
            yield self._load(index, path)

    def _events_of_call(self, index: int) -> Iterator[Event]:
        operands = [self._all[at] for at in self._operands[index]] or [self._all[index]]
        if operands[0].name in _MAKES_FUNCTION:
            earlier = reversed(self._all[: self._first_operand(index)])
            code = next(each.value for each in earlier if isinstance(each.value, CodeType))
            if _is_comprehension(code):
                yield from [
                    each for _, block in _Reader(code, self._outer).blocks() for each in block
                ] * 2
                return
        # Whoever gets a function that is defined here may call it, and that may run the model.
        if any(each.name in _MAKES_FUNCTION for each in operands):
            yield Call(None, {}, Key("any"), self._variable(index))
        # The end of a `with` block is a call whose first operand is None.
        if (operands[0].name, operands[0].value) != ("load constant", None):
            yield self._call(index)

    def _first_operand(self, index: int) -> int:
        return next(iter(self._operands[index]), index)

    def _variable(self, index: int, slot: Slot = "") -> str:
        return f"#{self._id} {index} {slot}"

    def _result_of(self, call: int) -> str:
        return f"{self._paths.get(self._first_operand(call), '')}(){self._variable(call)}"

    def _writes(self, index: int) -> bool:
        return self._all[index].name.startswith(("store", "delete"))

    def _is_called(self, index: int) -> bool:
        consumer = self._consumers[index]
        return self._all[consumer].name == "call" and self._first_operand(consumer) == index

    def _is_holder(self, index: int) -> bool:
        """Whether its consumer loads, stores or deletes one of its attributes or items."""
        consumer = self._consumers[index]
        action, _, target = self._all[consumer].name.partition(" ")
        if target not in {"attribute", "item"}:
            return False
        # The place in the stack tells a holder from a key, and from the value that is stored.
        is_augmented = self._all[consumer - 1].name == "SWAP"
        drop = {"load": 0, "delete": 1, "store": 1 if is_augmented else 2}[action]
        is_method = self._all[consumer].name == "load attribute"
        return is_method or self._all[consumer].depth == self._all[index].depth - drop

    def _key(self, holder: int, access: int) -> Key:
        if self._all[access].name.endswith("attribute"):
            return Key("attribute", self._all[access].value)
        key = self._all[holder + 1]
        if self._consumers[holder + 1] == access and isinstance(key.value, str):
            if key.name == "load constant":
                return Key("text", key.value)
            if key.name == "load local":
                return Key("variable", key.value)
        return Key("any")

    def _follow(self, last: int, path: Path) -> None:
        while not self._writes(last) and self._is_holder(last):
            holder, last = last, self._consumers[last]
            path = path._replace(keys=(*path.keys, self._key(holder, last)))
            if self._writes(last) and self._all[last - 1].name == "SWAP":
                self._augmented[holder] = path
        self._paths[last] = path

    def _load(self, index: int, path: Path) -> Load:
        consumer = self._consumers[index]
        name = self._all[consumer].name
        rest = range(consumer, len(self._all))
        end = next((at for at in rest if self._all[at].name.startswith(_ENDS_STATEMENT)), consumer)
        feeds = self._paths.get(end) if self._writes(end) else None
        is_looped = self._all[end].name == "FOR_ITER"
        stored_to = self._targets(next((at for at in rest if self._writes(at)), consumer))
        values: tuple[str, ...] = ()
        items: tuple[str, ...] = ()
        is_bound = path.variable == _ITEM or (name == "BEFORE_WITH" and self._writes(end))
        if is_bound or (is_looped and name.startswith("BUILD_")):
            values = stored_to
        elif name.startswith("UNPACK") or (is_looped and name in {"GET_ITER", "BINARY_OP"}):
            items = stored_to
        elif name == "GET_ITER":
            items = (_ITEM,)
        elif name in {"CONTAINS_OP", "load item"}:
            items = (self._variable(consumer),)  # It needs the container, and no item's contents.
        elif name.startswith(("store", "return")):
            values = self._targets(consumer)
        elif (argument := self._argument(index)) is not None:
            values = (argument,)
        else:
            is_used = not name.endswith(("NONE", "IS_OP", "POP_TOP"))
            return Load(path, self._packed_argument(index, path), (), is_used, feeds)
        return Load(path, values, items, feeds=feeds)

    def _argument(self, index: int) -> str | None:
        call = self._consumers[index]
        slots = self._all[call].value if self._all[call].name == "call" else None
        from_last = self._all[call - 1].depth - self._all[index].depth
        if slots and from_last in range(len(slots)):
            return self._variable(call, slots[-1 - from_last])
        return None

    def _packed_argument(self, index: int, path: Path) -> tuple[str, ...]:
        """In a call with `*` or `**`. A local that is spread there stands for its items."""
        call = self._consumers[index]
        is_spread = self._all[call].name in {"call", "DICT_MERGE", "LIST_EXTEND"}
        while self._all[call].name.startswith(_PACKS):
            call = self._consumers[call]
        is_packed = self._all[call].name == "call" and self._all[call].value is None
        is_passed = is_packed and (not is_spread or (path.is_local and not path.keys))
        return (self._variable(call, ANY_SLOT),) if is_passed else ()

    def _targets(self, first: int) -> tuple[str, ...]:
        if self._all[first].name == "return":
            return (RESULT,)
        stores = itertools.takewhile(lambda each: each.name == "store local", self._all[first:])
        return tuple(each.value for each in stores) or (self._variable(first),)

    def _call(self, index: int) -> Call:
        path, slots = self._paths.get(self._first_operand(index)), self._all[index].value
        arguments = {each: self._variable(index, each) for each in slots or [ANY_SLOT]}
        before_key = self._operands[index][str(path) in GETS_ATTRIBUTE :]
        key = self._key(before_key[0], index) if before_key else Key("any")
        return Call(path, arguments, key, self._result_of(index))

    def _fills_cache(self, store: int, path: Path) -> bool:
        """Whether it is the first store that runs only if a test has found nothing in its place."""
        for index in range(store - 1, 0, -1):
            jump, test = self._all[index], self._all[index - 1]
            if self._writes(index) and self._paths.get(index) == path:
                return False
            if test.name == "CONTAINS_OP" and self._paths.get(index - 2) == path.holder():
                jumps_if_missing = bool(test.value) == jump.name.endswith("IF_TRUE")
            elif jump.name.endswith("NONE") and self._paths.get(index - 1) == path:
                jumps_if_missing = not jump.name.endswith("NOT_NONE")
            else:
                continue
            if not jump.name.startswith("POP_JUMP"):
                return False
            skipped = [each for each in self._all[index + 1 :] if each.offset < jump.value]
            if jumps_if_missing:
                return (
                    bool(skipped) and skipped[-1].name == "return" and index + len(skipped) < store
                )
            # With `or`, another jump leads to the same branch.
            entries = {each.value for each in self._all if "JUMP" in each.name}
            return store <= index + len(skipped) and skipped[0].offset not in entries
        return False


@functools.cache
def events_of(code: CodeType) -> list[list[Block]]:
    """Its own blocks, and then those of each function that it defines, which share its names."""
    parts = (part for part in with_nested(code) if not _is_comprehension(part))
    return [list(_Reader(part, set(code.co_freevars)).blocks()) for part in parts]
