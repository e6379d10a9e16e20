"""Streams a module's weights from and to safetensors files."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from spillway import _C
from spillway._modules import any_managed, can_be_streamed, named_tensors, view_of, view_of_dict
from spillway._offload import Path, Size
from spillway._quantized import take_scales
from spillway._state_dicts import (
    dense_tensors,
    has_extra_state,
    is_like,
    is_usual,
    off_meta,
    state_dict_of,
    swap_tensors,
    tensors_to_fill,
    with_tied_names,
)


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]  # the module's names that were not loaded
    unused: list[str]  # the file's, or a checkpoint's parts


def _stream(
    path: bytes, module: torch.nn.Module, file_name_of: Callable[[str], str], *, allow_missing: bool
) -> LoadReport:
    tensors = list(named_tensors(module, only_persistent=True))
    names = {each.name: file_name_of(each.name) for each in tensors}
    return LoadReport(*_C.load_safetensors(path, view_of(tensors), names, allow_missing))


def _load_state_dict(
    path: bytes, module: torch.nn.Module, file_name_of: Callable[[str], str], *, allow_missing: bool
) -> LoadReport:
    own = state_dict_of(module)
    module_names = {file_name_of(name): name for name in own}
    likes = {file_name_of(name): tensor for name, tensor in dense_tensors(own).items()}
    managed = any_managed(each.tensor for each in named_tensors(module, only_persistent=False))
    stand_ins = _C.stand_ins_for_safetensors(path, likes, managed)
    # The module's hooks may know the names that it does not have, unless those are taken.
    names = {name: module_names.get(name, name) for name in stand_ins}
    stand_ins = {
        name: tensor
        for name, tensor in stand_ins.items()
        if name in module_names or name not in own
    }
    _, unused = _C.load_safetensors(
        path, view_of_dict(stand_ins), {name: name for name in names}, False
    )
    given = with_tied_names({names[name]: tensor for name, tensor in stand_ins.items()}, own)
    for name, tensor in given.items():
        is_weight = isinstance(own.get(name), torch.nn.Parameter) and own[name].is_floating_point()
        if (
            is_weight
            and own[name].itemsize > 1
            and (tensor.itemsize == 1 or not tensor.is_floating_point())
        ):
            raise RuntimeError(
                f"spillway: {name} is stored as {tensor.dtype}, which cannot be converted to "
                f"{own[name].dtype}. Nothing was loaded"
            )
    report = LoadReport([], unused)
    is_safe = is_like(given, own)
    load_scales = take_scales(module, given, own)

    def load() -> None:
        missing, unexpected = module.load_state_dict(given, strict=False)
        report.missing.extend(missing)
        report.unused.extend(unexpected)
        # Torch names what is missing as the modules do, whatever their hooks call it.
        buffers = dict(module.named_buffers(remove_duplicate=False))
        needed = [
            name for name in missing if name not in buffers and not name.endswith("_extra_state")
        ]
        if needed and not allow_missing:
            raise RuntimeError(
                f"spillway: {os.fsdecode(path)} does not fit the module: {needed[:10]} are "
                "missing. Nothing was loaded; give the module the file's names, or set "
                "file_name_of or allow_missing"
            )
        load_scales()

    load() if is_safe else _C.undoing_on_error(load)
    if report.missing and not allow_missing:
        message = (
            f"spillway: these are not in the file and keep their values: {report.missing[:10]}"
        )
        warnings.warn(message, stacklevel=3)
    return report


def _is_its_tensors(module: torch.nn.Module) -> bool:
    return is_usual(module) and not any(map(has_extra_state, module.modules()))


def load_safetensors(
    path: Path,
    module: torch.nn.Module,
    *,
    file_name_of: Callable[[str], str] = lambda name: name,
    allow_missing: bool = False,
) -> LoadReport:
    """Loads a file, an index of shards or a folder, as the module's `load_state_dict` would.

    It converts between floating-point dtypes, and gives tensors on the meta device memory on the
    CPU. After a damaged header, a wrong shape or, unless `allow_missing`, a missing parameter, no
    weight has changed. Managed weights stay in their files until they are written, so those may
    be replaced but not changed.
    """
    with off_meta(tensors_to_fill(module)) as were_on_meta:
        load = _stream if _is_its_tensors(module) else _load_state_dict
        report = load(os.fsencode(path), module, file_name_of, allow_missing=allow_missing)
    if were_on_meta:
        own = state_dict_of(module)
        for key in {id(own[name]) for name in report.missing if name in own} & were_on_meta.keys():
            swap_tensors(*were_on_meta[key])
    return report


def save_safetensors(
    path: Path,
    module: torch.nn.Module,
    *,
    dtype: torch.dtype | None = None,
    shard_size: Size = "4GiB",
) -> None:
    """Writes its `state_dict` to one file if `path` ends in .safetensors, and otherwise a folder.

    That has shards if it is large. torch.float32 gives the master weights. A tied weight is stored
    under its first name.
    """
    if _is_its_tensors(module):
        view = view_of(named_tensors(module, only_persistent=True))
    else:
        state = {name: value for name, value in state_dict_of(module).items() if value is not None}
        for name, value in state.items():
            if not (can_be_streamed(name, value) or torch.nn.parameter.is_lazy(value)):
                raise TypeError(
                    f"spillway: {name} is a {type(value).__name__} that safetensors cannot hold; "
                    "use save_checkpoint"
                )
        view = view_of_dict(state)
    _C.save_safetensors(os.fsencode(path), view, dtype, str(shard_size))
