"""Makes an Offload of one process into one of all ranks, for frameworks that start those later."""

from collections.abc import Iterable

import torch

from spillway import _C, _quantized
from spillway._modules import named_tensors, view_of
from spillway._offload import Offload


def join_ranks(offload: Offload, modules: Iterable[torch.nn.Module]) -> None:
    """All ranks call it. What the modules had in the old store moves to the new one."""
    if offload.ranks == 1:
        if offload._handle.has_had_optimizer():
            raise ValueError(
                "spillway: the ranks are to share the model, and its optimizer was made for one "
                "process. Use torch's optimizer, or make the Offload with "
                "process_group=torch.distributed.group.WORLD"
            )
        joined = Offload(process_group=torch.distributed.group.WORLD, **offload.config())
        offload._handle = joined._handle
    for module in modules:
        named = [*named_tensors(module, only_persistent=False), *_quantized.parts_in(module)]
        with offload.build(), torch.no_grad():
            for _, tensor, _ in named:
                if _C.is_offloaded(tensor) and not offload._handle.manages(tensor):
                    tensor.data = torch.empty_like(tensor).copy_(tensor)


def broadcast_buffers(offload: Offload, modules: Iterable[torch.nn.Module]) -> None:
    """DDP does so after each step. Large ones of integers are packed weights, and stay."""
    for module in modules:
        named = named_tensors(module, only_persistent=False)
        changeable = [
            each for each in named if each.tensor.is_floating_point() or each.tensor.numel() < 2**16
        ]
        offload._handle.broadcast_buffers(view_of(changeable))
