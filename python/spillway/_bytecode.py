"""What a function's bytecode shows that it may do, on any of its branches."""

import dis
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, TypeAlias

Changeable: TypeAlias = Literal["container", "tensor"]

CONSTRUCTORS = {"__init__", "__post_init__"}
_LOADS_BY_NAME = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL"}
_CHANGES_ITEMS = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
# With these, a function can assign what its bytecode does not name.
_ASSIGNS_BY_NAME = {
    *("setattr", "__setattr__", "delattr", "__dict__", "vars", "globals", "exec"),
    *("register_buffer", "register_parameter", "register_module", "add_module"),
}
_CHANGES_CONTAINER = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "put", "put_nowait"),
    *("update", "setdefault", "__setitem__", "fill", "sort", "reverse", "rotate", "shuffle"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "next", "send"),
    *("heappush", "heappop"),
}
# What may be called to add a loss or a count to a total. None of it runs a model.
_RUNS_NO_MODEL = {
    *("item", "detach", "cpu", "float", "double", "int", "long", "len", "numel", "size"),
    *("sum", "mean", "max", "min", "argmax", "abs", "round", "eq", "ne"),
}


@dataclass
class Effects:
    # The globals and attributes that it mentions, and those that it takes from its first argument.
    names: set[str] = field(default_factory=set)
    own_attributes: set[str] = field(default_factory=set)
    # Something that outlasts the call: a global, a variable of an outer function, or an attribute.
    assigned: str | None = None
    # What it changes in place. Which one is not known, since any variable may refer to it.
    changes: set[Changeable] = field(default_factory=set)
    # The globals and variables of outer functions that it assigns, and those whose value it needs
    # for more than to add to it at once.
    assigned_variables: set[str] = field(default_factory=set)
    needed_variables: set[str] = field(default_factory=set)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _loads(instruction: dis.Instruction, variable: str | None) -> bool:
    # Later versions of Python load two variables with one instruction.
    loaded = instruction.argval
    return ("LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF") and (
        (loaded[-1] if isinstance(loaded, tuple) else loaded) == variable
    )


def _only_adds_to(variable: str, following: Iterable[dis.Instruction]) -> bool:
    """Whether the statement that has loaded it stores it again, and calls no model in between."""
    unknown_calls = 0
    for each in following:
        if each.opname.startswith(("STORE_", "POP_", "RETURN_", "JUMP_", "FOR_ITER")):
            stores = each.opname in {"STORE_GLOBAL", "STORE_DEREF"} and each.argval == variable
            return stores and not unknown_calls
        unknown_calls += each.opname in {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
        is_callee = each.opname == "LOAD_METHOD" or (
            each.opname in _LOADS_BY_NAME and "NULL" in each.argrepr
        )
        unknown_calls -= is_callee and each.argval in _RUNS_NO_MODEL
    return False


def _note_variables(effects: Effects, listing: list[dis.Instruction], outer: set[str]) -> None:
    for index, each in enumerate(listing, start=1):
        action, _, target = each.opname.partition("_")
        if target == "GLOBAL" or (target == "DEREF" and each.argval in outer):
            if action != "LOAD":
                effects.assigned_variables.add(each.argval)
                effects.assigned = f"`{each.argval}`"
            elif not _only_adds_to(each.argval, itertools.islice(listing, index, None)):
                effects.needed_variables.add(each.argval)


@functools.cache
def effects_of(code: CodeType) -> Effects:
    effects = Effects()
    first = code.co_varnames[0] if code.co_argcount else None
    # A new object belongs to one call, and so does the context of an autograd function.
    first_is_private = code.co_name in CONSTRUCTORS or first == "ctx"
    has_inputs = "inputs" in code.co_varnames[: code.co_argcount]
    for part in _with_nested(code):
        effects.names.update(part.co_names)
        if "getattr" in part.co_names:
            texts = {each for each in part.co_consts if isinstance(each, str)}
            effects.names |= texts
            effects.changes.update(["container"] if texts & _CHANGES_CONTAINER else [])
        listing = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        _note_variables(effects, listing, set(code.co_freevars))
        for before, each in itertools.pairwise(listing):
            is_own = _loads(before, first)
            if each.opname in _LOADS_BY_NAME:
                if is_own and each.opname != "LOAD_GLOBAL":
                    effects.own_attributes.add(each.argval)
                # A loss usually takes the labels out of its inputs, which are its own.
                takes_an_input = has_inputs and each.argval == "pop" and _loads(before, "inputs")
                if each.argval in _CHANGES_CONTAINER and not takes_an_input:
                    effects.changes.add("container")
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
