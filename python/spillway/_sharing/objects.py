"""Looks into a user's objects as their code would, without running any of it."""

import argparse
import io
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

from spillway._users_code import SCALARS, first_items_of, is_container, is_users

# No library reads these of its own accord.
_PASSIVE = CellType, SimpleNamespace, argparse.Namespace, threading.local, tuple, Tensor


@dataclass(eq=False)
class Made:
    """Stands for the objects of a class that the code makes."""

    kind: type
    is_shared: bool = False  # as a singleton or a cached result is


@dataclass(frozen=True)
class Property:
    getter: MethodType


@dataclass(frozen=True)
class Super:
    owner: object
    kind: object  # in which the method is defined


def identity(value: object) -> object:
    """Python makes a new object each time that it binds a method."""
    return (id(value.__func__), id(value.__self__)) if type(value) is MethodType else id(value)


def distinct(values: Iterable[object]) -> list[Any]:
    """Those that can hold anything."""
    kept = (each for each in values if each is not None and type(each) not in SCALARS)
    return list({identity(each): each for each in kept}.values())


def classes_of(value: object) -> tuple[type, ...]:
    if isinstance(value, Made):
        return value.kind.__mro__
    if isinstance(value, Super):
        classes = classes_of(value.owner)
        return classes[classes.index(value.kind) + 1 :] if value.kind in classes else ()
    return (value if isinstance(value, type) else type(value)).__mro__


def has_items(value: object) -> bool:
    return is_container(value) or isinstance(value, tuple | nn.ModuleList | nn.Sequential)


def changes_when_used(value: object) -> bool:
    is_random = isinstance(value, random.Random) or type(value).__module__.startswith(
        "numpy.random"
    )
    return is_random or (isinstance(value, Iterator) and not isinstance(value, io.IOBase))


def is_read_by_library(value: object) -> bool:
    is_passive = isinstance(value, (Made, *_PASSIVE)) or is_container(value)
    return not (is_passive or is_users(value) or changes_when_used(value))


def has_weights(value: object) -> bool:
    """It is a parameter, a module with one, or another object that has a module."""
    if isinstance(value, Super):
        return has_weights(value.owner)
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    if isinstance(value, nn.Parameter):
        return True
    own = {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
    return any(isinstance(each, nn.Module) for each in own.values())


def items_of(value: object) -> Iterable[object]:
    """A pair counts as its parts too, since a loop may unpack it."""
    items = list(value.children() if isinstance(value, nn.Module) else first_items_of(value))
    return *items, *(part for each in items if type(each) is tuple for part in each)


def parts_of(batch: object) -> list[object]:
    return distinct((batch, *items_of(batch), *getattr(batch, "__dict__", {}).values()))


def attribute_of(value: object, name: str) -> object:
    """None if it has no such attribute. A cell has its contents under any name."""
    if isinstance(value, CellType):
        with suppress(ValueError):  # it has no value yet
            return value.cell_contents
    own = {} if isinstance(value, type | Made | Super) else getattr(value, "__dict__", {})
    tables = [own[each] for each in ("_modules", "_parameters") if isinstance(value, nn.Module)]
    for table in (own, *tables):
        if name in table:
            return table[name]
    for table in map(vars, classes_of(value)):
        if name in table:
            return _bound(table[name], value.owner if isinstance(value, Super) else value, name)
    # A wrapper, as of `torch.compile` or peft, passes on what it does not have.
    if isinstance(value, nn.Module) and type(value).__getattr__ is not nn.Module.__getattr__:
        found = (attribute_of(each, name) for each in value.children())
        return next((each for each in found if each is not None), None)
    return dict.get(value, name) if isinstance(value, dict) else None


def _bound(definition: object, owner: object, name: str) -> object:
    match definition:
        case FunctionType() if not isinstance(owner, type):
            return MethodType(definition, owner)
        case property() if definition.fget and not isinstance(owner, type):
            return Property(MethodType(definition.fget, owner))
        case classmethod():
            return MethodType(definition.__func__, classes_of(owner)[0])
        case staticmethod():
            return definition.__func__
        case MemberDescriptorType():
            return getattr(owner, name, None)
    return definition
