"""What a checkpoint keeps of each kind of part.

What only Python knows of a part NAME goes into others, whose names begin with "NAME-". C++ leaves
those out, and Python does without them.
"""

import random
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch

from spillway import _C, _values
from spillway._modules import can_be_streamed, place_of, view_of_dict
from spillway._optimizer import FusedOptimizer
from spillway._state_dicts import has_extra_state

# The values that are no tensors of the store, and those that are.
PYTHON = "-python"
TENSORS = "-python-tensors"
# For a module with a `state_dict` of its own: the entries that safetensors cannot hold, and the
# weights with masters from which the others are computed.
STATE_DICT = "-state-dict"
MASTERS = "-masters"
ORDERS = "-strides"
SUFFIXES = (PYTHON, TENSORS, STATE_DICT, MASTERS, ORDERS)

RANDOM = "random"
COUNT_BYTES = 8


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> object: ...


class RandomNumbers(Protocol):
    """A generator of NumPy or of `random`."""

    def random(self) -> Any: ...


Part: TypeAlias = (
    Stateful | torch.Tensor | torch.Generator | RandomNumbers | bytearray | dict[Any, Any]
)


class PythonState(NamedTuple):
    """Reads and writes what only Python knows of a part."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def random_state() -> PythonState:
    def get() -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate()}
        if numpy := sys.modules.get("numpy"):
            kind, keys, *rest = numpy.random.get_state()
            state["numpy"] = (kind, keys.tolist(), *rest)
        return state

    def put(state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        if "numpy" in state and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(state["numpy"])

    return PythonState(get, put)


def owners_of_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if has_extra_state(module)}


def _extra_state(model: torch.nn.Module) -> PythonState | None:
    owners = owners_of_extra_state(model)

    def put(state: dict[str, Any]) -> None:
        for name, saved in state.items():
            owners[name].set_extra_state(saved)

    def get() -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in owners.items()}

    return PythonState(get, put) if owners else None


def _optimizer_state(optimizer: FusedOptimizer) -> PythonState:
    """Schedulers keep their own keys in the groups, and users theirs in the state."""

    def get() -> object:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        extras = optimizer._keeper.extras()
        return {"groups": groups, "state": extras} if extras else groups

    def put(saved: Any) -> None:
        if isinstance(saved, dict):
            optimizer._keeper.set_extras(saved["state"])
            saved = saved["groups"]
        for group, keys in zip(optimizer.param_groups, saved, strict=True):
            group.update(keys)

    return PythonState(get, put)


def _generator_state(part: Any) -> PythonState | None:
    if isinstance(part, torch.Generator):
        return PythonState(part.get_state, part.set_state)
    if isinstance(part, random.Random):
        return PythonState(part.getstate, part.setstate)
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(part, numpy.RandomState):
        return PythonState(lambda: part.get_state(legacy=False), part.set_state)
    if numpy and isinstance(part, numpy.Generator):
        bits = part.bit_generator
        return PythonState(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def python_state(name: str, part: Part) -> PythonState | None:
    if isinstance(part, torch.Tensor | bytearray):
        return None
    if isinstance(part, torch.nn.Module):
        return _extra_state(part)
    if isinstance(part, FusedOptimizer):
        return _optimizer_state(part)
    if isinstance(part, dict):
        return PythonState(lambda: dict(part), part.update)
    if isinstance(part, Stateful):
        return PythonState(part.state_dict, part.load_state_dict)
    if state := _generator_state(part):
        return state
    raise TypeError(
        f"spillway: part {name!r} is a {type(part).__name__}, which a load could not fill; put it "
        "in a dict"
    )


def add_value(checkpoint: _C.Checkpoint, name: str, suffix: str, value: object) -> None:
    """Offloaded tensors within it stream, as long as they are of one Offload."""
    names: dict[Hashable, str] = {}
    tensors: dict[str, torch.Tensor] = {}
    offloads: list[int] = []

    def name_tensor(tensor: torch.Tensor) -> str | None:
        managed = _C.managed(tensor) if can_be_streamed("a", tensor) else None
        if managed is None:
            return None
        offloads.append(managed.offload)
        if managed.offload != offloads[0]:
            return None
        found = names.setdefault(place_of(tensor), str(len(names)))
        tensors[found] = tensor
        return found

    checkpoint.add_bytes(name + suffix, _values.encode(name, value, name_tensor))
    if tensors:
        checkpoint.add_module(name + TENSORS, view_of_dict(tensors))
