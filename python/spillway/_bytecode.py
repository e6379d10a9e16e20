"""What a function's bytecode shows that it may do, on any of its branches."""

import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, TypeAlias

Changeable: TypeAlias = Literal["container", "tensor"]

CONSTRUCTORS = {"__init__", "__post_init__"}
_LOADS_BY_NAME = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL"}
_ASSIGNS_GLOBAL = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_ASSIGNS_CELL = {"STORE_DEREF", "DELETE_DEREF"}
_CHANGES_ITEMS = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
# With these, a function can assign what its bytecode does not name.
_ASSIGNS_BY_NAME = {
    *("setattr", "__setattr__", "delattr", "__dict__", "vars", "globals", "exec"),
    *("register_buffer", "register_parameter", "register_module", "add_module"),
}
CHANGES_CONTAINER = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "put", "put_nowait"),
    *("update", "setdefault", "__setitem__", "fill", "sort", "reverse", "rotate", "shuffle"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "next", "send"),
    *("heappush", "heappop"),
}


@dataclass
class Effects:
    # The globals and attributes that it mentions, and those that it takes from its first argument.
    names: set[str] = field(default_factory=set)
    own_attributes: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    # Something that outlasts the call: a global, a variable of an outer function, or an attribute.
    assigned: str | None = None
    # What it changes in place. Which one is not known, since any variable may refer to it.
    changes: set[Changeable] = field(default_factory=set)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _loads(instruction: dis.Instruction, variable: str | None) -> bool:
    # Later versions of Python load two variables with one instruction.
    loaded = instruction.argval
    return ("LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF") and (
        (loaded[-1] if isinstance(loaded, tuple) else loaded) == variable
    )


@functools.cache
def effects_of(code: CodeType) -> Effects:
    effects = Effects()
    first = code.co_varnames[0] if code.co_argcount else None
    # A new object belongs to one call, and so does the context of an autograd function.
    first_is_private = code.co_name in CONSTRUCTORS or first == "ctx"
    has_inputs = "inputs" in code.co_varnames[: code.co_argcount]
    for part in with_nested(code):
        effects.names.update(part.co_names)
        if "getattr" in part.co_names:
            texts = {each for each in part.co_consts if isinstance(each, str)}
            effects.names |= texts
            effects.changes.update(["container"] if texts & CHANGES_CONTAINER else [])
        listing = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        effects.imported.update(each.argval for each in listing if each.opname == "IMPORT_NAME")
        for before, each in itertools.pairwise(listing):
            is_own = _loads(before, first)
            if each.opname in _LOADS_BY_NAME:
                if is_own and each.opname != "LOAD_GLOBAL":
                    effects.own_attributes.add(each.argval)
                # A loss usually takes the labels out of its inputs, which are its own.
                takes_an_input = has_inputs and each.argval == "pop" and _loads(before, "inputs")
                if each.argval in CHANGES_CONTAINER and not takes_an_input:
                    effects.changes.add("container")
            elif each.opname in _ASSIGNS_GLOBAL or (
                each.opname in _ASSIGNS_CELL and each.argval in code.co_freevars
            ):
                effects.assigned = f"`{each.argval}`"
            elif each.opname in _CHANGES_ITEMS:
                effects.changes.update(("container", "tensor"))
            elif each.opname == "BINARY_OP" and each.argrepr in {"+=", "|="}:
                effects.changes.add("container")
            elif each.opname in {"STORE_ATTR", "DELETE_ATTR"} and not (is_own and first_is_private):
                effects.assigned = f"`{each.argval}`"
    if indirect := effects.names & _ASSIGNS_BY_NAME:
        effects.assigned = f"through `{min(indirect)}`"
    if any(name.endswith("_") and not name.startswith("_") for name in effects.names):
        effects.changes.add("tensor")
    return effects
