"""Makes the functions that go around the dispatcher work on offloaded tensors.

PyTorch has no hook for them, so they are wrapped when the first Offload is made. For any other
tensor each wrapper just calls what was there.
"""

import importlib
import importlib.util
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from spillway import _C
from spillway._modules import NamedTensor, can_be_streamed, view_of
from spillway._wrapping import Function, wrap, wrap_everywhere


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return _C.ordinary_copy(tensor) if _C.is_offloaded(tensor) else tensor


def _readable_storage(storage: Any) -> Any:
    contents = _C.contents_of(storage) if isinstance(storage, torch.UntypedStorage) else None
    return storage if contents is None else _C.ordinary_copy(contents).untyped_storage()


def _tolist(original: Function, tensor: torch.Tensor) -> Any:
    return original(_readable(tensor))


def _numpy(original: Function, tensor: torch.Tensor, *, force: bool = False) -> Any:
    _C.note_raw_access(tensor)
    refused = not force and (
        not tensor.is_cpu or (tensor.requires_grad and torch.is_grad_enabled())
    )
    if refused or not _C.is_offloaded(tensor):
        return original(tensor, force=force)
    # An array that shared the bytes would dangle, and writes to a copy would be lost.
    array = original(_C.ordinary_copy(tensor))
    array.flags.writeable = False
    return array


def _like_untagged(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For functions that take only the dtype and the device, and refuse an unknown dispatch key."""
    if _C.is_tagged(tensor):
        tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return original(tensor, *args, **kwargs)


def _is_shared(original: Function, storage: torch.UntypedStorage) -> Any:
    """The original lets the error escape from C++, which ends the process."""
    return _C.contents_of(storage) is None and original(storage)


def _copy_storage(
    original: Function, target: torch.UntypedStorage, source: Any, *args: Any, **kwargs: Any
) -> Any:
    contents = _C.contents_of(source) if isinstance(source, torch.UntypedStorage) else None
    if contents is None or target.nbytes() != source.nbytes():
        return original(target, source, *args, **kwargs)
    with torch.no_grad():
        torch.empty(0, dtype=contents.dtype, device=target.device).set_(target).copy_(contents)
    return target


def _write_file(original: Function, storage: torch.UntypedStorage, *args: Any) -> Any:
    return original(_readable_storage(storage), *args)


def _write_record(original: Function, writer: object, name: str, data: Any, size: int) -> Any:
    return original(writer, name, _readable_storage(data), size)


def _is_offloaded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _C.is_offloaded(value)


def _all_readable(tensors: Any) -> Any:
    if not isinstance(tensors, dict):
        return tensors
    return {
        name: _readable(each) if _is_offloaded(each) else each for name, each in tensors.items()
    }


def _save(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_all_readable(tensors), *args, **kwargs)


def _are_apart(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether they share no byte. Experts are saved as parts of one tensor."""
    by_storage = defaultdict(list)
    for each in tensors:
        by_storage[each.untyped_storage()._cdata].append(each)
    for views in by_storage.values():
        views.sort(key=lambda view: view.storage_offset() * view.itemsize)
        for view, following in itertools.pairwise(views):
            end = view.storage_offset() * view.itemsize + max(view.nbytes, 1)
            if not view.is_contiguous() or end > following.storage_offset() * following.itemsize:
                return False
    return True


def _can_stream(tensors: Any, filename: Any, metadata: Any) -> bool:
    """Whether Spillway's writer makes the file that the safetensors package would."""
    return (
        isinstance(tensors, dict)
        and any(map(_is_offloaded, tensors.values()))
        and os.fsdecode(filename).endswith(".safetensors")
        and metadata in (None, {"format": "pt"})
        and all(can_be_streamed(name, each) for name, each in tensors.items())
        and _are_apart(tensors.values())
    )


def _save_file(original: Function, tensors: Any, filename: Any, metadata: Any = None) -> Any:
    if not _can_stream(tensors, filename, metadata):
        return original(_all_readable(tensors), filename, metadata)
    view = view_of(NamedTensor(name, each, is_parameter=False) for name, each in tensors.items())
    return _C.save_safetensors(os.fsencode(filename), view, None, "4GiB")


def _to_dlpack(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Its consumer keeps the pointer, so the tensor has memory of its own until that is done."""
    if isinstance(tensor, torch.Tensor):
        _C.note_raw_access(tensor)
    lends = _is_offloaded(tensor) and not (tensor.is_neg() or tensor.is_conj())
    return original(_C.lend(tensor) if lends else tensor, *args, **kwargs)


def install() -> None:
    wrap(torch.Tensor, "tolist", _tolist)
    wrap(torch.Tensor, "numpy", _numpy)
    wrap(torch.Tensor, "new", _like_untagged)
    wrap(torch.Tensor, "new_tensor", _like_untagged)
    wrap(torch.UntypedStorage, "is_shared", _is_shared)
    wrap(torch.UntypedStorage, "copy_", _copy_storage)
    wrap(torch.UntypedStorage, "_write_file", _write_file)
    wrap(torch._C.PyTorchFileWriter, "write_record", _write_record)
    wrap_everywhere(torch._C, {"_to_dlpack": _to_dlpack, "_to_dlpack_versioned": _to_dlpack})
    if importlib.util.find_spec("safetensors") is not None:
        package = importlib.import_module("safetensors.torch")
        wrap_everywhere(package, {"save": _save, "save_file": _save_file})
