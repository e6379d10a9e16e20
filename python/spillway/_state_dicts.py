"""Makes saving and loading a module mean what its `state_dict` and `load_state_dict` mean.

Most modules leave those as torch has them, and their tensors stream straight to and from a file.
For the others, a load fills stand-ins in the store, and gives them to `load_state_dict`.
"""

import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import batchnorm, instancenorm, lazy

from spillway._modules import can_be_streamed, is_dense, named_tensors, place_of

_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# Their own differ only for the files of early versions of torch, or for lazy parameters.
_USUAL = {
    vars(kind).get(name)
    for kind in (
        torch.nn.Module,
        batchnorm._NormBase,
        instancenorm._InstanceNorm,
        lazy.LazyModuleMixin,
    )
    for name in _METHODS
} - {None}

swap_tensors: Callable[[torch.Tensor, torch.Tensor], None] = torch.utils.swap_tensors


def has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


def can_stream_tensors(module: torch.nn.Module) -> bool:
    tensors = named_tensors(module, only_persistent=True)
    return all(can_be_streamed(name, tensor) for name, tensor, _ in tensors)


def is_usual(module: torch.nn.Module) -> bool:
    """Whether its `state_dict` is its tensors under their own names, apart from any extra state."""
    return can_stream_tensors(module) and all(
        not any(getattr(each, hooks) for hooks in _HOOKS)
        and all(getattr(getattr(each, name), "__func__", None) in _USUAL for name in _METHODS)
        for each in module.modules()
    )


def state_dict_of(module: torch.nn.Module) -> OrderedDict[str, Any]:
    """With the module's own tensors in place of their aliases."""
    tensors = [each.tensor for each in named_tensors(module, only_persistent=False)]
    own = {place_of(each): each for each in tensors if is_dense(each)}
    with torch.no_grad():
        state = module.state_dict()
    found = OrderedDict(
        (name, own.get(place_of(value), value) if is_dense(value) else value)
        for name, value in state.items()
    )
    vars(found).update(getattr(state, "__dict__", {}))
    return found


def dense_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in state.items() if is_dense(value)}


def with_tied_names(given: Mapping[str, Any], own: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A file has a tied weight under one name, and `load_state_dict` wants it under each."""
    tensors = dense_tensors(own)
    by_place = {place_of(tensors[name]): given[name] for name in tensors if name in given}
    tied = {
        name: by_place[place_of(each)]
        for name, each in tensors.items()
        if place_of(each) in by_place
    }
    return OrderedDict({**tied, **given})


def is_like(given: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Whether it has the same names and shapes, so that a load will hardly fail half-way."""
    return given.keys() == own.keys() and all(
        not torch.nn.parameter.is_lazy(own[name])
        and getattr(given[name], "shape", None) == getattr(own[name], "shape", None)
        for name in own
    )


def tensors_to_fill(module: torch.nn.Module) -> list[torch.Tensor]:
    """Those of its own that its `state_dict` shows."""
    tensors = [each.tensor for each in named_tensors(module, only_persistent=True)]
    if is_usual(module) or not any(is_dense(each) and each.is_meta for each in tensors):
        return tensors
    own = {id(each) for each in tensors}
    shown = dense_tensors(state_dict_of(module))
    for name, tensor in shown.items():
        if tensor.is_meta and id(tensor) not in own:
            raise ValueError(
                f"spillway: {name} is computed from tensors on the meta device, which a load "
                "cannot fill; call the module's to_empty first"
            )
    return list(shown.values())


@contextmanager
def off_meta(
    tensors: Iterable[torch.Tensor],
) -> Iterator[dict[int, tuple[torch.Tensor, torch.Tensor]]]:
    """Gives those on the meta device memory on the CPU, and takes it away again after an error.

    It yields each of them by its id, with what to swap it with to be on the meta device again.
    """
    swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    try:
        for tensor in tensors:
            if is_dense(tensor) and tensor.is_meta:
                real = torch.empty_like(tensor, device="cpu")
                real = torch.Tensor._make_subclass(type(tensor), real, tensor.requires_grad)
                vars(real).update(vars(tensor))
                swap_tensors(tensor, real)
                swapped[id(tensor)] = tensor, real
        yield swapped
    except BaseException as error:
        # Its frames hold aliases, which a swap does not allow.
        traceback.clear_frames(error.__traceback__)
        for pair in swapped.values():
            swap_tensors(*pair)
        raise
