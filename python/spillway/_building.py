"""What `Offload.build` adds to the LibTorch layer's: it learns of modules as they are filled."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.modules import module as hooks

from spillway import _C
from spillway._dtypes import ChosenDtypes
from spillway._modules import is_dense
from spillway._quantized import has_own_operations, parts_of

# With threads, transformers reads every weight before it assigns the first.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is one that the store can take."""
    return is_dense(tensor) and not tensor.is_meta


class ModuleWatch:
    """Notes the modules that this thread gives a parameter, a buffer or a child."""

    def __init__(self, building: _C.Building, dtypes: ChosenDtypes | None) -> None:
        self._building = building
        self._dtypes = dtypes
        self._thread = threading.get_ident()
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = (
            weakref.WeakValueDictionary()
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._note))
            stack.enter_context(hooks.register_module_buffer_registration_hook(self._note))
            stack.enter_context(hooks.register_module_module_registration_hook(self._note))
            if self._dtypes is not None:
                stack.enter_context(self._dtypes)
            if _ONE_AT_A_TIME not in os.environ:
                os.environ[_ONE_AT_A_TIME] = "1"
                stack.callback(os.environ.pop, _ONE_AT_A_TIME, None)
            yield

    def outermost(self) -> list[torch.nn.Module]:
        modules = list(self._modules.values())
        children = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in children]

    def _note(self, module: torch.nn.Module, name: str, value: object) -> None:
        if threading.get_ident() != self._thread:
            return
        self._modules[id(module)] = module
        if isinstance(value, torch.nn.Parameter):
            # No operation made it, so nothing has caught it. A copy is caught as it is made.
            copy_if_in_mapped_file(value)
            own = [] if has_own_operations(value) else [value]
            for tensor in own + [part.tensor for part in parts_of(name, value)]:
                self._building.note_parameter(tensor)
        elif self._dtypes is not None and isinstance(value, torch.Tensor):
            self._dtypes.note_buffer(module, name, value)


def copy_if_in_mapped_file(tensor: torch.Tensor) -> None:
    """Memory that NumPy or a buffer lends looks the same, and is copied as well."""
    if (
        is_plain(tensor)
        and tensor.is_cpu
        and not _C.is_tagged(tensor)
        and not tensor.untyped_storage().resizable()
    ):
        tensor.data = torch.empty_like(tensor).copy_(tensor.detach())
