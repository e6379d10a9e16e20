"""Gives micro-batches that take turns their own view of what Python keeps for the whole process."""

import contextvars
import functools
import itertools
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.nn.utils import _named_member_accessor, parametrize

from spillway import _C
from spillway._sharing import Sharing, kind_of
from spillway._wrapping import Function, Replacements, wrapping

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class _Generator:
    """The `random` module, or NumPy's. It forks as torch's do in interleave/process_state.h."""

    def __init__(self, module: Any, get_state: Callable[[], Any], set_state: Callable[[Any], None]):
        self._module, self._get_state, self._set_state = module, get_state, set_state
        self._shared = get_state()
        self._own: dict[int, Any] = {}
        self._after_fork: dict[int, bytes] = {}
        self._was_drawn_from = False

    def enter(self, index: int) -> None:
        self._set_state(self._own.get(index, self._shared))

    def leave(self, index: int) -> None:
        if index in self._own:
            self._own[index] = self._get_state()
        else:
            self._shared = self._get_state()

    def fork(self, index: int) -> None:
        self._shared = self._get_state()
        self._module.seed(zlib.crc32(pickle.dumps((self._shared, index))))
        self._own[index] = self._get_state()
        self._after_fork[index] = pickle.dumps(self._own[index])

    def end(self, index: int) -> None:
        if index in self._own:
            state = pickle.dumps(self._own.pop(index))
            self._was_drawn_from |= state != self._after_fork.pop(index)

    def finish(self) -> None:
        self._set_state(self._shared)
        if self._was_drawn_from:
            self._module.random()


def _generators() -> list[_Generator]:
    found = [_Generator(random, random.getstate, random.setstate)]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        found.append(_Generator(numpy, lambda: numpy.get_state(legacy=False), numpy.set_state))
    return found


_MISSING = object()
_BEFORE_ALL = -1
_WATCHED_TURNS = 2
_set_attribute = nn.Module.__setattr__
_next_key = itertools.count(1)
# What the LibTorch layer knows each attribute by, from one call to the next.
_keys: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def _value_of(module: nn.Module, name: str) -> object:
    own = vars(module)
    tables = (own, own.get("_buffers", {}), own.get("_parameters", {}), own.get("_modules", {}))
    return next((table[name] for table in tables if name in table), _MISSING)


@dataclass
class _Attribute:
    """One that a micro-batch has set, as a layer of experts does with its auxiliary loss."""

    module: nn.Module
    name: str
    values: dict[int, object] = field(default_factory=dict)  # by who has set them

    def show_as_of(self, index: int) -> None:
        """Shows the value of that micro-batch, or else of the last one before it."""
        value = self.values[max(each for each in self.values if each <= index)]
        if value is not _MISSING and value is not _value_of(self.module, self.name):
            _set_attribute(self.module, self.name, value)  # type: ignore[arg-type]

    def forget_before(self, index: int) -> None:
        last = max(each for each in self.values if each <= index)
        self.values = {each: value for each, value in self.values.items() if each >= last}


_running: contextvars.ContextVar[Callable[[nn.Module, str, Any], None]] = contextvars.ContextVar(
    "spillway_set_attribute"
)


def _watched_set_attribute(module: nn.Module, name: str, value: Any) -> None:
    _running.get(_set_attribute)(module, name, value)


def _alone(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _C.go_on_alone()
    return original(*args, **kwargs)


def _rewiring() -> Iterator[tuple[object, str]]:
    """The functions that change what a model does, and leave no attribute to have a view of."""
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        yield nn.Module, f"register_{kind}_hook"
    yield nn.Module, "__delattr__"
    yield from ((_named_member_accessor, name) for name in ("swap_tensor", "swap_submodule"))
    yield parametrize, "cached"
    if (lora := sys.modules.get("peft.tuners.lora.layer")) is not None:
        yield from (
            (lora.LoraLayer, name) for name in ("scale_layer", "unscale_layer", "set_scale")
        )


@Replacements
def _watching_modules() -> Iterator[tuple[object, str, object]]:
    # Another library may have replaced the modules' __setattr__ since the import.
    global _set_attribute  # noqa: PLW0603
    _set_attribute = nn.Module.__setattr__
    yield nn.Module, "__setattr__", _watched_set_attribute
    for owner, name in _rewiring():
        yield owner, name, wrapping(getattr(owner, name), _alone)


class _MicroBatches(Generic[Batch, Result]):
    """python/interleave.cc calls the public methods, for one micro-batch at a time."""

    def __init__(
        self, work: Callable[[Batch], Result], batches: Sequence[Batch], sharing: Sharing | None
    ) -> None:
        self._work, self._batches, self._sharing = work, batches, sharing
        self._turns = 0
        self._context = contextvars.copy_context()
        self._generators = _generators()
        self._attributes: dict[int, _Attribute] = {}
        self._unended = set(range(len(batches)))
        self.results: dict[int, Result] = {}

    def run(self, index: int) -> None:
        if self._sharing is not None:
            self._sharing.copy_thread_locals()
            if self._sharing.reason:
                _C.go_on_alone()
        context = self._context.copy()
        context.run(_running.set, functools.partial(self._set, index))
        self.results[index] = context.run(self._work, self._batches[index])

    def enter(self, index: int) -> None:
        for generator in self._generators:
            generator.enter(index)
        for attribute in self._attributes.values():
            attribute.show_as_of(index)

    def leave(self, index: int) -> None:
        for generator in self._generators:
            generator.leave(index)
        # New work runs one micro-batch alone, so two turns show its changes before a third begins.
        self._turns += 1
        if self._sharing is not None and self._turns <= _WATCHED_TURNS:
            self._sharing.look_for_changes()

    def fork(self, index: int) -> None:
        for generator in self._generators:
            generator.fork(index)

    def end(self, index: int) -> None:
        for generator in self._generators:
            generator.end(index)
        self._unended.remove(index)
        ended = min(self._unended, default=len(self._batches)) - 1
        for attribute in self._attributes.values():
            attribute.forget_before(ended)

    def finish(self) -> None:
        for generator in self._generators:
            generator.finish()
        for attribute in self._attributes.values():
            attribute.show_as_of(len(self._batches))
        if self._sharing is not None:
            self._sharing.look_for_changes()

    def _set(self, index: int, module: nn.Module, name: str, value: Any) -> None:
        old = _value_of(module, name)
        keys = _keys.get(module, {})
        # A property sets other attributes, and `train()` mostly sets what is there already.
        is_property = hasattr(getattr(type(module), name, None), "__set__")
        if is_property or (old is value and name not in keys):
            _set_attribute(module, name, value)
            return
        if name not in keys:
            keys = _keys.setdefault(module, keys)
            keys[name] = next(_next_key)
        _C.before_change(keys[name], old if isinstance(old, torch.Tensor) else None)
        attribute = self._attributes.setdefault(
            keys[name], _Attribute(module, name, {_BEFORE_ALL: old})
        )
        _set_attribute(module, name, value)
        attribute.values[index] = value


def interleave(
    handle: _C.Offload,
    work: Callable[[Batch], Result],
    batches: Sequence[Batch],
    sharing: Sharing | None = None,
) -> list[Result]:
    """Without `sharing`, the caller has found that the code of `work` may take turns."""
    running = _MicroBatches(work, batches, sharing)
    try:
        with _watching_modules:
            _C.interleave(handle, len(batches), kind_of(work), running)
    finally:
        running.finish()
    return [running.results[index] for index in range(len(batches))]
