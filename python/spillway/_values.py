"""Python's values as bytes that can be loaded without running code.

They are those of `torch.save`, and are read with `weights_only=True`. What that does not know, and
training scripts keep in their state, is stored as a call of `restore`.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib
import io
import pathlib
import pickle
import random
import sys
import threading
import types
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

# Gives a name to a tensor that is stored elsewhere, or None.
NameTensor: TypeAlias = Callable[[torch.Tensor], str | None]
# Gives that tensor back, for its name and its device.
FindTensor: TypeAlias = Callable[[str, torch.device], torch.Tensor]

# Making one of these does nothing but hold its arguments.
_HARMLESS: list[Any] = [
    *(frozenset, range, slice, argparse.Namespace, types.SimpleNamespace),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random, torch.Generator),
]
_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

# Torch has one list of allowed classes for the whole process.
_allowing = threading.RLock()


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _record(module: str, name: str, contents: Any) -> object:
    """Of a class that the program has already. None of its methods runs."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type) and not hasattr(kind, "__del__"):
        if issubclass(kind, enum.Enum) and contents in kind.__members__:
            return kind.__members__[contents]
        if _is_named_tuple(kind):
            return tuple.__new__(kind, contents)
        if dataclasses.is_dataclass(kind):
            made = object.__new__(kind)
            for field, value in contents.items():
                object.__setattr__(made, field, value)
            return made
    raise pickle.UnpicklingError(
        f"{module}.{name} is no dataclass, enumeration or named tuple that has been imported"
    )


def _array(description: Any, shape: tuple[int, ...], data: torch.Tensor) -> Any:
    numpy = importlib.import_module("numpy")
    dtype = numpy.lib.format.descr_to_dtype(description)
    return numpy.frombuffer(data.numpy(), dtype).reshape(shape).copy()


def _numpy_generator(is_legacy: bool, state: dict[str, Any]) -> Any:
    numpy = importlib.import_module("numpy")
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(numpy.random, name)()
    if is_legacy:
        made = numpy.random.RandomState(bits)
        made.set_state(state)
        return made
    bits.state = state
    return numpy.random.Generator(bits)


_MAKERS: dict[str, Callable[..., object]] = {
    "path": pathlib.Path,
    "pure path": pathlib.PurePosixPath,
    "deque": deque,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES.get(factory), items),
    "record": _record,
    "array": _array,
    "scalar": lambda *arguments: _array(*arguments)[()],
    "generator": _numpy_generator,
}


def restore(kind: str, *arguments: Any) -> object:
    """Files name this function."""
    return _MAKERS[kind](*arguments)


def _reduce_numpy(value: Any) -> tuple[Any, ...] | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.random.Generator):
        return "generator", False, value.bit_generator.state
    if isinstance(value, numpy.random.RandomState):
        return "generator", True, value.get_state(legacy=False)
    is_scalar = isinstance(value, numpy.generic)
    if not (is_scalar or type(value) is numpy.ndarray) or value.dtype.hasobject:
        return None
    data = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
    description = numpy.lib.format.dtype_to_descr(value.dtype)
    return "scalar" if is_scalar else "array", description, value.shape, data


def _reduce_record(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in torch.serialization.get_safe_globals() or kind is uuid.SafeUUID:
        return None
    contents: object
    if isinstance(value, enum.Enum):
        contents = value.name
    elif _is_named_tuple(kind):
        contents = tuple(value)
    elif dataclasses.is_dataclass(kind) and not isinstance(value, dict):
        fields = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        contents = {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})
    else:
        return None
    return "record", kind.__module__, kind.__qualname__, contents


def _reduce(value: Any) -> tuple[Any, ...] | None:
    """The arguments of `restore`, or None to leave it to pickle."""
    if isinstance(value, pathlib.PurePath):
        return "path" if isinstance(value, pathlib.Path) else "pure path", str(value)
    if type(value) is deque:
        return "deque", list(value), value.maxlen
    if type(value) is defaultdict and value.default_factory in {None, *_FACTORIES.values()}:
        return "defaultdict", getattr(value.default_factory, "__name__", None), dict(value)
    if type(value).__module__.partition(".")[0] == "numpy":
        return _reduce_numpy(value)
    return None if isinstance(value, type) else _reduce_record(value)


def encode(part: str, value: object, name_tensor: NameTensor = lambda _: None) -> bytes:
    class Pickler(pickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if not isinstance(each, torch.Tensor):
                arguments = _reduce(each)
            elif (name := name_tensor(each)) is not None:
                is_parameter = isinstance(each, torch.nn.Parameter)
                arguments = "tensor", name, each.device, is_parameter, each.requires_grad
            else:
                arguments = None
            return NotImplemented if arguments is None else (restore, arguments)

    stream = io.BytesIO()
    try:
        module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
        torch.save(value, stream, pickle_module=module)
        decode(stream.getvalue(), lambda *_: torch.empty(0))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"spillway: part {part!r} could not be loaded again, since loading runs no code; keep "
            "to tensors, arrays, numbers, strings, paths, dataclasses and containers, or allow its "
            "classes with torch.serialization.add_safe_globals"
        ) from error
    return stream.getvalue()


def decode(data: bytes, find_tensor: FindTensor | None = None) -> Any:
    def restore_with_tensors(kind: str, *arguments: Any) -> object:
        if kind != "tensor" or find_tensor is None:
            return restore(kind, *arguments)
        name, device, is_parameter, requires_grad = arguments
        tensor = find_tensor(name, device)
        if is_parameter:
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.detach().requires_grad_(requires_grad)

    with _allowing:
        allowed = torch.serialization.get_safe_globals()
        more = [each for each in _HARMLESS if each not in allowed]
        with torch.serialization.safe_globals(
            [*more, (restore_with_tensors, f"{__name__}.restore")]
        ):
            return torch.load(io.BytesIO(data), weights_only=True)
