"""The handle to one set of budgets."""

import functools
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, Protocol, Self, TypeAlias

import torch

from spillway import (
    _C,
    _addresses,
    _clipping,
    _distributed,
    _frameworks,
    _interleaving,
    _kernels,
    _moving,
    _quantized,
    _raw_readers,
    _source_files,
    _streaming,
)
from spillway._building import ModuleWatch, copy_if_in_mapped_file, is_plain
from spillway._dtypes import ChosenDtypes
from spillway._interleaving import Batch, Result
from spillway._modules import NamedTensor, named_tensors, view_of
from spillway._sharing import Sharing
from spillway._snapshot import Snapshot
from spillway.reports import MemoryReport, Plan, Stats

Path: TypeAlias = str | os.PathLike[str]
# Bytes, or text such as "8GiB", "1.5 gb" or "80%".
Size: TypeAlias = int | float | str
Tensors: TypeAlias = torch.Tensor | Iterable[torch.Tensor]

# In the order of their enumeration in spillway/types.h.
_TIERS = ("device", "host", "disk")
_ACCESSES = ("read", "write", "overwrite")
# What `manage` takes besides tensors and modules: the module that defines the class, its name, and
# the module here that manages it. Those import this one, and the frameworks.
_MANAGERS = (
    ("torch.optim", "Optimizer", "spillway._switching"),
    ("accelerate.accelerator", "Accelerator", "spillway._accelerate"),
    ("transformers.trainer", "Trainer", "spillway._trainer"),
)
_wrapping_torch = threading.Lock()


class Trainer(Protocol):
    """One of Hugging Face."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any: ...


class Accelerator(Protocol):
    def prepare_model(self, *args: Any, **kwargs: Any) -> Any: ...


def _manager_of(what: object) -> Callable[["Offload", Any], None] | None:
    for module, kind, manager in _MANAGERS:
        if isinstance(what, getattr(sys.modules.get(module), kind, ())):
            manage: Callable[[Offload, Any], None] = importlib.import_module(manager).manage
            return manage
    return None


def _texts(settings: Mapping[str, object], prefix: str = "") -> list[tuple[str, str]]:
    """Nested settings as paths and values, in the form that variables have."""
    texts = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            texts += _texts(value, f"{prefix}{name}.")
        elif isinstance(value, bool):
            texts.append((prefix + name, str(value).lower()))
        else:
            texts.append((prefix + name, "auto" if value is None else str(value)))
    return texts


def _choice(kind: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ValueError(
            f"spillway: there is no {kind} {value!r}; choose from {', '.join(choices)}"
        )
    return choices.index(value)


def _listed(tensors: Any) -> list[torch.Tensor]:
    listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    for each in listed:
        if not isinstance(each, torch.Tensor):
            raise TypeError(f"spillway: tensors are needed, and one is a {type(each).__name__}")
    return listed


def _wrap_torch() -> None:
    """It is done once, even if several threads make their first Offload together."""
    with _wrapping_torch:
        _install_wrappers()


@functools.cache
def _install_wrappers() -> None:
    _raw_readers.install()
    _addresses.install()
    _source_files.install()
    _moving.install()
    _distributed.install()
    _clipping.install()
    _streaming.install()
    _kernels.install()
    _frameworks.install()


@contextmanager
def turns(offloads: "Iterable[Offload]", tensors: Sequence[torch.Tensor] = ()) -> Iterator[None]:
    """No other thread steps, saves or loads meanwhile with those, or with the tensors' own."""
    with _C.turns([offload._handle for offload in offloads], tensors):
        yield


