"""Finds what micro-batches that take turns would overwrite for each other.

It goes through the user's code as one micro-batch would, but on all branches and without running
anything. It counts the turns on the way, and tells `Places` of each read and write.
"""

import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from spillway._bytecode import CHANGES_CONTAINER
from spillway._sharing import objects
from spillway._sharing.events import (
    ANY_SLOT,
    GETS_ATTRIBUTE,
    RESULT,
    Block,
    Call,
    Key,
    Load,
    Path,
    Store,
    events_of,
)
from spillway._sharing.frames import Arguments, Frame, with_first
from spillway._sharing.heap import BATCH, FRESH, Heap, Values
from spillway._sharing.objects import (
    Made,
    attribute_of,
    distinct,
    has_weights,
    items_of,
)
from spillway._sharing.places import ANY, OWN, Places, Use
from spillway._users_code import IMPLICIT, LOCKS, is_container, is_users, users_code_of

_TAKES_AN_ITEM = {"pop", "popleft", "popitem"}
_CHANGES_ARGUMENT = {
    *("setattr", "delattr", "setitem", "next"),
    *("copyto", "heappush", "heappop", "shuffle"),
}
_CHANGES_SETTING = {
    "set_default_dtype",
    "set_float32_matmul_precision",
    "use_deterministic_algorithms",
}
_COPIES = {"copy", "deepcopy", "replace"}
# These are followed where the code causes them.
_FOLLOWED = {"__call__", "__getitem__", "__iter__", "__next__"}
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Pass:
    """One pass over the code. It may store values that an earlier part of it would have used."""

    def __init__(self, heap: Heap) -> None:
        self.places = Places()
        self._heap = heap
        self._turn, self._knows_turn = 0, True
        self._active: list[FunctionType] = []
        # The results of calls, and whether they may hand over.
        self._done: dict[object, tuple[Values, bool]] = {}

    def call(self, callees: Values, arguments: Arguments) -> Values | None:
        """Returns the results, or None if neither a module nor the user's code is called."""
        results: list[Values | None] = []
        owners: defaultdict[object, Values] = defaultdict(list)
        if modules := [each for each in callees if isinstance(each, nn.Module)]:
            self._turn += any(map(has_weights, modules))
            with self.at_any_time():
                forwards = [
                    attribute_of(m, name) for m in modules for name in ("__call__", "forward")
                ]
                results += [FRESH], self.call(forwards, arguments)
        for callee in distinct(callees):
            if isinstance(callee, MethodType):
                owners[callee.__func__].append(callee.__self__)
            elif not isinstance(callee, nn.Module):
                results.append(self._call_one(callee, arguments))
        for method, its_owners in owners.items():
            results.append(self._call_one(method, with_first([its_owners], arguments)))
        known = [each for each in results if each is not None]
        return [value for each in known for value in each] if known else None

    @contextmanager
    def at_any_time(self) -> Iterator[None]:
        knew_turn, self._knows_turn = self._knows_turn, False
        yield
        self._knows_turn = knew_turn

    def _use(self, key: Key) -> Use:
        return Use(key, self._turn if self._knows_turn else None)

    def _call_one(self, callee: object, arguments: Arguments) -> Values | None:
        if isinstance(callee, FunctionType) and is_users(callee):
            return self._run(callee, arguments)
        if isinstance(callee, functools.partial):
            keywords: Arguments = {name: [each] for name, each in callee.keywords.items()}
            given = with_first([[each] for each in callee.args], arguments)
            return self.call([callee.func], keywords | given)
        if isinstance(callee, type) and is_users(callee):
            made = self._heap.make(callee)
            self.call([attribute_of(made, "__init__")], arguments)
            return [made]
        if (wrapped := attribute_of(callee, "__wrapped__")) is not None:
            results = self.call([wrapped], arguments)
            for each in results or () if hasattr(callee, "cache_info") else ():
                if isinstance(each, Made) and each.kind is not object:
                    each.is_shared = True
            return results
        method = attribute_of(callee, "__call__")
        return self.call([method], arguments) if isinstance(method, MethodType) else None

    def _run(self, function: FunctionType, arguments: Arguments) -> Values:
        if self._knows_turn and (
            function.__code__.co_flags & _RUNS_LATER or function in self._active
        ):
            with self.at_any_time():
                return self._run(function, arguments)
        given = {(slot, objects.identity(v)) for slot, each in arguments.items() for v in each}
        key = function, self._use(ANY).turn, frozenset(given)
        if key not in self._done:
            self._done[key] = [], False
            frame, first_turn = Frame(function, arguments), self._turn
            own, *nested = events_of(function.__code__)
            self._active.append(function)
            self._go_through(frame, own)
            with self.at_any_time():
                for blocks in nested:
                    self._go_through(frame, blocks)
            self._active.pop()
            for lock in (path for path, turn in frame.locks.items() if turn < self._turn):
                self.places.note_hazard(f"{function.__qualname__} may hold the lock `{lock}`")
            self._done[key] = frame.variables[RESULT], self._turn > first_turn
        results, may_hand_over = self._done[key]
        self._turn += may_hand_over
        return results

    def _go_through(self, frame: Frame, blocks: list[Block]) -> None:
        for is_loop, events in blocks:
            for event in events * 2 if is_loop else events:
                match event:
                    case Load():
                        self._load(frame, event)
                    case Store():
                        self._store(frame, event)
                    case Call():
                        frame.put(event.result, self._follow_call(frame, event))

    def _holders_of(self, frame: Frame, path: Path) -> tuple[Values, Key | None]:
        """With its last key. For a plain local variable, they are its values."""
        values, keys = frame.start_of(path)
        for count, key in enumerate(keys, start=1):
            if path.is_local and key.kind == "attribute":
                values = self._heap.owners_of(key.name, values)
            if count == len(keys):
                return values, key
            self._read(values, key)
            values = self._look_up(values, key)
        return values, None

    def _look_up(self, holders: Values, key: Key | None) -> Values:
        if key is None:
            return holders
        values, getters = [], []
        for holder in holders:
            if isinstance(holder, defaultdict):
                self.places.allow_change(holder, ANY)
            for own in items_of(holder) if key == OWN else ():
                self.places.allow_change(own, ANY)
            for value in self._heap.look_up(holder, key):
                if isinstance(value, objects.Property):
                    getters.append(value.getter)
                    continue
                values.append(value)
                if is_container(value) and objects.is_read_by_library(holder):
                    self.places.read(value, Use(ANY))
        return distinct((*values, *(self.call(getters, {}) or ())))

    def _read(self, holders: Values, key: Key) -> None:
        for holder in holders:
            self.places.read(holder, self._use(key))

    def _write(self, holders: Values, key: Key, frame: Frame, words: str) -> None:
        for holder in holders:
            self.places.write(holder, self._use(key), f"{frame.function.__qualname__} {words}")

    def _note_locks(self, frame: Frame, path: Path, values: Values) -> None:
        if any(isinstance(each, LOCKS) for each in values):
            frame.locks.setdefault(path, self._turn)

    def _load(self, frame: Frame, load: Load) -> None:
        holders, key = self._holders_of(frame, load.path)
        if key is not None and frame.only_updates(load.path, load.feeds, self._turn):
            frame.updates += [(holder, self._use(key), self._turn) for holder in holders]
        elif key is not None:
            self._read(holders, key)
        values = self._look_up(holders, key)
        self._note_locks(frame, load.path, values)
        frame.loaded[load.path] = self._turn
        for variable in load.value_goes_to:
            frame.put(variable, values)
        for variable in load.items_go_to:
            self._read(list(filter(is_container, values)), ANY)
            frame.put(variable, self._look_up(values, ANY))
        if load.uses_contents:
            self._lose_sight_of(values)

    def _store(self, frame: Frame, store: Store) -> None:
        holders, key = self._holders_of(frame, store.path)
        if key is None:
            return
        if key.kind != "attribute":
            holders = list(filter(is_container, holders))
        tested = frame.loaded.get(store.path, frame.loaded.get(store.path.holder()))
        if not store.fills_cache or tested != self._turn:
            self._write(holders, key, frame, f"assigns `{store.path}`")
        for holder in holders:
            self.places.allow_change(holder, key)
            unknown = [self._heap.missing_item_of(holder)] if store.fills_cache else []
            self._heap.store(holder, key, frame.variables[store.value] or unknown)
        for holder, use, turn in frame.updates:
            if turn != self._turn:
                self.places.read(holder, use)
        frame.updates.clear()
        frame.assigned.add((store.path, self._turn))

    def _follow_call(self, frame: Frame, call: Call) -> Values:
        holders, key = self._holders_of(frame, call.function) if call.function else ([], None)
        callees = self._look_up(holders, key)
        # An unknown function in a local variable may run the model.
        self._turn += key is None and all(isinstance(each, Made) for each in callees)
        arguments = {slot: frame.variables[name] for slot, name in call.arguments.items()}
        name = key.name if key else ""
        owners = holders if call.function and call.function.keys else []
        if key is not None:
            self._read([each for each in holders if not hasattr(type(each), name)], key)
        if (results := self.call(callees, arguments)) is not None:
            return results
        if str(call.function) in GETS_ATTRIBUTE:
            return self._get_attribute(arguments.get(0, []), call.key)
        if call.function is None:
            self._lose_sight_of(distinct(value for each in arguments.values() for value in each))
            return []
        self._turn += any(map(has_weights, (*owners, *callees)))
        if any(getattr(each, "__module__", None) == "unittest.mock" for each in callees):
            self.places.note_hazard(f"{frame.function.__qualname__} calls `{call.function}`")
        self._note_locks(frame, call.function.holder(), owners)
        return self._call_library(frame, call, name, owners, arguments)

    def _call_library(
        self, frame: Frame, call: Call, name: str, owners: Values, arguments: Arguments
    ) -> Values:
        first = arguments.get(0, [])
        given = distinct(value for each in arguments.values() for value in each)
        if name in _CHANGES_ARGUMENT or name in _CHANGES_SETTING:
            changed = owners if name in _CHANGES_SETTING else first
            self._write(changed, ANY, frame, f"calls `{call.function}`")
        self._write(arguments.get("out", []), ANY, frame, f"calls `{call.function}`")
        if name != "isinstance":
            self._read(given, ANY)
            self._lose_sight_of(given)
        self._turn += name in {"backward", "grad"}
        if name == "next":
            return self._look_up(first, ANY)
        results = [self._heap.copy_of(each) for each in given if objects.has_items(each)]
        for owner in owners:
            results += self._use_method(frame, call, owner, name)
        is_own = all(isinstance(each, Made | Tensor | ModuleType) for each in (*given, *owners))
        return [*results, FRESH] if is_own or name in _COPIES else results

    def _get_attribute(self, owners: Values, key: Key) -> Values:
        """A name in a variable, as that of a callback's event, is taken to come from a caller."""
        if key.kind == "text":
            owners = self._heap.owners_of(key.name, owners)
        self._read(owners, key if key.kind == "text" else ANY)
        constants = [each for function in self._active for each in function.__code__.co_consts]
        names = [key.name] if key.kind == "text" else [c for c in constants if isinstance(c, str)]
        return [v for name in names for v in self._look_up(owners, Key("attribute", name))]

    def _use_method(self, frame: Frame, call: Call, owner: object, name: str) -> Values:
        if is_container(owner) and name in {"get", "setdefault"}:
            key = frame.place_key(call.key)
            if name == "setdefault":
                self.places.allow_change(owner, key)
            self._read([owner], key)
            return self._look_up([owner], key)
        changes = is_container(owner) and name in CHANGES_CONTAINER
        if changes or objects.changes_when_used(owner):
            self._write([owner], ANY, frame, f"calls `{call.function}`")
        if changes and name not in _TAKES_AN_ITEM:
            return []
        if is_container(owner) or objects.changes_when_used(owner):
            self._read([owner], ANY)
        if changes:
            return self._look_up([owner], ANY)
        return [self._heap.copy_of(owner)] if is_container(owner) else []

    def _lose_sight_of(self, values: Values) -> None:
        """An operator or a library gets them. It may read all of one, or call it."""
        for container in filter(is_container, values):
            self._read([container, *distinct(items_of(container))], ANY)
        functions = [each for each in values if callable(each) and not isinstance(each, type)]
        with self.at_any_time():
            called = self.call(functions, {ANY_SLOT: [v for v in values if not callable(v)]})
        self._turn += called is not None or any(map(has_weights, values))


