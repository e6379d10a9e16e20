"""An optimizer's `state`, whose tensors are in the store.

A tensor that is asked for is a managed copy. What is written to it goes into the state before the
next step, and for as long as anyone holds it, each step brings it up to date.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from spillway import _C


@dataclass(frozen=True)
class Names:
    """The keys of a rule's state. Any other key in an entry is the user's own."""

    counts: tuple[str, ...] = ()
    arrays: tuple[str, ...] = ()
    # Only a state dict has these.
    saved: tuple[str, ...] = ()

    def __contains__(self, name: object) -> bool:
        return name in (*self.counts, *self.arrays, *self.saved)


def _references(holder: MutableMapping[str, Any], key: str) -> int:
    return sys.getrefcount(holder[key])


_UNSHARED = _references({"probe": object()}, "probe")


def _stamp(value: object) -> object:
    managed = _C.managed(value) if isinstance(value, torch.Tensor) else None
    return managed.stamp if managed else None


class ParameterState(MutableMapping[str, Any]):
    """What an optimizer keeps for one parameter, under the names that torch's has."""

    def __init__(self, values: MutableMapping[str, Any] | None = None) -> None:
        self.stored: _C.StoredState | None = None
        self.names = Names()
        self.device = torch.device("cpu")
        self.on_use: Callable[[ParameterState], None] | None = None
        # What has been handed out or set. It may be a dict of the user's.
        self.values_ = {} if values is None else values
        # Of the copies that equal what is stored.
        self._stamps: dict[str, object] = {}

    def _stored_names(self) -> list[str]:
        return [] if self.stored is None else [*self.names.counts, *self.stored.names()]

    def _used(self) -> None:
        if self.on_use is not None:
            self.on_use(self)

    def _read(self, name: str) -> torch.Tensor:
        if self.stored is None or name not in self._stored_names():
            raise KeyError(name)
        if name == "step":
            return torch.tensor(float(self.stored.steps()), dtype=torch.float32, device="cpu")
        return self.stored.read(name, self.device)

    def __getitem__(self, name: str) -> Any:
        if name not in self.values_:
            self._used()
            with torch.inference_mode(False):
                self.values_[name] = self._read(name)
            self._stamps[name] = _stamp(self.values_[name])
        return self.values_[name]

    def __setitem__(self, name: str, value: object) -> None:
        # For torch's SGD, a momentum of None is one that has not started.
        if value is None and name in self.names.arrays and name in self:
            del self[name]
        if self.values_.get(name) is not value:
            self._stamps.pop(name, None)
        self.values_[name] = value
        self._used()

    def __delitem__(self, name: str) -> None:
        if name in self._stored_names():
            self.take_out(keep=[each for each in self._stored_names() if each != name])
            self.values_.pop(name, None)
        else:
            del self.values_[name]

    def __contains__(self, name: object) -> bool:
        return name in self.values_ or name in self._stored_names()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._stored_names(), *self.values_]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def clear(self) -> None:
        self.take_out(keep=[])
        self.values_.clear()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def extras(self) -> dict[str, Any]:
        """What the user keeps here besides the rule's state."""
        return {name: value for name, value in self.values_.items() if name not in self.names}

    def take_out(self, keep: Iterable[str]) -> None:
        """Leaves it with copies of those, and with nothing in the store."""
        self.values_.update({name: self[name] for name in keep})
        self.stored = None
        self._stamps.clear()

    def changes(self) -> dict[str, torch.Tensor]:
        """The rule's tensors that may differ from what is stored."""
        changed = {
            name: torch.as_tensor(value)
            for name, value in self.values_.items()
            if name in self.names
            and value is not None
            and (self._stamps.get(name) or object()) != _stamp(value)
        }
        steps = changed.get("step")
        if self.stored and steps is not None and steps.flatten().tolist() == [self.stored.steps()]:
            del changed["step"]
        return changed

    def fits(self, changes: dict[str, torch.Tensor]) -> bool:
        """Whether its stored state can take those."""
        sizes = None if self.stored is None else self.stored.sizes()
        arrays = changes.keys() - {"step"}
        return all(
            name in self.names.arrays and list(changes[name].shape) == sizes for name in arrays
        )

    def names_of_rule(self) -> list[str]:
        return [name for name in self if name in self.names]

    def is_users(self) -> bool:
        """Whether its values are in a dict that the user still has."""
        return _references(vars(self), "values_") > _UNSHARED

    def note_stored(self, *, changed_in_store: bool) -> None:
        """Drops the copies that nobody else holds. The store has their values, or later ones."""
        is_users = self.is_users()
        if is_users and changed_in_store:
            self.values_.update({name: self[name] for name in self._stored_names()})
        for name in [name for name in self.values_ if name in self.names]:
            if name not in self._stored_names() or not (is_users or self._is_held(name)):
                del self.values_[name]
                self._stamps.pop(name, None)
                continue
            if changed_in_store:
                self._refresh(name)
            self._stamps[name] = _stamp(self.values_[name])

    def _is_held(self, name: str) -> bool:
        if not isinstance(self.values_[name], torch.Tensor):
            return False
        if _references(self.values_, name) > _UNSHARED:
            return True
        if managed := _C.managed(self.values_[name]):
            return not managed.has_one_user
        # The object that stands for the storage counts too.
        storage = self.values_[name].untyped_storage()
        return bool(torch._C._storage_Use_Count(storage._cdata) > 1 + 1)

    def _refresh(self, name: str) -> None:
        value, now = self.values_[name], self._read(name)
        if isinstance(value, torch.Tensor) and value.numel() == now.numel():
            with torch.no_grad():
                value.copy_(now)
        else:
            self.values_[name] = now


class State(defaultdict[torch.Tensor, Any]):
    """Moves what is assigned into the store without waiting for the next step."""

    def __init__(self, on_set: Callable[[torch.Tensor], None] | None = None) -> None:
        super().__init__(ParameterState)
        self._on_set = on_set

    def __setitem__(self, parameter: torch.Tensor, entry: object) -> None:
        super().__setitem__(parameter, entry)
        if self._on_set is not None:
            self._on_set(parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy
