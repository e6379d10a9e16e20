"""AdamW, Adam and SGD: their options, and the names of their state."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from spillway._offload import Offload
from spillway._optimizer import FusedOptimizer
from spillway._state import Names


class Adam(FusedOptimizer):
    """Takes the place of torch.optim.Adam. See FusedOptimizer."""

    _NAMES = Names(
        counts=("step",),
        arrays=("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
        saved=("codes", "scales", "seed", "master"),
    )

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
        super().__init__(params, defaults, offload)

    @staticmethod
    def _options(group: dict[str, Any]) -> tuple[float | bool, ...]:
        beta1, beta2 = group["betas"]
        numbers = (group["lr"], beta1, beta2, group["eps"], group["weight_decay"])
        return (*map(float, numbers), bool(group["decoupled_weight_decay"]), bool(group["amsgrad"]))


class AdamW(Adam):
    """Takes the place of torch.optim.AdamW. See FusedOptimizer."""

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


class SGD(FusedOptimizer):
    """Takes the place of torch.optim.SGD. See FusedOptimizer."""

    _NAMES = Names(arrays=("momentum_buffer",), saved=("rounding", "master"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        offload: Offload | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, offload)

    @staticmethod
    def _options(group: dict[str, Any]) -> tuple[float | bool, ...]:
        numbers = (group[key] for key in ("lr", "momentum", "dampening", "weight_decay"))
        return (*map(float, numbers), bool(group["nesterov"]))
