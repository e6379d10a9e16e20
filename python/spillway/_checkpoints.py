"""Checkpoints, in the format of the C++ library.

What only Python knows of a part goes into another, whose name ends in "-python". C++ leaves that
out, and Python does without it.
"""

import io
import os
import pathlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from spillway import _C
from spillway._modules import saved_view
from spillway._offload import Path
from spillway._optimizers import Adam

_RANDOM = "random"
_COUNT_BYTES = 8


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> object: ...


Part: TypeAlias = Stateful | torch.Tensor | torch.Generator | bytearray | dict[Any, Any]


class _PythonState(NamedTuple):
    """Reads and writes what only Python knows of a part."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def _python_name(name: str) -> str:
    return f"{name}-python"


def _encode(name: str, value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    try:
        _decode(stream.getvalue())
    except pickle.UnpicklingError as error:
        raise TypeError(
            f"spillway: part {name!r} could not be loaded again, since loading runs no code; keep "
            "to tensors, numbers, strings and containers, or allow its classes with "
            "torch.serialization.add_safe_globals"
        ) from error
    return stream.getvalue()


def _decode(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def _random_state() -> _PythonState:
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

    return _PythonState(get, put)


def _extra_state(model: torch.nn.Module) -> _PythonState | None:
    owners = {
        name: module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }

    def put(state: dict[str, Any]) -> None:
        for name in owners.keys() & state.keys():
            owners[name].set_extra_state(state[name])

    def get() -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in owners.items()}

    return _PythonState(get, put) if owners else None


def _group_keys(optimizer: Adam) -> _PythonState:
    """Schedulers keep their own keys in the groups."""

    def get() -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]

    def put(groups: list[dict[str, Any]]) -> None:
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved)

    return _PythonState(get, put)


def _python_state(name: str, part: Part) -> _PythonState | None:
    if isinstance(part, torch.Tensor | bytearray):
        return None
    if isinstance(part, torch.nn.Module):
        return _extra_state(part)
    if isinstance(part, Adam):
        return _group_keys(part)
    if isinstance(part, torch.Generator):
        return _PythonState(part.get_state, part.set_state)
    if isinstance(part, dict):
        return _PythonState(lambda: dict(part), lambda saved: _replace(part, saved))
    if isinstance(part, Stateful):
        return _PythonState(part.state_dict, part.load_state_dict)
    raise TypeError(
        f"spillway: part {name!r} is a {type(part).__name__}, which a load could not fill; put it "
        "in a dict"
    )


def _replace(part: dict[Any, Any], saved: dict[Any, Any]) -> None:
    part.clear()
    part.update(saved)


def _named(model: Part | None, optimizer: Part | None, parts: dict[str, Part]) -> dict[str, Part]:
    if _RANDOM in parts:
        raise ValueError(f"spillway: the part {_RANDOM!r} is that of the generators; rename yours")
    usual = {"model": model, "optimizer": optimizer}
    return {name: part for name, part in usual.items() if part is not None} | parts


def _add_tensors(checkpoint: _C.Checkpoint, name: str, part: Part) -> bool:
    """False if the part is none of those that the LibTorch layer streams."""
    if isinstance(part, torch.nn.Module):
        checkpoint.add_module(name, saved_view(part))
    elif isinstance(part, Adam):
        checkpoint.add_optimizer(name, part._current())
    elif isinstance(part, torch.Tensor):
        checkpoint.add_tensor(name, part)
    else:
        return False
    return True


def save_checkpoint(
    path: Path, model: Part | None = None, optimizer: Part | None = None, **parts: Part
) -> None:
    """Saves the parts, and the generators of torch, NumPy and `random`, into the folder `path`.

    A part is a module, a tensor, a generator, a dict, a bytearray, or anything with a `state_dict`.
    Modules, tensors and Spillway's optimizers stream within the budget. Once it returns, the
    checkpoint survives a crash, and until then one that was at `path` stays whole.
    """
    checkpoint = _C.Checkpoint()
    checkpoint.add_random_state()
    checkpoint.add_bytes(_python_name(_RANDOM), _encode(_RANDOM, _random_state().get()))
    for name, part in _named(model, optimizer, parts).items():
        if state := _python_state(name, part):
            checkpoint.add_bytes(_python_name(name), _encode(name, state.get()))
        if isinstance(part, bytearray):
            checkpoint.add_bytes(name, bytes(part))
        elif isinstance(part, LRScheduler):
            checkpoint.add_bytes(
                name, part.last_epoch.to_bytes(_COUNT_BYTES, "little", signed=True)
            )
        else:
            _add_tensors(checkpoint, name, part)
    checkpoint.save(os.fsencode(path))


def _set_options(optimizer: Adam) -> None:
    for group, options in zip(optimizer.param_groups, optimizer._handle.options(), strict=True):
        lr, beta1, beta2, eps, weight_decay, _, amsgrad = options
        group.update(
            lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )


def _prepare(
    reader: _C.CheckpointReader, rank: int, name: str, part: Part, *, streamed: bool
) -> Iterator[Callable[[], object]]:
    """Reads what it can without changing the part, and yields what is to be done after the load."""
    state = _python_state(name, part)
    has_python = _python_name(name) in reader.parts()
    if streamed:
        if isinstance(part, Adam):
            yield lambda: _set_options(part)
    elif isinstance(part, bytearray):
        data = reader.read(name, rank)
        yield lambda: part.__setitem__(slice(None), data)
    elif not has_python:
        data = reader.read(name, rank)
        if not isinstance(part, LRScheduler) or len(data) != _COUNT_BYTES:
            raise RuntimeError(
                f"spillway: the checkpoint's part {name!r} is not a {type(part).__name__}"
            )
        count = int.from_bytes(data, "little")
        lrs = part.optimizer.param_groups
        yield lambda: vars(part).update(
            last_epoch=count, _step_count=count + 1, _last_lr=[group["lr"] for group in lrs]
        )
    if state and has_python:
        saved = _decode(reader.read(_python_name(name), rank))
        yield lambda: state.put(saved)


def load_checkpoint(
    path: Path,
    model: Part | None = None,
    optimizer: Part | None = None,
    *,
    random: bool = True,
    **parts: Part,
) -> None:
    """Fills the parts in place. Others that the checkpoint has are left out.

    Nothing changes unless every byte is intact, and modules, tensors and Spillway's optimizers
    match. Make the optimizers before loading. `random=False` leaves the generators alone.
    """
    reader = _C.CheckpointReader(os.fsencode(path))
    checkpoint = _C.Checkpoint()
    named = _named(model, optimizer, parts)
    streamed = {name for name, part in named.items() if _add_tensors(checkpoint, name, part)}
    rank = checkpoint.rank()
    afterwards = [
        action
        for name, part in named.items()
        for action in _prepare(reader, rank, name, part, streamed=name in streamed)
    ]
    if random and _RANDOM in reader.parts():
        checkpoint.add_random_state()
    if random and _python_name(_RANDOM) in reader.parts() and rank < reader.ranks():
        saved = _decode(reader.read(_python_name(_RANDOM), rank))
        afterwards.append(lambda: _random_state().put(saved))
    checkpoint.load(os.fsencode(path))
    for action in afterwards:
        action()


def newest_checkpoint(folder: Path) -> pathlib.Path | None:
    """The last one saved in `folder` that is whole. A notice names each that is passed over."""
    found = _C.newest_checkpoint(os.fsencode(folder))
    return None if found is None else pathlib.Path(found)


def keep_last_checkpoints(folder: Path, count: int) -> None:
    """Removes the checkpoints in `folder` that are older than the last `count`."""
    _C.keep_last_checkpoints(os.fsencode(folder), count)
