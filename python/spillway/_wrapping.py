"""Stands in front of the functions of torch for which it has no hook."""

import functools
import importlib.abc
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]


def wrapping(original: Function, wrapper: Function) -> Function:
    """`wrapper` gets the original as its first argument."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def wrap(owner: object, name: str, wrapper: Function) -> Function:
    wrapped = wrapping(getattr(owner, name), wrapper)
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


class Replacements:
    """Attributes that have other values for as long as any thread is within `with` this."""

    def __init__(self, replace: Callable[[], Iterable[tuple[object, str, object]]]) -> None:
        """Each time that they begin, `replace` gives their owners, their names and the values."""
        self._replace = replace
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            for owner, name, value in () if self._users else list(self._replace()):
                self._undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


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
