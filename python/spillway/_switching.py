"""What `Offload.manage` does with an optimizer."""

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from spillway import _streaming
from spillway._offload import Offload, turns
from spillway._optimizer import FusedOptimizer
from spillway._rules import SGD, Adam, AdamW

# Each is still of torch's class, for code that asks.
_FUSED: dict[type[Optimizer], type[Any]] = {
    plain: type(plain.__name__, (fused, plain), {"__module__": fused.__module__})
    for plain, fused in (
        (torch.optim.Adam, Adam),
        (torch.optim.AdamW, AdamW),
        (torch.optim.SGD, SGD),
    )
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# By their modules: the class, and the attribute that has the optimizer. They keep no state.
_WRAPPERS = {
    "accelerate.optimizer": ("AcceleratedOptimizer", "optimizer"),
    "lightning.pytorch.core.optimizer": ("LightningOptimizer", "_optimizer"),
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer within a framework's wrapper, or else what it is given."""
    for module, (kind, attribute) in _WRAPPERS.items():
        if isinstance(optimizer, getattr(sys.modules.get(module), kind, ())):
            return unwrapped(getattr(optimizer, attribute))
    return optimizer


def _can_be_fused(optimizer: Optimizer) -> bool:
    trained = [each for each in _streaming.parameters_of(optimizer) if each.requires_grad]
    return (
        type(optimizer) in _FUSED
        and FusedOptimizer._unsupported_option(optimizer.param_groups) is None
        and all(each.dtype in _DTYPES for each in trained)
    )


def _fuse(offload: Offload, optimizer: Any) -> None:
    kind, attributes = type(optimizer), vars(optimizer).copy()
    try:
        optimizer.__class__ = _FUSED[kind]
        optimizer._patch_step_function()
        # With this, a GradScaler would leave the unscaling to a kernel of torch's.
        vars(optimizer).pop("_step_supports_amp_scaling", None)
        optimizer.offload = offload
        optimizer._start()
        with turns([offload]):
            for parameter, entry in attributes["state"].items():
                optimizer.state[parameter] = dict(entry)
            optimizer._current()
    except BaseException:
        optimizer.__class__, optimizer.__dict__ = kind, attributes
        raise


def manage(offload: Offload, given: Optimizer) -> None:
    optimizer = unwrapped(given)
    if isinstance(optimizer, FusedOptimizer):
        if not optimizer.offload._handle.is_same(offload._handle):
            raise ValueError("spillway: the optimizer belongs to another Offload; use that one")
    elif _can_be_fused(optimizer):
        _fuse(offload, optimizer)
    elif offload.ranks > 1:
        raise ValueError(
            f"spillway: this {type(optimizer).__name__} cannot step what ranks share. They train "
            "fp32, bf16 and fp16 weights with AdamW, Adam or SGD, without maximize or capturable"
        )
    else:
        offload.manage(_streaming.parameters_of(optimizer))
        _streaming.manage_state(optimizer)
