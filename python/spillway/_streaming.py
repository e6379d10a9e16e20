"""Has any optimizer with managed parameters keep its state in the store.

The optimizer's own code runs, within a scope that libtorch/dispatch/streamed_step.h describes.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from spillway import _C
from spillway._modules import is_dense
from spillway._quantized import parts_of
from spillway._wrapping import Function, wrap

# The function in which torch runs the hooks of a step, and then the class's own `step`.
_HOOKED = Optimizer.profile_hook_step(len).__code__
# The name of the method with which a fused optimizer steps.
_FUSED_STEP = "_take_fused_step"


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _tensors_in_state(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Quantized state comes as the plain tensors within it."""
    for each in tree_leaves(list(optimizer.state.values())):
        if isinstance(each, torch.Tensor):
            yield each
            yield from (part.tensor for part in parts_of("", each))


def _ordinary_state(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for each in _tensors_in_state(optimizer) if not _C.managed(each)]


@contextmanager
def _streaming(
    optimizer: Optimizer,
    parameters: list[torch.Tensor],
    state: list[torch.Tensor],
    *,
    is_step: bool,
) -> Iterator[None]:
    with _C.streamed_step(type(optimizer).__name__, parameters, state, is_step):
        yield
    # This also prepares the classes of new quantized state for parts that are managed.
    list(_tensors_in_state(optimizer))


def manage_state(optimizer: Optimizer) -> None:
    with _streaming(optimizer, parameters_of(optimizer), _ordinary_state(optimizer), is_step=False):
        pass


def _paused(closure: Function) -> Function:
    """A closure runs the model, and nothing that it makes is state."""

    @functools.wraps(closure)
    def paused(*args: Any, **kwargs: Any) -> Any:
        with _C.pause():
            return closure(*args, **kwargs)

    return paused


def _streamed(step: Function) -> Function:
    def streamed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return step(optimizer, *args, **kwargs)
        # A scheduler keeps the `step` that the optimizer had before it was made a fused one.
        if hasattr(type(optimizer), _FUSED_STEP):
            return getattr(optimizer, _FUSED_STEP)(*args, **kwargs)
        parameters = parameters_of(optimizer)
        if not any(map(_C.is_tagged, parameters)):
            return step(optimizer, *args, **kwargs)
        if args and callable(args[0]):
            args = (_paused(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = _paused(kwargs["closure"])
        with _streaming(optimizer, parameters, _ordinary_state(optimizer), is_step=True):
            return step(optimizer, *args, **kwargs)

    return streamed


_STREAMED = _streamed(len).__code__


def _stream_steps_of(kind: type[Optimizer]) -> None:
    """The step is replaced within torch's function, since schedulers hold on to that one.

    Torch's own hooks would not do, because those after a step are left out if it raises.
    """
    hooked = inspect.unwrap(kind.step, stop=lambda each: getattr(each, "__code__", 0) is _HOOKED)
    if getattr(hooked, "__code__", None) is not _HOOKED or hasattr(kind, _FUSED_STEP):
        return
    cell = hooked.__closure__[_HOOKED.co_freevars.index("func")]
    if getattr(cell.cell_contents, "__code__", None) is not _STREAMED:
        cell.cell_contents = _streamed(cell.cell_contents)


def _patch_step(original: Function, optimizer: Optimizer) -> None:
    original(optimizer)
    _stream_steps_of(type(optimizer))


def _load_state_dict(original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    parameters = parameters_of(optimizer)
    if hasattr(type(optimizer), _FUSED_STEP) or not any(map(_C.is_tagged, parameters)):
        return original(optimizer, *args, **kwargs)

    # Torch keeps the very tensors that it is given, which are the caller's or lie in a mapped file.
    @functools.cache
    def own(tensor: torch.Tensor) -> torch.Tensor:
        for part in parts_of("", tensor):
            part.tensor.data = own(part.tensor)
        return tensor.clone() if is_dense(tensor) and not _C.is_tagged(tensor) else tensor

    with _streaming(optimizer, parameters, [], is_step=False):
        result = original(optimizer, *args, **kwargs)
        for key, entry in optimizer.state.items():
            optimizer.state[key] = tree_map_only(torch.Tensor, own, entry)
    return result


def _start_adagrad(
    original: Function, optimizer: Optimizer, /, params: Iterable[Any], *args: Any, **kwargs: Any
) -> None:
    """It makes all its state at once."""
    if isinstance(params, Iterator):
        params = list(params)
    groups = [each for each in params if isinstance(each, dict)]
    for group in groups:
        if isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    leaves = tree_leaves([group.get("params") for group in groups] or list(params))
    parameters = [each for each in leaves if isinstance(each, torch.Tensor)]
    with _streaming(optimizer, parameters, [], is_step=False):
        original(optimizer, params, *args, **kwargs)


def _with_subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)


def install() -> None:
    for kind in _with_subclasses(Optimizer):
        _stream_steps_of(kind)
    wrap(Optimizer, "_patch_step_function", _patch_step)
    wrap(Optimizer, "load_state_dict", _load_state_dict)
    wrap(torch.optim.Adagrad, "__init__", _start_adagrad)
