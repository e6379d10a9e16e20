"""Keeps an optimizer's `state` and the LibTorch layer's entries in step."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress

import torch

from spillway import _C
from spillway._offload import Offload, turns
from spillway._state import Names, ParameterState, State
from spillway._streaming import parameters_of

# So that `state[p]["exp_avg"].add_(state[q]["exp_avg"])` does not store its copies in between.
_RECENT_ENTRIES = 2


class StateKeeper:
    """Its callers hold the Offload's turn."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, offload: Offload, handle: _C.Optimizer, names: Names
    ) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._offload = offload
        self._handle = handle
        self._names = names
        # The state that the LibTorch layer has for each parameter, by its id.
        self._bound: dict[int, tuple[torch.Tensor, _C.StoredState]] = {}
        self._recent: deque[tuple[torch.Tensor, weakref.ref[ParameterState]]] = deque()

    def new_state(self) -> State:
        note = weakref.WeakMethod(self._note_set)
        return State(lambda parameter: (method := note()) and method(parameter))

    def store_changes(self) -> None:
        """Before anything that uses the state."""
        if self._offload._handle.is_planning():
            return
        self._recent.clear()
        entries = list(self._entries())
        present = {id(parameter) for parameter, _ in entries}
        for key in self._bound.keys() - present:
            self._bind(self._bound[key][0], None)
        own: set[int] | None = None
        for parameter, entry in entries:
            if entry.values_ or entry.stored is None:
                own = {id(each) for each in parameters_of(self._optimizer)} if own is None else own
                if id(parameter) in own:
                    self._store(parameter, entry)
            self._bind(parameter, entry.stored)

    def show_step(self) -> None:
        """After a step."""
        if self._offload._handle.is_planning():
            return
        if self._handle.count_entries() != len(self._bound):
            self._find_states()
        self._refresh()

    def show_load(self) -> None:
        """After the state of all parameters has been replaced."""
        state = self._optimizer.state
        self._bound.clear()
        self._recent.clear()
        for parameter, entry in list(self._entries()):
            entry.values_ = {}
            entry.stored = None
            del state[parameter]
        self._find_states()

    def extras(self) -> dict[int, dict[str, object]]:
        """What the user keeps besides the rule's state, by each parameter's overall place."""
        found = {id(parameter): entry.extras() for parameter, entry in self._entries()}
        places = enumerate(parameters_of(self._optimizer))
        return {place: found[id(each)] for place, each in places if found.get(id(each))}

    def set_extras(self, extras: Mapping[int, Mapping[str, object]]) -> None:
        for place, parameter in enumerate(parameters_of(self._optimizer)):
            if extras.get(place):
                self._entry_of(parameter).update(extras[place])

    def _entries(self) -> Iterator[tuple[torch.Tensor, ParameterState]]:
        for parameter, entry in list(self._optimizer.state.items()):
            if type(entry) is ParameterState and entry.on_use is not None:
                yield parameter, entry
            elif isinstance(parameter, torch.Tensor) and isinstance(entry, MutableMapping):
                yield parameter, self._entry_of(parameter)

    def _entry_of(self, parameter: torch.Tensor) -> ParameterState:
        state = self._optimizer.state
        entry = state.get(parameter)
        if not isinstance(entry, ParameterState):
            entry = ParameterState(entry)
            dict.__setitem__(state, parameter, entry)
        if entry.stored is not None and not entry.stored.belongs_to(self._offload._handle):
            entry = ParameterState(entry.copy())
            dict.__setitem__(state, parameter, entry)
        note = weakref.WeakMethod(self._note_use)
        entry.on_use = lambda used: (method := note()) and method(parameter, used)
        entry.names = self._names
        entry.device = parameter.device
        return entry

    def _bind(self, parameter: torch.Tensor, stored: _C.StoredState | None) -> None:
        if self._bound.get(id(parameter), (None, None))[1] is stored:
            return
        if stored is not None and not stored.belongs_to(self._offload._handle):
            entry = self._entry_of(parameter)
            self._store(parameter, entry)
            stored = entry.stored
        self._handle.set_state_of(parameter, stored)
        if stored is None:
            del self._bound[id(parameter)]
        else:
            self._bound[id(parameter)] = parameter, stored

    def _find_states(self) -> None:
        for parameter in parameters_of(self._optimizer):
            if id(parameter) not in self._bound and (stored := self._handle.state_of(parameter)):
                self._bound[id(parameter)] = parameter, stored
                self._entry_of(parameter).stored = stored

    def _refresh(self) -> None:
        for parameter, entry in self._entries():
            entry.device = parameter.device
            if entry.stored is not None and (entry.values_ or entry.is_users()):
                entry.note_stored(changed_in_store=True)

    def _store(self, parameter: torch.Tensor, entry: ParameterState) -> None:
        changes = entry.changes()
        if entry.stored is not None and entry.fits(changes):
            if changes:
                entry.stored.change(changes)
        elif changes:
            whole = {name: torch.as_tensor(entry[name]) for name in entry.names_of_rule()}
            self._bind(parameter, None)
            entry.stored = self._handle.make_state(parameter, whole)
        if entry.stored is not None:
            entry.note_stored(changed_in_store=False)

    def _note_set(self, parameter: torch.Tensor) -> None:
        entry = self._optimizer.state.get(parameter)
        if isinstance(parameter, torch.Tensor) and isinstance(entry, MutableMapping):
            self._note_use(parameter, self._entry_of(parameter))

    def _note_use(self, parameter: torch.Tensor, entry: ParameterState) -> None:
        """Stores the entries that were used before it, so that few copies exist at a time."""
        if self._offload._handle.is_planning() or any(each() is entry for _, each in self._recent):
            return
        self._recent.append((parameter, weakref.ref(entry)))
        if len(self._recent) <= _RECENT_ENTRIES:
            return
        older, reference = self._recent.popleft()
        found = reference()
        if found is None or self._optimizer.state.get(older) is not found or not _C.managed(older):
            return
        # It may be in the middle of a change. If it is still wrong at the next step, that says so.
        with turns([self._offload]), suppress(ValueError):
            self._store(older, found)
