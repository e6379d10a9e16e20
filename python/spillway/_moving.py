"""Keeps a module offloaded through `to`, `cuda`, `half` and the like, and when it gets new weights.

Torch would make an ordinary copy of each tensor. So the offloaded ones are moved within their store
first, and torch then finds nothing left to do for them.
"""

import functools
from typing import Any

import torch

from spillway import _C
from spillway._modules import any_managed
from spillway._quantized import has_own_operations, parts_in, parts_of
from spillway._wrapping import Function, wrap

_DTYPES = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def start_cuda(device: torch.device | None) -> None:
    """Torch does this when Python first names a GPU in an operation, and a move is none."""
    if device is not None and device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]


def moves_itself(tensor: torch.Tensor) -> bool:
    """A quantized weight does, and may be quantized only on its way to a device."""
    return has_own_operations(tensor) or type(tensor).to is not torch.Tensor.to


def _move(module: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    if device is not None and device.type not in {"cpu", "cuda"}:
        return
    if dtype is not None and not dtype.is_floating_point:
        return
    start_cuda(device)
    for owner in module.modules():
        # Torch gives a module new buffers, and whoever has the old ones sees no change.
        for name, buffer in list(owner._buffers.items()):
            if buffer is None or not _is_tagged(buffer) or buffer.requires_grad:
                continue
            if _changes(buffer, device, dtype):
                owner._buffers[name] = buffer.data
        for tensor in (*owner._parameters.values(), *owner._buffers.values()):
            if tensor is None:
                continue
            if _is_tagged(tensor) and not (moves_itself(tensor) and tensor.is_floating_point()):
                _C.move_if_managed(tensor, device, dtype)
            for part in parts_of("", tensor):
                _C.move_if_managed(part.tensor, device, None)


def _moved(
    device: torch.device | None, dtype: torch.dtype | None, move: Function, module: torch.nn.Module
) -> Any:
    _move(module, device, dtype)
    result = move(module)
    # What a quantized weight has made on the way is managed as the rest of it is.
    for owner in module.modules():
        if any(moves_itself(each) for each in owner.parameters(recurse=False)):
            parts = [part.tensor for part in parts_in(owner)]
            managed = any_managed([*owner.parameters(recurse=False), *parts])
            for part in parts:
                if managed is not None and not _C.is_offloaded(part):
                    _C.manage_in_place_of(managed, part)
    return result


def _is_tagged(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and _C.is_tagged(tensor)


def _changes(tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    moves = device is not None and device.type != tensor.device.type
    return moves or (tensor.is_floating_point() and dtype not in {None, tensor.dtype})


def _to(original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    return _moved(device, dtype, lambda own: original(own, *args, **kwargs), module)


def _cuda(original: Function, module: torch.nn.Module, /, device: Any = None) -> Any:
    named = device is not None and not isinstance(device, int)
    target = torch.device(device) if named else torch.device("cuda", device)
    if target.type != "cuda":  # torch refuses it
        return original(module, device)
    return _moved(target, None, lambda own: original(own, device), module)


def _flatten_parameters(original: Function, module: torch.nn.RNNBase) -> None:
    """It compares addresses. Offloaded weights are flattened when they are next used."""
    if not any(map(_is_tagged, module._flat_weights)):
        original(module)


def _note_replacement(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    """A parameter that takes the place of a managed one is managed too."""
    old = module._parameters.get(name)
    if old is not None and parameter is not None and _is_tagged(old):
        _C.manage_in_place_of(old, parameter)


def _note_new_child(module: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """So are those of a layer that takes the place of one of its kind, as a resized head does."""
    old = module._modules.get(name)
    if old is not None and child is not None and type(old) is type(child):
        for key, parameter in child._parameters.items():
            _note_replacement(old, key, parameter)


def install() -> None:
    wrap(torch.nn.Module, "to", _to)
    wrap(torch.nn.Module, "cuda", _cuda)
    wrap(torch.nn.Module, "cpu", functools.partial(_moved, torch.device("cpu"), None))
    for name, dtype in _DTYPES.items():
        wrap(torch.nn.Module, name, functools.partial(_moved, None, dtype))
    wrap(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters)
    torch.nn.modules.module.register_module_parameter_registration_hook(_note_replacement)
    torch.nn.modules.module.register_module_module_registration_hook(_note_new_child)
