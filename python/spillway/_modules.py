"""A module's tensors as the LibTorch layer takes them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from spillway import _C


class NamedTensor(NamedTuple):
    name: str
    tensor: torch.Tensor
    is_parameter: bool


def named_tensors(module: torch.nn.Module, *, only_persistent: bool) -> Iterator[NamedTensor]:
    """Its parameters and then its buffers. A tied one comes under each of its names."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"spillway: a torch.nn.Module is needed, not a {type(module).__name__}")
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield NamedTensor(name, parameter, is_parameter=True)
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            if not (only_persistent and name in owner._non_persistent_buffers_set):
                yield NamedTensor(f"{prefix}.{name}" if prefix else name, buffer, False)


def view_of(tensors: Iterable[NamedTensor]) -> _C.ModuleView:
    view = _C.ModuleView()
    for name, tensor, is_parameter in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"spillway: {name} is lazy; run a batch through the module first")
        view.add(name, tensor, is_parameter)
    return view


def saved_view(module: torch.nn.Module) -> _C.ModuleView:
    """The tensors that its state_dict has."""
    return view_of(named_tensors(module, only_persistent=True))
