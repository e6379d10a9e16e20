"""Stands in front of the functions of torch for which it has no hook."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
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


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name not in self.actions:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Function, module: ModuleType) -> None:
        original(module)
        for action in self.actions[module.__name__]:
            action(module)


_watch = _ImportWatch()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with that module, now or once something else imports it."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
    _watch.actions.setdefault(name, []).append(action)
