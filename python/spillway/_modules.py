"""A module's tensors as the LibTorch layer takes them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from spillway import _C

# Safetensors has no dtype for these.
_UNSTORABLE = {torch.complex32, torch.complex128}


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


def view_of_dict(tensors: Mapping[str, torch.Tensor]) -> _C.ModuleView:
    return view_of(
        NamedTensor(name, each, isinstance(each, torch.nn.Parameter))
        for name, each in tensors.items()
    )


def is_dense(value: object) -> bool:
    """Whether it is a tensor whose elements are in its own storage, at its strides."""
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
        and not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)
    )


def can_be_streamed(name: object, value: object) -> bool:
    """Whether a safetensors file of Spillway's can hold it under that name."""
    return (
        isinstance(name, str)
        and all(name.split("."))
        and isinstance(value, torch.Tensor)
        and is_dense(value)
        and value.dtype not in _UNSTORABLE
    )


def place_of(tensor: torch.Tensor) -> Hashable:
    """The same for dense tensors that show the same elements in the same way."""
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def any_managed(tensors: Iterable[torch.Tensor]) -> torch.Tensor | None:
    return next((each for each in tensors if _C.is_offloaded(each)), None)
