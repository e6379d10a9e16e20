"""Streams a module's weights from and to safetensors files."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from spillway import _C
from spillway._modules import named_tensors, saved_view, view_of
from spillway._offload import Path, Size


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]  # the module's names that were not loaded
    unused: list[str]  # the file's


def load_safetensors(
    path: Path,
    module: torch.nn.Module,
    *,
    file_name_of: Callable[[str], str] = lambda name: name,
    allow_missing: bool = False,
) -> LoadReport:
    """Loads a file, an index of shards or a folder into the tensors of the same names.

    It converts between floating-point dtypes. A damaged header, a wrong shape or, unless
    `allow_missing`, a missing parameter raises before any weight changes.
    """
    tensors = list(named_tensors(module, only_persistent=True))
    names = {each.name: file_name_of(each.name) for each in tensors}
    return LoadReport(
        *_C.load_safetensors(os.fsencode(path), view_of(tensors), names, allow_missing)
    )


def save_safetensors(
    path: Path,
    module: torch.nn.Module,
    *,
    dtype: torch.dtype | None = None,
    shard_size: Size = "4GiB",
) -> None:
    """Writes one file if `path` ends in .safetensors, and otherwise a folder, in shards if large.

    torch.float32 gives the master weights. A tied weight is stored under its first name.
    """
    _C.save_safetensors(os.fsencode(path), saved_view(module), dtype, str(shard_size))
