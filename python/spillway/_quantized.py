"""Finds the plain tensors that a quantized weight consists of, so that those can be managed.

A subclass with operations of its own, as torchao has them, names its parts by `__tensor_flatten__`.
A subclass of Parameter, as bitsandbytes has them, is itself the packed values, and keeps its scales
in attributes.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from spillway import _C
from spillway._modules import NamedTensor, is_dense, place_of

# Smaller parts are tables of codes and the like, which libraries share between their weights.
_SMALLEST_BYTES = 4097
# A scale may be quantized in its turn, and so lie this many objects deep.
_DEPTH = 2


def has_own_operations(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _can_be_opened(tensor: torch.Tensor) -> bool:
    """Torch's own subclasses, such as DTensor, work on their parts where nothing can step in."""
    return (
        hasattr(tensor, "__tensor_flatten__")
        and inspect.ismethod(type(tensor).__torch_dispatch__)
        and not type(tensor).__module__.startswith("torch.")
    )


@functools.cache
def _intercept_within(subclass: Any) -> None:
    original = subclass.__torch_dispatch__.__func__

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return _C.call_intercepted(original, *args, **kwargs)

    subclass.__torch_dispatch__ = classmethod(dispatch)


def _in_attributes(owner: object, prefix: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(owner).items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}.{name}", value
        elif depth > 0 and hasattr(value, "__dict__") and not callable(value):
            yield from _in_attributes(value, f"{prefix}.{name}", depth - 1)


def _all_parts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if not has_own_operations(tensor):
        if isinstance(tensor, torch.nn.Parameter) and type(tensor) is not torch.nn.Parameter:
            yield from _in_attributes(tensor, name, _DEPTH)
    elif _can_be_opened(tensor):
        _intercept_within(type(tensor))
        for key in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield f"{name}.{key}", getattr(tensor, key)
            yield from _all_parts(f"{name}.{key}", getattr(tensor, key))


def _worth_managing(found: Iterable[tuple[str, torch.Tensor]]) -> list[NamedTensor]:
    return [
        NamedTensor(name, part, is_parameter=True)
        for name, part in found
        if is_dense(part) and not part.is_meta and not part.requires_grad
        if part.nbytes >= _SMALLEST_BYTES or _C.is_tagged(part)
    ]


def parts_of(name: str, tensor: torch.Tensor) -> list[NamedTensor]:
    """Those beside the tensor itself. From now on its class can work with managed ones."""
    if type(tensor) in {torch.Tensor, torch.nn.Parameter}:
        return []
    return _worth_managing(_all_parts(name, tensor))


def _parts_of_layer(prefix: str, layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """An 8-bit layer takes them over from its weight at its first use."""
    own: dict[str, torch.Tensor] = dict(layer.named_parameters(prefix, recurse=False))
    own.update(layer.named_buffers(prefix, recurse=False))
    for name, tensor in own.items():
        yield from _all_parts(name, tensor)
    state = vars(layer).get("state")
    if hasattr(state, "__dict__") and any(each.itemsize == 1 for each in own.values()):
        yield from _in_attributes(state, f"{prefix}.state".lstrip("."), 0)


def parts_in(module: torch.nn.Module) -> list[NamedTensor]:
    """Those of all its tensors."""
    layers = module.named_modules()
    return _worth_managing(part for each in layers for part in _parts_of_layer(*each))


def take_scales(
    module: torch.nn.Module, given: MutableMapping[str, Any], own: Mapping[str, Any]
) -> Callable[[], None]:
    """Takes what bitsandbytes saves beside a weight out of `given`, and returns what loads that.

    Its layers refuse or ignore their own entries. `own` is the module's `state_dict`.
    """
    pairs = []
    for prefix, layer in module.named_modules():
        if not type(layer._parameters.get("weight")).__module__.startswith("bitsandbytes"):
            continue
        start = f"{prefix}." if prefix else ""
        if f"{start}weight" not in given:
            continue
        places = {place_of(part) for _, part in _parts_of_layer(prefix, layer)}
        for name, target in own.items():
            if not name.startswith(start) or name.removeprefix(start) in layer._parameters:
                continue
            values = given.pop(name, None)
            # It makes some entries anew for each save, so those can only be compared.
            is_made = place_of(target) not in places
            if (
                values is None
                or target.shape != values.shape
                or (is_made and not target.cpu().equal(values.cpu()))
            ):
                raise RuntimeError(
                    f"spillway: {name} differs, so these weights were quantized from other values "
                    "or in another way. Nothing was loaded; make the model from the same files"
                )
            pairs.append((target, values))

    @torch.no_grad()
    def load() -> None:
        for target, values in pairs:
            target.copy_(values)

    return load


def warn_of_closed(named: Iterable[NamedTensor]) -> None:
    for name, tensor, _ in named:
        if has_own_operations(tensor) and not _can_be_opened(tensor):
            warnings.warn(
                f"spillway: {name} stays in ordinary memory, outside the budget, since a "
                f"{type(tensor).__name__} does not let Spillway reach the tensors within it",
                stacklevel=4,
            )
            return
