"""Stands in front of the functions of torch for which it has no hook."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Function) -> Function:
    """`wrapper` gets what was there as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    return wrapped


def wrap_everywhere(owner: object, wrappers: Mapping[str, Function]) -> None:
    """The same, also for the modules that have imported those functions by name."""
    originals = {name: getattr(owner, name) for name in wrappers}
    replacements = {id(originals[name]): wrap(owner, name, wrappers[name]) for name in wrappers}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", None)
        for name, value in list(names.items()) if isinstance(names, dict) else ():
            if id(value) in replacements:
                setattr(module, name, replacements[id(value)])
