"""Has `safetensors.safe_open` leave weights in their files, for whatever loads within a build.

It also keeps the program from overwriting such a file, which would lose the weights.
"""

import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from spillway import _C
from spillway._moving import start_cuda
from spillway._wrapping import Function, wrap_everywhere


class _File:
    """Stands in front of the package's own open file, which does all but give large tensors."""

    def __init__(self, opened: Any, filename: Any, device: Any) -> None:
        self._opened = opened
        self._weights = _C.WeightsFile(os.fsencode(filename))
        self._device = torch.device("cpu" if device is None else device)
        start_cuda(self._device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> Self:
        self._opened.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)
        vars(self).pop("_weights", None)

    def in_place(self, name: str) -> torch.Tensor | None:
        weights: _C.WeightsFile | None = vars(self).get("_weights")
        return None if weights is None else weights.load_in_place(name, self._device)

    def get_tensor(self, name: str) -> Any:
        tensor = self.in_place(name)
        return self._opened.get_tensor(name) if tensor is None else tensor

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name, self._opened.get_slice(name))


class _Slice:
    def __init__(self, file: _File, name: str, own: Any) -> None:
        self._file, self._name, self._own = file, name, own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __getitem__(self, index: Any) -> Any:
        is_whole = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        tensor = self._file.in_place(self._name) if is_whole else None
        return self._own[index] if tensor is None else tensor


def _safe_open(original: Function, filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
    opened = original(filename, framework, *args, **kwargs)
    if not _C.is_building() or framework not in {"pt", "torch", "pytorch"}:
        return opened
    return _File(opened, filename, args[0] if args else kwargs.get("device"))


def _give_name_to_a_new_file(path: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix=".spillway-new-", dir=path.parent) as folder:
            (empty := Path(folder, "empty")).touch()
            shutil.copymode(path, empty)
            empty.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"spillway: weights are still read from {path}, so it cannot be overwritten in place, "
            f"and it cannot be replaced either ({error.strerror}); write another file",
        ) from None


def _before_event(event: str, arguments: tuple[Any, ...]) -> None:
    """A source file that is about to be emptied gives up its name instead. It stays open."""
    if event != "open":
        return
    given, mode, flags = arguments
    if isinstance(given, int) or flags & (os.O_TRUNC | os.O_EXCL | os.O_NOFOLLOW) != os.O_TRUNC:
        return
    path = Path(os.fsdecode(given))
    # Only `os.open` has no mode. Its path may start from another folder, which is not told.
    is_known = mode is not None or path.is_absolute()
    if is_known and _C.is_source_file(os.fsencode(path)) and os.access(path, os.W_OK):
        _give_name_to_a_new_file(path.resolve())


def install() -> None:
    sys.addaudithook(_before_event)
    if importlib.util.find_spec("safetensors") is not None:
        wrap_everywhere(importlib.import_module("safetensors"), {"safe_open": _safe_open})
