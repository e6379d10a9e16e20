"""What Spillway's optimizers share. Their state is in the store."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn, Self, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from spillway import _C
from spillway._distributed import prepare_for_ranks
from spillway._offload import Offload, turns
from spillway._state import Names, ParameterState
from spillway._state_keeper import StateKeeper
from spillway._streaming import parameters_of

_UNSUPPORTED = ("maximize", "capturable", "differentiable")


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer whose rule runs on Spillway's own threads. Threads take turns at it.

    Making one moves its parameters into the store of `offload`, and reserves the disk for their
    gradients and state. They are dense fp32, bf16 or fp16 tensors. `foreach` and `fused` change
    nothing, and `maximize`, `capturable` and `differentiable` must be false.
    """

    _NAMES: ClassVar[Names]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], offload: Offload | None) -> None:
        if not isinstance(offload, Offload | None):
            raise TypeError(f"spillway: offload is a {type(offload).__name__}, not an Offload")
        super().__init__(params, defaults)
        self.offload = Offload.process_default() if offload is None else offload
        self._start()

    def _start(self) -> None:
        groups = self._groups(self.param_groups)
        prepare_for_ranks(self.offload._handle, parameters_of(self))
        self._handle = _C.Optimizer(groups, self.offload._handle)
        self.offload._manage_parts(parameters_of(self))
        self._keeper = StateKeeper(self, self.offload, self._handle, self._NAMES)
        self.state = self._keeper.new_state()

    @staticmethod
    def _options(group: dict[str, Any]) -> tuple[float | bool, ...]:
        """The fields of the rule's options in C++, in their order."""
        raise NotImplementedError

    @staticmethod
    def _unsupported_option(groups: list[dict[str, Any]]) -> str | None:
        return next((name for name in _UNSUPPORTED for group in groups if group.get(name)), None)

    def _groups(self, groups: list[dict[str, Any]]) -> "_C._Groups":
        if option := self._unsupported_option(groups):
            raise ValueError(f"spillway: its optimizers do not offer {option}=True")
        return [(group["params"], self._options(group)) for group in groups]

    def _current(self) -> _C.Optimizer:
        """Schedulers and users change the groups and the state at any time. Hold the turn."""
        self._handle.set_groups(self._groups(self.param_groups))
        self._keeper.store_changes()
        return self._handle

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_handle"):
            try:
                self._handle.adopt_groups(self._groups(self.param_groups[-1:]))
            except BaseException:
                self.param_groups.pop()
                raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        with turns([self.offload]):
            super().zero_grad(set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Starts the update and returns. Any later use of a parameter waits for its update.

        If a gradient holds an infinity or a NaN, the whole step is skipped. After 100 such
        steps in a row, each further one raises.
        """
        return self._take_fused_step(closure)

    def _take_fused_step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with turns([self.offload]):
            self._current().step()
            self._keeper.show_step()
        return loss

    def last_step_skipped(self) -> bool:
        return self._handle.last_step_skipped()

    def unscale_grad(self, loss_scale: float) -> None:
        """Divides the gradients by a loss scale, without a pass over them."""
        with turns([self.offload]):
            self._current().unscale_grad(loss_scale)

    def clip_grad_norm(self, max_norm: float) -> float:
        """As torch.nn.utils.clip_grad_norm_, without a pass over the gradients."""
        with turns([self.offload]):
            return self._current().clip_grad_norm(max_norm)

    def state_dict(self) -> StateDict:
        """As torch's, with the fp32 "master" of each 16-bit parameter.

        Its tensors are managed copies, which take room in the store while they last.
        `save_checkpoint` needs none.
        """
        with turns([self.offload]):
            parameters = parameters_of(self)
            stored = self._current().copy_state()
            copies: dict[int, dict[str, Any]] = {i: each for i, each in stored.items() if each}
            for place, extras in self._keeper.extras().items():
                copies[place] = copies.get(place, {}) | extras
            own = self.state
            self.state = defaultdict(dict, {parameters[i]: copies[i] for i in sorted(copies)})
            try:
                return super().state_dict()
            finally:
                self.state = own

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes that of this class or of torch's, before or after the model's."""
        # As the last hook it sees what the user's have made, and torch never casts the state.
        with (
            turns([self.offload]),
            self.register_load_state_dict_pre_hook(lambda _, given: self._take_state(given)),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Torch ends a load with this, and the state has been taken by then."""
        torch.optim.Optimizer.__setstate__(self, state | {"state": self.state})

    def _try_state(self, parameter: torch.Tensor, saved: Mapping[str, Any]) -> None:
        """Raises unless that could be the parameter's state, and changes nothing."""
        entry = ParameterState(dict(saved))
        entry.names = self._NAMES
        if changes := entry.changes():
            self._current().make_state(parameter, changes)

    def _take_state(self, state_dict: StateDict) -> StateDict:
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        given, own = (
            [len(each["params"]) for each in all_] for all_ in (groups, self.param_groups)
        )
        if given != own:
            raise ValueError(
                f"spillway: the state_dict has groups of {given} parameters, not of {own}"
            )
        self._groups(groups)
        saved: Mapping[Any, Mapping[str, Any]] = state_dict["state"]
        keys = [key for group in groups for key in group["params"]]
        entries = {
            i: ParameterState(dict(saved[key])) for i, key in enumerate(keys) if saved.get(key)
        }
        for entry in entries.values():
            entry.names = self._NAMES
        self._handle.set_groups(self._groups(self.param_groups))
        self._handle.set_state(
            {i: found for i, each in entries.items() if (found := each.changes())}
        )
        self._keeper.show_load()
        self._keeper.set_extras({i: copy.deepcopy(each.extras()) for i, each in entries.items()})
        return {"state": {}, "param_groups": groups}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has the same Offload."""
        made = memo[id(self)] = type(self).__new__(type(self))
        groups = copy.deepcopy(self.param_groups, memo)
        torch.optim.Optimizer.__init__(made, groups, copy.deepcopy(self.defaults, memo))
        made.offload = self.offload
        made._start()
        made.load_state_dict(self.state_dict())
        return made

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "spillway: an optimizer cannot be pickled; use its state_dict(), or "
            "spillway.save_checkpoint"
        )
