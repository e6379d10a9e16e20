"""Undoes what a dry run does to the Python objects that training depends on.

The LibTorch layer puts back the values of tensors. This puts back attributes and, for objects with
a `state_dict`, the containers that they lead to.
"""

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from spillway._live import live_objects
from spillway._state import ParameterState
from spillway._users_code import is_users, reached_by


def _has_state(kind: type) -> bool:
    if issubclass(kind, random.SystemRandom):
        return False
    numpy = sys.modules.get("numpy.random")
    generators = () if numpy is None else (numpy.BitGenerator, numpy.RandomState)
    return issubclass(kind, (ParameterState, random.Random, *generators)) or any(
        "load_state_dict" in vars(base) for base in kind.__mro__
    )


def _is_lazy(owner: Any) -> bool:
    """Such a module gets its parameters and its class in its first call, for good."""
    return (
        issubclass(type(owner), torch.nn.modules.lazy.LazyModuleMixin)
        and owner.has_uninitialized_params()
    )


def _holds_optimizer(owner: object) -> bool:
    """As a schedule or a trainer that the user has written does."""
    return any(issubclass(type(each), torch.optim.Optimizer) for each in vars(owner).values())


def _users_objects(steps: Iterable[object]) -> list[object]:
    """Those with attributes that the steps can get at."""
    reached = []
    with suppress(Exception):  # A user's object may raise anything when it is looked at.
        reached = [value for _, value in reached_by(*steps)]
    data = (each for each in reached if not isinstance(each, type | FunctionType | ModuleType))
    return [each for each in data if type(each).__dictoffset__ != 0 and is_users(each)]


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        kind = OrderedDict if isinstance(container, OrderedDict) else dict
        return [each for pair in kind.items(container) for each in pair]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, dict):
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        kind.clear(container)
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            kind.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


class Snapshot:
    def __init__(self, steps: Iterable[object]) -> None:
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._put_back: list[Callable[[], object]] = []
        in_modules: set[int] = set()
        for owner in live_objects(_has_state):
            if isinstance(owner, random.Random):
                self._keep(owner.setstate, owner.getstate())
            elif type(owner).__module__.startswith("numpy."):
                self._keep_numpy(owner)
            elif not _is_lazy(owner):
                self._keep_containers(getattr(owner, "__dict__", None))
            if isinstance(owner, torch.optim.Optimizer):
                self._keep_gradients(owner)
            elif isinstance(owner, torch.nn.Module):
                in_modules.update(map(id, vars(owner).values()))
        # Only their attributes, since their containers may hold a whole dataset.
        for owner in _users_objects(steps):
            if not _is_lazy(owner) and (id(owner) in in_modules or _holds_optimizer(owner)):
                self._containers.setdefault(id(vars(owner)), (vars(owner), _contents(vars(owner))))

    def restore(self) -> None:
        for container, contents in self._containers.values():
            now = _contents(container)
            if list(map(id, now)) != list(map(id, contents)):
                _refill(container, contents)
        for action in self._put_back:
            action()

    def _keep(self, put: Callable[[Any], object], state: object) -> None:
        self._put_back.append(lambda: put(state))

    def _keep_numpy(self, generator: Any) -> None:
        if hasattr(generator, "set_state"):
            self._keep(generator.set_state, generator.get_state(legacy=False))
        else:
            self._keep(lambda state: setattr(generator, "state", state), generator.state)

    def _keep_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Its `zero_grad` may drop them before any operation has seen their parameters."""

        def put(gradients: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            for parameter, gradient in gradients:
                if parameter.grad is not gradient:
                    parameter.grad = gradient

        groups = vars(optimizer).get("param_groups", ())
        leaves = [each for group in groups for each in group["params"] if each.is_leaf]
        self._keep(put, [(each, each.grad) for each in leaves if each.grad is not None])

    def _keep_containers(self, start: object) -> None:
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if type(value) is tuple:
                waiting += value
            elif issubclass(type(value), dict | list | set | deque) and (
                id(value) not in self._containers
            ):
                self._containers[id(value)] = value, _contents(value)
                waiting += self._containers[id(value)][1]
