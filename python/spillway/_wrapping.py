"""Stands in front of the functions of torch for which it has no hook."""

import functools
from collections.abc import Callable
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
