"""Keeps ranks from mistaking one parameter for another, and from being wrapped in DDP as well."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from spillway import _C
from spillway._live import live_objects
from spillway._modules import NamedTensor, view_of
from spillway._wrapping import Function, wrap


def _refuse_ddp() -> None:
    raise ValueError(
        "spillway: DistributedDataParallel cannot wrap a model that is offloaded. Leave it out, "
        "and pass process_group=torch.distributed.group.WORLD to the Offload, which then averages "
        "the gradients and shards the model"
    )


def _wrap_in_ddp(original: Function, ddp: object, /, module: Any, *args: Any, **kwargs: Any) -> Any:
    if any(each.requires_grad and _C.managed(each) for each in module.parameters()):
        _refuse_ddp()
    return original(ddp, module, *args, **kwargs)


def prepare_for_ranks(offload: _C.Offload, parameters: Iterable[torch.Tensor]) -> None:
    """Call it before an optimizer takes those parameters."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    places = {id(each): place for place, each in enumerate(parameters) if not _C.managed(each)}
    modules = live_objects(lambda kind: issubclass(kind, torch.nn.Module)) if places else []
    modules = [each for each in modules if "_parameters" in vars(each)]
    children = {id(child) for module in modules for child in module.children()}
    found = []
    for module in modules:
        is_ddp = isinstance(module, DistributedDataParallel) and "reducer" in vars(module)
        if id(module) in children and not is_ddp:
            continue
        own = [(name, each) for name, each in module.named_parameters() if id(each) in places]
        if is_ddp and any(each.requires_grad for _, each in own):
            _refuse_ddp()
        if own:
            found.append(own)
    if offload.ranks() == 1:
        return
    # Ranks compare the names of what they share, and those of an optimizer are only places.
    found.sort(key=lambda own: (-len(own), min(places[id(each)] for _, each in own), own[0][0]))
    named = []
    for number, own in enumerate(found):
        for name, each in own:
            if places.pop(id(each), None) is not None:
                named.append(NamedTensor(f"module{number}.{name}" if number else name, each, True))
    offload.name_parameters(view_of(named))


def install() -> None:
    wrap(DistributedDataParallel, "__init__", _wrap_in_ddp)
