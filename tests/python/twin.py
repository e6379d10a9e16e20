"""A small training run that is either offloaded or plain, and how two of them are compared."""

import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

import spillway

WIDTH = 96
# A large eps keeps Adam from magnifying the rounding of tiny gradients.
OPTIONS: dict[str, Any] = {"lr": 2e-3, "eps": 1e-2}


class PlainAdamW(torch.optim.AdamW):
    """Torch's arithmetic on fp32 masters. It skips a step whose gradients are not finite."""

    def __init__(self, groups: Any, masters: dict[Tensor, Tensor], **options: Any) -> None:
        super().__init__(groups, **options)
        self.masters = masters

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.settle_masters([parameter for parameter, _ in pairs])
        if all(parameter.grad.isfinite().all() for parameter, _ in pairs):
            for parameter, group in pairs:
                self._update(parameter, group)

    def master_of(self, parameter: Tensor) -> Tensor:
        """An element keeps its master if it has the value that the last step left it."""
        values = parameter.detach().float().clone()
        master = self.masters.get(parameter)
        if master is None or master.shape[1:] != values.shape:
            return values
        return torch.where(master[1] == values, master[0], values)

    def settle_masters(self, parameters: list[Tensor]) -> None:
        """An element that has been changed loses its master, even if it is changed back later."""
        for parameter in self.masters.keys() & set(parameters):
            values = parameter.detach().float()
            self.masters[parameter] = torch.stack([self.master_of(parameter), values])

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        arrays = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        if not state:
            state.update({name: torch.zeros(parameter.shape) for name in arrays})
            state["step"] = torch.tensor(0.0)
        master = self.master_of(parameter)
        adamw(
            [master],
            [parameter.grad.float()],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [state[name] for name in arrays[2:]],
            [state["step"]],
            foreach=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("amsgrad", "lr", "weight_decay", "eps")},
        )
        parameter.copy_(master)
        self.masters[parameter] = torch.stack([master, parameter.float()])


class Run:
    """Without an Offload it is plain PyTorch."""

    def __init__(self, dtype: torch.dtype, offload: spillway.Offload | None, folder: Path) -> None:
        self.dtype, self.offload, self.folder = dtype, offload, folder
        self.masters: dict[Tensor, Tensor] = {}
        # Views and results that have to agree between the twins from now on.
        self.kept: list[Tensor] = []
        self.model: Any = nn.ModuleList(self.new_block() for _ in range(3))
        self.optimizer: Any = None
        self.new_optimizer()

    def new_block(self) -> nn.Module:
        layers = nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)
        return nn.Sequential(*layers, nn.LayerNorm(WIDTH)).to(self.dtype)

    def new_optimizer(self, *, amsgrad: bool = False) -> None:
        self.optimizer = None
        groups = [{"params": list(block.parameters())} for block in self.model]
        if self.offload is None:
            self.optimizer = PlainAdamW(groups, self.masters, amsgrad=amsgrad, **OPTIONS)
        else:
            self.optimizer = spillway.AdamW(
                groups, amsgrad=amsgrad, offload=self.offload, **OPTIONS
            )

    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters())

    def gradients(self) -> list[Tensor]:
        return [each.grad for each in self.parameters() if each.grad is not None]

    def noise(self, *sizes: int) -> Tensor:
        return (torch.randn(sizes) / 10).to(self.dtype)

    def loss(self, draw: random.Random) -> Any:
        x = self.noise(4, WIDTH).requires_grad_()
        for block in draw.sample(list(self.model), draw.randint(1, len(self.model))):
            x = block(x)
        return (x * self.noise(4, WIDTH)).float().sum() / 10


def _align(found: Tensor, expected: Tensor, share: float, what: str) -> None:
    """They may differ by that share of the largest element. Afterwards they are equal."""
    found = torch.empty(found.shape, dtype=found.dtype).copy_(found.detach())
    largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        found,
        expected,
        rtol=0,
        atol=share * largest + 1e-7,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )
    expected.data.copy_(found)


def compare(ours: Run, plain: Run) -> None:
    """The plain twin then takes our values, so that rounding does not build up."""
    share = 2e-4 if ours.dtype == torch.float32 else 4e-2
    found_state = ours.optimizer.state_dict()["state"]
    pairs = list(zip(ours.parameters(), plain.parameters(), strict=True))
    for index, (own, twin) in enumerate(pairs):
        state, expected = dict(found_state.get(index, {})), plain.optimizer.state.get(twin, {})
        master = state.pop("master", None)
        if state.keys() != expected.keys():
            raise AssertionError(f"the state of {index} has {list(state)}, not {list(expected)}")
        for name, found in state.items():
            _align(found, expected[name], 2e-4, f"{name} of {index}")
        if master is not None:
            expected_master = plain.optimizer.master_of(twin)
            _align(master, expected_master, 1e-5, f"the master of {index}")
            # A master that lies on a tie may round either way.
            rounded_otherwise = own.detach() != twin.detach()
            if twin in plain.masters and rounded_otherwise.any():
                both = torch.stack([expected_master, own.detach().float()])
                plain.masters[twin] = torch.where(rounded_otherwise, both, plain.masters[twin])
        _align(own, twin, min(share, 2**-7), f"parameter {index}")
        if (own.grad is None) != (twin.grad is None):
            raise AssertionError(f"only one twin has a gradient for parameter {index}")
        if own.grad is not None and twin.grad is not None:
            _align(own.grad, twin.grad, share, f"gradient {index}")
    for index, (own, twin) in enumerate(zip(ours.kept, plain.kept, strict=True)):
        _align(own, twin, share, f"kept tensor {index}")