def _implicit_calls(heap: Heap) -> Iterator[tuple[Values, Arguments]]:
    """The methods that Python or a library calls, also of what the code has made by now."""
    for kind, instances in list(heap.instances.items()):
        names = IMPLICIT - _FOLLOWED if is_users(kind) else {"forward"}
        for name in sorted(each for each in names if hasattr(kind, each)):
            yield [attribute_of(each, name) for each in instances], {ANY_SLOT: [FRESH]}


def _callbacks(reached: Sequence[object]) -> Iterator[tuple[Values, Arguments]]:
    """The hooks and autograd functions, which are the same in every pass."""
    for value in reached:
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            yield [attribute_of(value, name) for name in ("forward", "backward")], {0: [FRESH]}
    modules = [each for each in reached if isinstance(each, nn.Module)]
    for code in users_code_of(modules):
        if getattr(code, "__name__", None) not in {"forward", "__call__"}:
            yield [code], {0: modules}


def follow(
    work: object, batches: Sequence[object], batch_kinds: set[type], reached: Sequence[object]
) -> Places:
    """`batch_kinds` are the user's classes in the batches. `reached` is all `work` can get at."""
    counts = Counter(map(id, batches))
    repeated = [each for each in batches if counts[id(each)] > 1]
    heap, callbacks = Heap(reached, batch_kinds), list(_callbacks(reached))
    while True:
        size, one = heap.size(), _Pass(heap)
        one.call([work], {0: [FRESH, *repeated] if repeated else [BATCH]})
        with one.at_any_time():
            for callees, arguments in itertools.chain(_implicit_calls(heap), callbacks):
                one.call(callees, arguments)
        if heap.size() == size or one.places.find_hazard():
            return one.places
