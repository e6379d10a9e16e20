"""One load of a checkpoint. Whatever can fail is done before any part changes."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from spillway import _C, _values
from spillway._filling import Filling, tensors_in
from spillway._modules import any_managed, named_tensors, place_of, view_of, view_of_dict
from spillway._optimizer import FusedOptimizer
from spillway._parts import (
    COUNT_BYTES,
    MASTERS,
    PYTHON,
    RANDOM,
    STATE_DICT,
    TENSORS,
    Part,
    owners_of_extra_state,
    python_state,
    random_state,
)
from spillway._quantized import take_scales
from spillway._state_dicts import (
    can_stream_tensors,
    dense_tensors,
    is_like,
    is_usual,
    state_dict_of,
    with_tied_names,
)
from spillway._streaming import parameters_of


def _tensors_of(part: Part) -> list[torch.Tensor]:
    if isinstance(part, torch.nn.Module):
        return [each.tensor for each in named_tensors(part, only_persistent=False)]
    return parameters_of(part) if isinstance(part, Optimizer) else list(tensors_in(part, set()))


def _set_options(optimizer: FusedOptimizer) -> None:
    for group, options in zip(optimizer.param_groups, optimizer._handle.options(), strict=True):
        group.update(options)
    optimizer._keeper.show_load()


def _state_by_parameter(optimizer: Optimizer, saved: dict[str, Any]) -> dict[torch.Tensor, Any]:
    """Copies of the saved entries that are not empty."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    pairs = zip(keys, parameters_of(optimizer), strict=True)
    return {each: dict(saved["state"][key]) for key, each in pairs if saved["state"].get(key)}


