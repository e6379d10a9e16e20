"""What `Offload.manage` does with an Accelerator. A Trainer has one too."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from spillway import _resuming
from spillway._joining import broadcast_buffers, join_ranks
from spillway._offload import Offload
from spillway._switching import unwrapped
from spillway._wrapping import Function, wrap

# The kinds of `distributed_type` that use no other way to spread a model.
_PLAIN = {"NO", "MULTI_CPU", "MULTI_GPU"}


def take_model(offload: Offload, accelerator: Any, model: torch.nn.Module) -> None:
    if accelerator.num_processes > 1:
        join_ranks(offload, [model])
    offload.manage(model)


def _prepare_model(
    offload: Offload, accelerator: Any, original: Function, /, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """All that its evaluation mode leaves out is wrapping the model in DDP."""
    take_model(offload, accelerator, model)
    return original(model, *args[:1], **kwargs | {"evaluation_mode": True})


def _prepare(
    offload: Offload, accelerator: Any, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """The models come first, whatever the order of the arguments."""
    for each in args:
        if isinstance(each, torch.nn.Module):
            take_model(offload, accelerator, each)
    return original(*args, **kwargs)


def _prepare_optimizer(
    offload: Offload,
    accelerator: Any,
    original: Function,
    /,
    optimizer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def after_step(*_: object) -> None:
        if getattr(accelerator.ddp_handler, "broadcast_buffers", True):
            broadcast_buffers(offload, accelerator._models)

    offload.manage(optimizer)
    if accelerator.num_processes > 1:
        unwrapped(optimizer).register_step_post_hook(after_step)
    return original(optimizer, *args, **kwargs)


class _LeftOut:
    """Stands for an optimizer while the Accelerator saves or loads the rest."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.was_streamed = False

    def state_dict(self) -> dict[str, Any]:
        return _resuming.PLACEHOLDER

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.was_streamed = _resuming.is_placeholder(state_dict)
        if not self.was_streamed:
            self._optimizer.load_state_dict(state_dict)


@contextmanager
def _without_optimizers(accelerator: Any) -> Iterator[list[_LeftOut]]:
    own = accelerator._optimizers
    accelerator._optimizers = [_LeftOut(each) for each in own]
    try:
        yield accelerator._optimizers
    finally:
        accelerator._optimizers = own


def _save_state(accelerator: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Scripts may call it on one rank alone, and a checkpoint takes them all."""
    writes = accelerator.is_main_process or accelerator.project_configuration.save_on_each_node
    if accelerator.num_processes > 1 and writes:
        return original(*args, **kwargs)
    with _without_optimizers(accelerator):
        folder = original(*args, **kwargs)
    for index, optimizer in enumerate(accelerator._optimizers if writes else ()):
        _resuming.save_state(_resuming.place_of(folder, index), optimizer)
    return folder


def _load_state(
    offload: Offload,
    accelerator: Any,
    original: Function,
    /,
    input_dir: Any = None,
    load_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    folders: list[Path] = []
    with (
        accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)),
        _without_optimizers(accelerator) as left_out,
        offload.build(),
    ):
        original(input_dir, {"mmap": True} | (load_kwargs or {}), **kwargs)
    for index, optimizer in enumerate(accelerator._optimizers):
        if left_out[index].was_streamed:
            _resuming.load_state(_resuming.place_of(folders[0], index), optimizer)


def _clip_grad_norm(
    accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    """Its own takes the norm of a list of gradients, which on ranks would gather each."""
    accelerator.unscale_gradients()
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def manage(offload: Offload, accelerator: Any) -> None:
    if (known := vars(accelerator).get("_spillway")) is not None:
        if known is not offload:
            raise ValueError("spillway: another Offload manages this already; use that one")
        return
    if accelerator.distributed_type.value not in _PLAIN:
        raise ValueError(
            f"spillway: it takes the place of {accelerator.distributed_type.value}, so leave that "
            "out of the configuration"
        )
    if accelerator._optimizers:
        raise ValueError("spillway: call manage before prepare, or before a Trainer's train")
    if accelerator.num_processes > 1:
        join_ranks(offload, [])
        accelerator.clip_grad_norm_ = functools.partial(_clip_grad_norm, accelerator)
    for model in accelerator._models:
        take_model(offload, accelerator, model)
    wrap(accelerator, "prepare", functools.partial(_prepare, offload, accelerator))
    wrap(accelerator, "prepare_model", functools.partial(_prepare_model, offload, accelerator))
    wrap(
        accelerator,
        "prepare_optimizer",
        functools.partial(_prepare_optimizer, offload, accelerator),
    )
    wrap(accelerator, "save_state", functools.partial(_save_state, accelerator))
    wrap(accelerator, "load_state", functools.partial(_load_state, offload, accelerator))
    accelerator._spillway = offload
