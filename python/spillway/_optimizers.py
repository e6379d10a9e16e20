"""AdamW and Adam, whose state is in the store."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from spillway import _C
from spillway._offload import Offload

_UNSUPPORTED = ("maximize", "capturable", "differentiable")


def _refuse_state() -> NoReturn:
    raise RuntimeError(
        "spillway: the optimizer's state is offloaded; read it with state_dict(), and change it "
        "with load_state_dict()"
    )


class _OffloadedState(MutableMapping[torch.Tensor, Any]):
    """Has nothing for code that moves state between devices, and stops code that would edit it."""

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __getitem__(self, parameter: torch.Tensor) -> NoReturn:
        _refuse_state()

    def __setitem__(self, parameter: torch.Tensor, value: object) -> NoReturn:
        _refuse_state()

    def __delitem__(self, parameter: torch.Tensor) -> NoReturn:
        _refuse_state()

    def clear(self) -> NoReturn:
        _refuse_state()


class Adam(torch.optim.Optimizer):
    """Takes the place of torch.optim.Adam. One thread at a time uses it.

    Making one moves its parameters into the store of `offload`, and reserves the disk for their
    gradients and state. They are dense fp32, bf16 or fp16 tensors. `foreach` and `fused` change
    nothing, and `maximize`, `capturable` and `differentiable` must be false.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        offload: Offload | None = None,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not isinstance(offload, Offload | None):
            raise TypeError(f"spillway: offload is a {type(offload).__name__}, not an Offload")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)
        self._hide_state()
        self.offload = Offload.process_default() if offload is None else offload
        self._handle = _C.Optimizer(self._groups(self.param_groups), self.offload._handle)

    def _hide_state(self) -> None:
        self.__dict__["state"] = _OffloadedState()

    @staticmethod
    def _groups(groups: list[dict[str, Any]]) -> "_C._Groups":
        found = []
        for group in groups:
            for option in _UNSUPPORTED:
                if group.get(option):
                    raise ValueError(f"spillway: its optimizers do not offer {option}=True")
            beta1, beta2 = group["betas"]
            options = (
                float(group["lr"]),
                float(beta1),
                float(beta2),
                float(group["eps"]),
                float(group["weight_decay"]),
                bool(group["decoupled_weight_decay"]),
                bool(group["amsgrad"]),
            )
            found.append((group["params"], options))
        return found

    def _current(self) -> _C.Optimizer:
        """Schedulers and users change the groups at any time."""
        self._handle.set_groups(self._groups(self.param_groups))
        return self._handle

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_handle"):
            try:
                self._current().adopt()
            except BaseException:
                self.param_groups.pop()
                raise

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Starts the update and returns. Any later use of a parameter waits for its update.

        If a gradient holds an infinity or a NaN, the whole step is skipped.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._current().step()
        return loss

    def last_step_skipped(self) -> bool:
        return self._handle.last_step_skipped()

    def unscale_grad(self, loss_scale: float) -> None:
        """Divides the gradients by a loss scale, without a pass over them."""
        self._current().unscale_grad(loss_scale)

    def clip_grad_norm(self, max_norm: float) -> float:
        """As torch.nn.utils.clip_grad_norm_, without a pass over the gradients."""
        return self._current().clip_grad_norm(max_norm)

    def state_dict(self) -> StateDict:
        """As torch's, with the fp32 "master" of each 16-bit parameter.

        Its tensors are managed copies, which take room in the store while they last.
        `save_checkpoint` needs none.
        """
        parameters = [each for group in self.param_groups for each in group["params"]]
        copies = self._current().copy_state()
        self.__dict__["state"] = {parameters[index]: state for index, state in copies.items()}
        try:
            return super().state_dict()
        finally:
            self._hide_state()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes that of this class or of torch's. Load the model first: no weight changes here."""
        # As the last hook it sees what the user's have made, and torch never casts the state.
        with self.register_load_state_dict_pre_hook(lambda _, given: self._take_state(given)):
            try:
                super().load_state_dict(state_dict)
            finally:
                self._hide_state()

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
        state = {
            index: {name: torch.as_tensor(value) for name, value in saved[key].items()}
            for index, key in enumerate(key for group in groups for key in group["params"])
            if saved.get(key)
        }
        self._current().set_state(state)
        return {"state": {}, "param_groups": groups}

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "spillway: an optimizer cannot be pickled or copied; use its state_dict(), or "
            "spillway.save_checkpoint"
        )


class AdamW(Adam):
    """Takes the place of torch.optim.AdamW. See Adam."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        offload: Offload | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            offload=offload,
            decoupled_weight_decay=True,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )
