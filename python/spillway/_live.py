"""Finds objects to which Spillway has been given no reference."""

import functools
import gc
from collections.abc import Callable
from typing import Any


def live_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Those of this process whose class is wanted. It takes about a tenth of a second."""
    cached: Callable[[type], bool] = functools.cache(is_wanted)
    return [each for each in gc.get_objects() if cached(type(each))]