def _load_exactly(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Torch's load rounds all state to the weights' dtype, and a run would go on differently."""
    optimizer.load_state_dict(saved)
    if isinstance(optimizer, FusedOptimizer):
        return
    for parameter, entry in _state_by_parameter(optimizer, saved).items():
        for name, value in entry.items():
            loaded = optimizer.state[parameter].get(name)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][name] = value


def _try_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Raises what the load of another kind of optimizer's state would, and changes nothing."""
    state = _state_by_parameter(optimizer, saved)
    if isinstance(optimizer, FusedOptimizer):
        for parameter, entry in itertools.islice(state.items(), 1):
            optimizer._try_state(parameter, entry)
    # Another library's methods may do anything, such as pass the state on to an inner optimizer.
    elif type(optimizer).__module__.startswith("torch.optim."):
        groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
        trial = object.__new__(type(optimizer))
        trial.defaults = dict(optimizer.defaults)
        trial.__setstate__(
            {
                "state": state,
                "param_groups": [given | {"params": own["params"]} for given, own in groups],
            }
        )


def _differs(name: str, how: str) -> RuntimeError:
    return RuntimeError(f"spillway: cannot load the checkpoint: part {name!r} differs: {how}")


class Loading:
    def __init__(
        self, reader: _C.CheckpointReader, parts: Mapping[str, Part], *, random: bool
    ) -> None:
        self._reader = reader
        self._saved = set(reader.parts())
        self._managed = any_managed(each for part in parts.values() for each in _tensors_of(part))
        found = None if self._managed is None else _C.managed(self._managed)
        self._rank = found.rank if found else 0
        self._streamed = _C.Checkpoint()
        # These may fail half-way, so what they write is undone if they or the load do.
        self._doubtful: list[Callable[[], object]] = []
        self._afterwards: list[Callable[[], object]] = []
        for name, part in parts.items():
            self._add(name, part)
        if random:
            self._add_random_state()

    def run(self) -> None:
        def load() -> None:
            for action in self._doubtful:
                action()
            self._streamed.load(self._reader)

        _C.undoing_on_error(load) if self._doubtful else load()
        for action in self._afterwards:
            action()

    def _add_random_state(self) -> None:
        if RANDOM in self._saved:
            self._streamed.add_random_state()
        if RANDOM + PYTHON in self._saved and self._rank < self._reader.ranks():
            saved = _values.decode(self._reader.read(RANDOM + PYTHON, self._rank))
            self._afterwards.append(lambda: random_state().put(saved))

    def _add(self, name: str, part: Part) -> None:
        state = python_state(name, part)
        if isinstance(part, torch.nn.Module):
            if not self._add_module(name, part):
                return
        elif (
            isinstance(part, Optimizer) and name not in self._saved and name + PYTHON in self._saved
        ):
            self._add_state_dict(name, part)
            return
        elif isinstance(part, Optimizer) and not isinstance(part, FusedOptimizer):
            self._reader.read(name, self._rank)
            raise _differs(name, f"it is not of a {type(part).__name__} that ran its own code")
        elif isinstance(part, FusedOptimizer):
            self._streamed.add_optimizer(name, part._current())
            self._afterwards.append(lambda: _set_options(part))
        elif isinstance(part, torch.Tensor):
            self._streamed.add_tensor(name, part)
        elif isinstance(part, bytearray):
            data = self._reader.read(name, self._rank)
            self._afterwards.append(lambda: part.__setitem__(slice(None), data))
        elif name + PYTHON not in self._saved:
            self._add_scheduler_of_cpp(name, part)
        if state is None or name + PYTHON not in self._saved:
            return
        saved, stand_ins = self._value(name, PYTHON)
        if isinstance(part, dict):
            self._add_dict(name, part, saved, stand_ins)
        else:
            self._afterwards.append(lambda: state.put(saved))

    def _add_state_dict(self, name: str, optimizer: Optimizer) -> None:
        """That of an optimizer which was not fused when it was saved."""
        saved, _ = self._value(name, PYTHON, is_state=True)
        if not isinstance(saved, dict):
            raise _differs(name, "it is not an optimizer")
        if saved.keys() != {"state", "param_groups"}:
            self._afterwards.append(lambda: optimizer.load_state_dict(saved))
            return
        given, own = (
            [len(group["params"]) for group in groups]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if given != own:
            raise _differs(name, f"it has groups of {given} parameters, not of {own}")
        try:
            _try_load(optimizer, saved)
        except (KeyError, ValueError) as error:
            kind = type(optimizer).__name__
            raise _differs(name, f"it is not of a {kind} ({error!r})") from error
        self._afterwards.append(lambda: _load_exactly(optimizer, saved))

    def _stand_ins(
        self, part: str, likes: Mapping[str, torch.Tensor], *, is_state: bool = False
    ) -> dict[str, torch.Tensor]:
        """New tensors that hold those of that part."""
        tensors = self._reader.stand_ins(part, self._rank, likes, self._managed, is_state)
        checkpoint = _C.Checkpoint()
        checkpoint.add_module(part, view_of_dict(tensors))
        checkpoint.load(self._reader)
        return tensors

    def _value(
        self, name: str, suffix: str, *, is_state: bool = False
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        part = name + TENSORS
        stand_ins = self._stand_ins(part, {}, is_state=is_state) if part in self._saved else {}

        def find(key: str, device: torch.device) -> torch.Tensor:
            if device.type == "cuda" and torch.cuda.is_available():
                _C.move_if_managed(stand_ins[key], device, None)
                stand_ins[key] = stand_ins[key].to(device)
            return stand_ins[key]

        return _values.decode(self._reader.read(name + suffix, self._rank), find), stand_ins

    def _give_masters_later(self, part: str, tensors: Mapping[str, torch.Tensor]) -> None:
        if part in self._saved:
            self._afterwards.append(lambda: self._reader.give_masters(part, self._rank, tensors))

    def _add_dict(
        self, name: str, part: dict[Any, Any], saved: object, stand_ins: Mapping[str, torch.Tensor]
    ) -> None:
        if not isinstance(saved, dict):
            raise _differs(name, "it is not a dict")
        filling = Filling(name, part, saved)
        self._afterwards.append(filling.finish)
        keys = {place_of(tensor): key for key, tensor in stand_ins.items()}
        pairs = [(keys.get(place_of(values)), target) for target, values in filling.pairs()]
        self._give_masters_later(name + TENSORS, {key: target for key, target in pairs if key})

    def _add_scheduler_of_cpp(self, name: str, part: Part) -> None:
        data = self._reader.read(name, self._rank)
        if not isinstance(part, LRScheduler) or len(data) != COUNT_BYTES:
            raise _differs(name, f"it is not a {type(part).__name__}")
        count = int.from_bytes(data, "little")

        def put() -> None:
            lrs = [group["lr"] for group in part.optimizer.param_groups]
            vars(part).update(last_epoch=count, _step_count=count + 1, _last_lr=lrs)

        self._afterwards.append(put)

    def _add_module(self, name: str, module: torch.nn.Module) -> bool:
        """Returns whether its extra state is apart from its other entries."""
        is_state_dict = name + STATE_DICT in self._saved
        if not is_state_dict:
            self._check_extra_state(name, module)
        if not is_state_dict and (is_usual(module) or self._has_own_names(name, module)):
            self._streamed.add_module(name, view_of(named_tensors(module, only_persistent=True)))
            return True
        own = state_dict_of(module)
        given = with_tied_names(self._stand_ins(name, dense_tensors(own)), own)
        if is_state_dict:
            (others, metadata), _ = self._value(name, STATE_DICT)
            given.update(others)
            vars(given)["_metadata"] = metadata
        else:
            given.update({key: own[key] for key in own if key.endswith("_extra_state")})
        actions = self._afterwards if is_like(given, own) else self._doubtful
        load_scales = take_scales(module, given, own)
        actions += [lambda: module.load_state_dict(given), load_scales]
        self._give_masters_later(name, dense_tensors(own))
        self._give_masters_later(name + MASTERS, dense_tensors(dict(module.named_parameters())))
        return not is_state_dict

    def _has_own_names(self, name: str, module: torch.nn.Module) -> bool:
        """C++ stores a module's tensors as they are, as release 0.1.0 did whatever its hooks."""
        if not can_stream_tensors(module):
            return False
        first: dict[object, str] = {}
        for key, tensor, _ in named_tensors(module, only_persistent=True):
            first.setdefault(place_of(tensor), key)
        return set(first.values()) == set(self._reader.names(name, self._rank))

    def _check_extra_state(self, name: str, module: torch.nn.Module) -> None:
        if name + PYTHON not in self._saved:
            return
        saved = _values.decode(
            self._reader.read(name + PYTHON, self._rank), lambda *_: torch.empty(0)
        )
        if others := sorted(saved.keys() ^ owners_of_extra_state(module).keys()):
            raise _differs(name, f"only one of the two has extra state for the modules {others}")
