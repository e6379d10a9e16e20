"""Lets the libraries that find tied weights by their addresses do that for offloaded ones.

An offloaded tensor has no address outside a lease, and asking for one is an error. While one of the
functions below runs, the answer is instead a number that compares as an address would.
"""

from contextvars import ContextVar
from fractions import Fraction
from types import ModuleType
from typing import Any

import torch

from spillway import _C
from spillway._wrapping import Function, when_imported, wrap, wrap_everywhere

_FIND_SHARED = ("storage_ptr", "_end_ptr", "_filter_shared_not_shared", "_is_complete")
# By module. A version of a library may lack some of them.
_COMPARE_ADDRESSES = {
    "accelerate.utils.modeling": (
        "id_tensor_storage",
        "set_module_tensor_to_device",
        "_get_parameter_id",
    ),
    "huggingface_hub.serialization._torch": _FIND_SHARED,
    "peft.tuners.tuners_utils": ("BaseTuner._unload_and_optionally_merge",),
    "safetensors.torch": _FIND_SHARED,
    "torch._tensor": ("Tensor.__deepcopy__", "Tensor._reduce_ex_internal"),
    "torch.serialization": ("_save", "_legacy_save"),
    "transformers.modeling_utils": ("_end_ptr", "_find_disjoint", "_find_identical"),
    "transformers.trainer": ("Trainer.create_optimizer",),
}
_comparing = ContextVar("comparing", default=False)


def _compare(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _comparing.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _comparing.reset(token)


def _data_ptr(original: Function, owner: torch.Tensor | torch.UntypedStorage) -> Any:
    if isinstance(owner, torch.Tensor):
        _C.note_raw_access(owner)
    elif not _comparing.get():
        _C.note_raw_access_to_storage(owner)
    try:
        return original(owner)
    except RuntimeError:
        storage = owner.untyped_storage() if isinstance(owner, torch.Tensor) else owner
        if not _comparing.get():
            raise
        # This runs what an optimizer's step has put off, which may give the storage memory.
        if _C.contents_of(storage) is None:
            return original(owner)
    offset = owner.storage_offset() * owner.itemsize if isinstance(owner, torch.Tensor) else 0
    # It lies beyond every real address, with room for each storage's offsets. It is no int, so code
    # that would read from it gets an error.
    return Fraction((storage._cdata << 64) + offset)


def _wrap_comparisons(module: ModuleType) -> None:
    functions = {}
    for path in _COMPARE_ADDRESSES[module.__name__]:
        class_name, _, name = path.rpartition(".")
        if class_name and hasattr(getattr(module, class_name, None), name):
            wrap(getattr(module, class_name), name, _compare)
        elif hasattr(module, path):
            functions[name] = _compare
    wrap_everywhere(module, functions)


def install() -> None:
    """It imports none of those libraries."""
    wrap(torch.Tensor, "data_ptr", _data_ptr)
    wrap(torch.UntypedStorage, "data_ptr", _data_ptr)
    for name in _COMPARE_ADDRESSES:
        when_imported(name, _wrap_comparisons)
