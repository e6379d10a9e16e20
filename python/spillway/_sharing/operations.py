"""A function's bytecode in a form that is the same for every version of Python."""

import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

# Instructions that are not listed keep their own names.
_NAMES = {
    "load local": ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"),
    "load outer": ("LOAD_GLOBAL",),
    "load constant": ("LOAD_CONST",),
    "load attribute": ("LOAD_ATTR", "LOAD_METHOD"),
    "load item": ("BINARY_SUBSCR", "BINARY_SLICE"),
    "store local": ("STORE_FAST", "STORE_DEREF"),
    "store outer": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "store attribute": ("STORE_ATTR",),
    "store item": ("STORE_SUBSCR", "STORE_SLICE"),
    "delete attribute": ("DELETE_ATTR",),
    "delete item": ("DELETE_SUBSCR",),
    "call": ("CALL", "CALL_KW", "CALL_FUNCTION_EX"),
    "return": ("RETURN_VALUE", "YIELD_VALUE"),
}
_NAME_OF = {instruction: name for name, listed in _NAMES.items() for instruction in listed}
_HAVE_NO_RESULT = ("store", "delete", "return", "POP_", "JUMP_", "END_", "RAISE", "RERAISE")
_MAY_ADD_TO_STACK = {"load attribute", "UNPACK_SEQUENCE", "UNPACK_EX", "BEFORE_WITH"}
_LEFT_OUT = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}


@dataclass
class Operation:
    name: str
    # That of a jump is an offset. That of a call has the position or the keyword of each argument,
    # and is None if they come from `*args` or `**kwargs`.
    value: Any
    offset: int
    depth: int  # of the stack, after it
    is_in_loop: bool


def _with_depths(code: CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    depth, depths_after_jumps = 0, dict[int, int]()
    for each in dis.get_instructions(code):
        depth = depths_after_jumps.get(each.offset, depth)
        if each.opcode in dis.hasjrel:
            jumped = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
            depths_after_jumps[each.argval] = jumped
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        yield each, depth


def operations_of(code: CodeType, outer: set[str]) -> list[Operation]:
    """`outer` has the variables of enclosing functions that outlast a call of this one."""
    listing = list(_with_depths(code))
    loops = [range(each.argval, each.offset) for each, _ in listing if "BACKWARD" in each.opname]
    found: list[Operation] = []
    keywords: tuple[str, ...] = ()
    for each, depth in listing:
        is_in_loop = any(each.offset in loop for loop in loops)
        name = _NAME_OF.get(each.opname, each.opname)
        new = Operation(name, each.argval, each.offset, depth, is_in_loop)
        if name == "KW_NAMES":
            keywords = code.co_consts[each.arg or 0]
        elif name == "call" and found[-1].name == "LOAD_SPECIAL":
            # Later versions spell out the start of a `with` block.
            while found.pop().name != "COPY":
                pass
            new.name = "BEFORE_WITH"
        elif each.opname in {"CALL", "CALL_KW"}:
            keywords = found.pop().value if each.opname == "CALL_KW" else keywords
            new.value, keywords = [*range(each.argval - len(keywords)), *keywords], ()
        elif name == "call":
            new.value = None
        elif each.opname.endswith("_DEREF") and each.argval in outer:
            new.name = "load outer" if name == "load local" else "store outer"
        elif name == "BINARY_OP" and each.argrepr == "[]":
            new.name = "load item"
        elif "_FAST" in name and isinstance(each.argval, tuple):
            # One instruction loads or stores two variables.
            first, new.name = (f"{half.lower()} local" for half in re.findall("LOAD|STORE", name))
            between = depth - 1 if new.name == "load local" else depth + 1
            found.append(replace(new, name=first, value=each.argval[0], depth=between))
            new.value = each.argval[1]
        if name not in _LEFT_OUT:
            found.append(new)
    return found


def consumer_of(operations: list[Operation], index: int) -> int:
    """The operation that takes the result of that one off the stack, or that one if it has none."""
    if operations[index].name.startswith(_HAVE_NO_RESULT):
        return index
    depth = operations[index].depth
    for later in range(index + 1, len(operations)):
        each = operations[later]
        if each.name == "JUMP_FORWARD" and each.depth == depth:
            # In `a if c else b`, whatever takes `b` takes `a`.
            join = next(at for at, other in enumerate(operations) if other.offset >= each.value)
            return consumer_of(operations, join - 1) if join - 1 > later else later
        # A condition in a later operand leaves this one where it is.
        is_condition = "JUMP_IF" in each.name.replace("FORWARD_", "") or (
            each.name == "POP_TOP" and "JUMP" in operations[later - 1].name
        )
        if each.depth <= depth - is_condition or (
            later == index + 1 and each.name in _MAY_ADD_TO_STACK
        ):
            return later
    return index