class Offload:
    """One set of budgets. The tensors that it manages keep it alive. Safe from several threads.

    A managed tensor works in every operation, and its bytes are brought to its device for just that
    operation. It has a `data_ptr` only within a `lease`.
    """

    def __init__(
        self,
        config: Path | None = None,
        *,
        spill_dirs: Path | Iterable[Path] | None = None,
        process_group: torch.distributed.ProcessGroup | None = None,
        **settings: object,
    ) -> None:
        """Takes the settings of the JSON file `config`, and then the keywords.

        Those have the names and values of that file, as in `host_budget="768MiB"`,
        `state="compact"` or `thresholds={"host": {"low": 0.9}}`. None is the default.
        SPILLWAY_* variables override both.

        With `process_group`, such as `torch.distributed.group.WORLD`, each of its ranks makes this
        call, and stores 1/N of the parameters within its own budgets.
        """
        if not isinstance(process_group, torch.distributed.ProcessGroup | None):
            raise TypeError(
                f"spillway: process_group is a {type(process_group).__name__}; pass a "
                "torch.distributed.ProcessGroup of which this process is a member"
            )
        if isinstance(spill_dirs, str | os.PathLike):
            spill_dirs = [spill_dirs]
        self._handle = _C.Offload(
            None if config is None else os.fsencode(config),
            None if spill_dirs is None else [os.fsencode(folder) for folder in spill_dirs],
            _texts(settings),
            process_group,
        )
        _wrap_torch()

    @classmethod
    def process_default(cls) -> Self:
        """The one that optimizers use when given none. Only SPILLWAY_* variables configure it."""
        offload = cls.__new__(cls)
        offload._handle = _C.Offload.process_default()
        _wrap_torch()
        return offload

    @property
    def rank(self) -> int:
        return self._handle.rank()

    @property
    def ranks(self) -> int:
        """How many share its tensors. It is 1 without a process group."""
        return self._handle.ranks()

    def device(self, index: int = 0) -> torch.device:
        """That GPU, which it uses from now on. Without one it is the CPU, and a notice says why."""
        return self._handle.device(index)

    @contextmanager
    def build(
        self,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        initialize: bool = True,
    ) -> Iterator[None]:
        """Moves what this thread makes or loads into the store, so that no model is whole in RAM.

        At the end, the modules that were made are managed, with `device` and `dtype`. As with
        the `dtype` of `from_pretrained`, a buffer whose dtype the model chose itself keeps that.
        `initialize=False` puts off random initial values, for weights that will be loaded. What
        nothing has overwritten gets them when it is first used.
        """
        succeeded = False
        dtypes = None if dtype is None else ChosenDtypes(dtype)
        building = _C.Building(self._handle, initialize)
        watch = ModuleWatch(building, dtypes)
        try:
            with watch.watching():
                yield
            succeeded = True
        finally:
            building.end(succeeded)
        for module in watch.outermost():
            named = list(named_tensors(module, only_persistent=False))
            _quantized.warn_of_closed(named)
            wanted = {} if dtypes is None else dtypes.exceptions(module)
            plain = [each for each in named if is_plain(each.tensor)]
            self._place(module, plain, device, dtype, wanted)

    def manage(
        self,
        what: torch.nn.Module | torch.optim.Optimizer | Trainer | Accelerator | Tensors,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Moves a module, tensors, or an optimizer's parameters and state into the store.

        Of a module it also takes the names, for messages and statistics. `device` and `dtype` do
        what its `to` would, one tensor at a time.

        Torch's Adam, AdamW and SGD become Spillway's, in place. Any other optimizer keeps its code.

        Given a Hugging Face Trainer before `train`, or an Accelerator before `prepare`, it manages
        the models and optimizers of those. With several processes, it has them share the models.
        """
        if isinstance(what, torch.nn.Module):
            named = list(named_tensors(what, only_persistent=False))
            _quantized.warn_of_closed(named)
            self._place(what, named, device, dtype, {})
        elif device is not None or dtype is not None:
            raise ValueError("spillway: manage can move or convert only a module")
        elif manage := _manager_of(what):
            manage(self, what)
        else:
            tensors = _listed(what)
            self._handle.manage(tensors)
            self._manage_parts(tensors)

    def _manage_parts(self, tensors: Sequence[torch.Tensor]) -> None:
        """Those of the quantized ones among them."""
        named = [NamedTensor(f"tensor {i}", each, False) for i, each in enumerate(tensors)]
        _quantized.warn_of_closed(named)
        parts = [part for name, each, _ in named for part in _quantized.parts_of(name, each)]
        if parts:
            self._handle.manage([part.tensor for part in parts])

    def _place(
        self,
        module: torch.nn.Module,
        named: list[NamedTensor],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        other_dtypes: Mapping[int, torch.dtype],
    ) -> None:
        """`other_dtypes` are by a tensor's id."""
        view = view_of(named + _quantized.parts_in(module))
        for each in named:
            # A loader leaves buffers as views, whose bases would keep them out of the store.
            if each.tensor._is_view():
                copy_if_in_mapped_file(each.tensor)
        target = None if device is None else torch.device(device)
        _moving.start_cuda(target)
        by_dtype: dict[torch.dtype | None, list[NamedTensor]] = {dtype: []}
        for each in named:
            if not _moving.moves_itself(each.tensor):
                by_dtype.setdefault(other_dtypes.get(id(each.tensor), dtype), []).append(each)
        for wanted, tensors in by_dtype.items():
            self._handle.move_module(view_of(tensors), target, wanted)
        self._handle.manage_module(view)
        if target is not None and any(map(_moving.moves_itself, module.parameters())):
            module.to(target)

    @contextmanager
    def lease(
        self, tensors: Tensors, access: Literal["read", "write", "overwrite"] = "write"
    ) -> Iterator[None]:
        """Holds tensors in place, for kernels that use raw pointers. These end with the block."""
        _choice("access", access, _ACCESSES)
        listed = _listed(tensors)
        with _C.lease(listed, []) if access == "read" else _C.lease([], listed):
            yield

    def interleave(
        self, work: Callable[[Batch], Result], micro_batches: Iterable[Batch]
    ) -> list[Result]:
        """As `[work(each) for each in micro_batches]`, where `work` runs forward and backward.

        The micro-batches take turns block by block, so that they share each fetch of a weight, and
        the gradients have the plain loop's bits. Each has a thread of its own, with the caller's
        modes and context variables, and only one runs at a time. If they would overwrite a
        variable, an attribute or an item for each other, or hold a lock while they call the model,
        they run one after another, and a notice says why.
        From its first use of a weight on, it has random numbers of its own.

        An exception in one ends them all and is raised here. The gradients then have some of their
        parts. Ranks call it together.
        """
        if not callable(work):
            raise TypeError(
                f"spillway: work is a {type(work).__name__}; pass the function first, and then "
                "the micro-batches"
            )
        batches, quiet = list(micro_batches), bool(self.config().get("quiet"))
        sharing = Sharing(work, batches, self._reasons_against_turns, quiet=quiet)
        return _interleaving.interleave(self._handle, work, batches, sharing)

    @functools.cached_property
    def _reasons_against_turns(self) -> dict[int, str]:
        return {}

    def plan(self, step: Callable[[], object], *other_steps: Callable[[], object]) -> Plan:
        """A dry run. Each step is a whole one, `optimizer.step()` included, on a large batch.

        It is called up to four times. Afterwards the tensors, the generators, and the attributes
        of modules, optimizers and whatever holds one or has a `state_dict` are as they were.
        The step's own variables are not, so it should take no batch from an iterator.
        """
        with turns([self]):
            before = Snapshot([step, *other_steps])
            try:
                return self._handle.plan([step, *other_steps])
            finally:
                before.restore()

    def synchronize(self) -> None:
        """Waits for the updates in flight, and raises if one failed."""
        self._handle.synchronize()

    def stats(self) -> Stats:
        return self._handle.stats()

    def memory_report(self) -> MemoryReport:
        return self._handle.memory_report()

    def config(self) -> dict[str, Any]:
        """The settings that differ from their defaults now, as the constructor takes them."""
        settings: dict[str, Any] = json.loads(self._handle.config())
        return settings

    def thresholds(self) -> dict[str, Any]:
        """All of them, as `set_thresholds` takes them."""
        return self._handle.thresholds()

    def set_thresholds(self, **thresholds: object) -> None:
        """Changes those that are given, at once. If it raises, none has changed."""
        self._handle.set_thresholds(_texts(thresholds, "thresholds."))

    def set_budgets(
        self, *, device: Size | None = None, host: Size | None = None, disk: Size | None = None
    ) -> None:
        """Changes those that are given. If it raises, none has changed."""
        budgets = {"device_budget": device, "host_budget": host, "disk_budget": disk}
        self._handle.set_budgets(_texts(budgets))

    def set_lowest_tier(
        self, tensor: torch.Tensor, tier: Literal["device", "host", "disk"]
    ) -> None:
        """Keeps a managed tensor in that tier or above."""
        self._handle.set_lowest_tier(tensor, _choice("tier", tier, _TIERS))

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of something that refers to an Offload shares it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("spillway: an Offload cannot be pickled; make one from its config()")
