"""Checkpoints, in the format of the C++ library."""

import os
import pathlib
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch.optim.lr_scheduler import LRScheduler

from spillway import _C
from spillway._loading import Loading
from spillway._modules import can_be_streamed, named_tensors, view_of, view_of_dict
from spillway._offload import Path, turns
from spillway._optimizer import FusedOptimizer
from spillway._parts import (
    COUNT_BYTES,
    MASTERS,
    PYTHON,
    RANDOM,
    STATE_DICT,
    SUFFIXES,
    Part,
    add_value,
    python_state,
    random_state,
)
from spillway._state_dicts import is_usual, off_meta, state_dict_of, tensors_to_fill
from spillway._streaming import parameters_of
from spillway._switching import unwrapped
from spillway._weights import LoadReport


def _named(model: Part | None, optimizer: Part | None, parts: dict[str, Part]) -> dict[str, Part]:
    if RANDOM in parts:
        raise ValueError(f"spillway: the part {RANDOM!r} is that of the generators; rename yours")
    usual = {"model": model, "optimizer": optimizer}
    named = {name: part for name, part in usual.items() if part is not None} | parts
    return {name: unwrapped(part) for name, part in named.items()}


def _between_steps(parts: Mapping[str, Part]) -> AbstractContextManager[None]:
    optimizers = [part for part in parts.values() if isinstance(part, torch.optim.Optimizer)]
    return turns([], [each for optimizer in optimizers for each in parameters_of(optimizer)])


def _add_state_dict(checkpoint: _C.Checkpoint, name: str, module: torch.nn.Module) -> None:
    state = state_dict_of(module)
    lazy = torch.nn.parameter.is_lazy
    tensors = {key: each for key, each in state.items() if can_be_streamed(key, each) or lazy(each)}
    checkpoint.add_module(name, view_of_dict(tensors))
    others = {key: value for key, value in state.items() if key not in tensors}
    add_value(checkpoint, name, STATE_DICT, (others, getattr(state, "_metadata", None)))
    shown = {each.untyped_storage()._cdata for each in tensors.values()}
    with_masters = {
        key: parameter
        for key, parameter in module.named_parameters()
        if (managed := _C.managed(parameter))
        and managed.has_masters
        and parameter.untyped_storage()._cdata not in shown
    }
    if with_masters:
        checkpoint.add_module(name + MASTERS, view_of_dict(with_masters))


def _add(checkpoint: _C.Checkpoint, name: str, part: Part) -> None:
    if isinstance(part, torch.nn.Module):
        if not is_usual(part):
            _add_state_dict(checkpoint, name, part)
            return
        checkpoint.add_module(name, view_of(named_tensors(part, only_persistent=True)))
    elif isinstance(part, FusedOptimizer):
        checkpoint.add_optimizer(name, part._current())
    elif isinstance(part, torch.Tensor):
        checkpoint.add_tensor(name, part)
    elif isinstance(part, bytearray):
        checkpoint.add_bytes(name, bytes(part))
    elif isinstance(part, LRScheduler) and hasattr(part, "last_epoch"):
        count = int(part.last_epoch)
        checkpoint.add_bytes(name, count.to_bytes(COUNT_BYTES, "little", signed=True))
    if state := python_state(name, part):
        add_value(checkpoint, name, PYTHON, state.get())


class PendingSave:
    """A save that may still be under way. It is finished before the process exits."""

    def __init__(self, handle: _C.PendingSave) -> None:
        self._handle = handle

    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self._handle.done()

    def wait(self) -> None:
        """Returns once the checkpoint survives a crash, or raises the reason why there is none.

        An error that this has not raised is raised by the next step, `synchronize` or save.
        """
        self._handle.wait()


def save_checkpoint(
    path: Path,
    model: Part | None = None,
    optimizer: Part | None = None,
    *,
    wait: bool = True,
    **parts: Part,
) -> PendingSave:
    """Saves the parts, and the generators of torch, NumPy and `random`, into the folder `path`.

    A part is a module, a tensor, a generator, a dict, a bytearray, or anything with a `state_dict`.
    Offloaded tensors and their optimizers stream within the budget. Once it returns, the
    checkpoint survives a crash, and until then one that was at `path` stays whole.

    With `wait=False` it returns at once, and writes the parts as they are now behind the run.
    """
    if not isinstance(wait, bool):
        raise TypeError(
            f"spillway: wait is a {type(wait).__name__}; pass True or False, and give a part "
            "another name"
        )
    named = _named(model, optimizer, parts)
    with _between_steps(named):
        checkpoint = _C.Checkpoint()
        checkpoint.add_random_state()
        add_value(checkpoint, RANDOM, PYTHON, random_state().get())
        for name, part in named.items():
            _add(checkpoint, name, part)
        if wait:
            checkpoint.save(os.fsencode(path))
            return PendingSave(_C.PendingSave())
        handle = checkpoint.save_async(os.fsencode(path))
    # A child of multiprocessing runs no exit handlers, and waits only for Python's threads.
    threading.Thread(target=handle.finish, name="spillway-save", daemon=False).start()
    return PendingSave(handle)


def load_checkpoint(
    path: Path,
    model: Part | None = None,
    optimizer: Part | None = None,
    *,
    random: bool = True,
    **parts: Part,
) -> LoadReport:
    """Fills the parts in place. The report's `unused` names the checkpoint's other parts.

    Nothing changes unless every byte is intact, and modules, tensors and optimizers
    match. Tensors on the meta device get memory on the CPU. `random=False` leaves the generators
    alone.
    """
    reader = _C.CheckpointReader(os.fsencode(path))
    named = _named(model, optimizer, parts)
    tensors = [part for part in named.values() if isinstance(part, torch.Tensor)]
    for part in named.values():
        if isinstance(part, torch.nn.Module):
            tensors += tensors_to_fill(part)
    with _between_steps(named), off_meta(tensors):
        Loading(reader, named, random=random).run()
    used = {name + suffix for name in (*named, RANDOM) for suffix in ("", *SUFFIXES)}
    unused = {name for name in reader.parts() if name not in used}
    own = {name.removesuffix(PYTHON) for name in unused}
    return LoadReport([], sorted(own - {name + suffix for name in own for suffix in SUFFIXES}))


def newest_checkpoint(folder: Path) -> pathlib.Path | None:
    """The last one saved in `folder` that is whole. A notice names each that is passed over."""
    found = _C.newest_checkpoint(os.fsencode(folder))
    return None if found is None else pathlib.Path(found)


def keep_last_checkpoints(folder: Path, count: int) -> None:
    """Removes the checkpoints in `folder` that are older than the last `count` whole ones."""
    _C.keep_last_checkpoints(os.fsencode(folder), count)
