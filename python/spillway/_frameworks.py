"""Keeps frameworks from bringing the state of an offloaded optimizer into RAM, unasked."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.serialization import config as serialization

from spillway import _C
from spillway._streaming import parameters_of
from spillway._wrapping import Function, when_imported, wrap


def mapping_files() -> AbstractContextManager[None]:
    """Has `torch.load` leave a file's tensors where they are."""
    patch: AbstractContextManager[None] = serialization.patch({"load.mmap": True})  # type: ignore[attr-defined]
    return patch


def _is_offloaded(optimizer: Any) -> bool:
    return hasattr(optimizer, "param_groups") and any(map(_C.is_tagged, parameters_of(optimizer)))


def _wrap_optimizer(
    original: Function,
    wrapper: Any,
    /,
    optimizer: Any,
    device_placement: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    """To place the state, accelerate would copy all of it."""
    original(wrapper, optimizer, device_placement and not _is_offloaded(optimizer), *args, **kwargs)


def _load_optimizer(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    with mapping_files() if _is_offloaded(trainer.optimizer) else nullcontext():
        original(trainer, *args, **kwargs)


def install() -> None:
    """It imports none of them."""
    when_imported(
        "accelerate.optimizer",
        lambda module: wrap(module.AcceleratedOptimizer, "__init__", _wrap_optimizer),
    )
    when_imported(
        "transformers.trainer",
        lambda module: wrap(module.Trainer, "_load_optimizer_and_scheduler", _load_optimizer),
    )
