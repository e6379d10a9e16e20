"""Finds the tensors to which the `dtype` of `Offload.build` does not apply.

`from_pretrained` makes a model with that dtype as the default. So a buffer that the model computes
in a dtype of its own choice, as it does with the frequencies of RoPE, keeps that one.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spillway import _C
from spillway._modules import named_tensors

_NAME_A_DTYPE = {"float", "double", "half", "bfloat16"}


def _flat(values: Sequence[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value[:64]  # longer ones are data
        else:
            yield value


def _of_transformers(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype] | None:
    """What `from_pretrained` would give, by name. Nothing if its config does not make the model."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            twin = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    except TypeError:
        return None
    kept = [*(getattr(twin, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        kept += twin._keep_in_fp32_modules or ()
    return {
        name: torch.float32 if any(part in name for part in kept) else tensor.dtype
        for name, tensor, _ in named_tensors(twin, only_persistent=False)
    }


class ChosenDtypes(TorchFunctionMode):
    """Follows what is computed from a tensor whose floating-point dtype was named."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._chosen: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        # As they were first registered, since a loader replaces them.
        self._buffers: dict[tuple[int, str], tuple[weakref.ref[torch.nn.Module], bool]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        if getattr(func, "__name__", "") in _NAME_A_DTYPE or any(
            map(self._is_chosen, _flat(given))
        ):
            for each in _flat([result]):
                if type(each) is torch.Tensor and each.layout == torch.strided:
                    self._chosen[each.untyped_storage()._cdata] = each.untyped_storage()
        return result

    def note_buffer(self, module: torch.nn.Module, name: str, buffer: torch.Tensor) -> None:
        first = self._buffers.get((id(module), name))
        if first is None or first[0]() is not module:
            self._buffers[id(module), name] = weakref.ref(module), self._is_chosen(buffer)

    def exceptions(self, model: torch.nn.Module) -> dict[int, torch.dtype]:
        """The dtypes of some of its tensors, by their ids."""
        found = {
            id(buffer): buffer.dtype
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if self._buffers.get((id(module), name), (None, False))[1]
        }
        transformers = sys.modules.get("transformers.modeling_utils")
        waiting = [model] if transformers else []
        while transformers and waiting:
            module = waiting.pop()
            is_theirs = isinstance(module, transformers.PreTrainedModel)
            wanted = _of_transformers(module, self._dtype) if is_theirs else None
            if wanted is None:
                waiting += module.children()
                continue
            for name, tensor, _ in named_tensors(module, only_persistent=False):
                if name in wanted:
                    found[id(tensor)] = wanted[name]
        return {key: dtype for key, dtype in found.items() if dtype.is_floating_point}

    def _is_chosen(self, value: object) -> bool:
        if isinstance(value, torch.dtype):
            return value.is_floating_point
        if type(value).__module__ == "numpy":
            return getattr(getattr(value, "dtype", None), "kind", "") == "f"
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return False
        if not value.is_floating_point():
            return False
        # What `from_numpy` lends cannot be resized, and has NumPy's dtype.
        storage = value.untyped_storage()
        lent = not storage.resizable() and not _C.is_tagged(value)
        return lent or storage._cdata in self._chosen
