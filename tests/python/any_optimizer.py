"""The optimizers that are tested beside their plain selves, on the CPU and on a card."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

Make = Callable[[Iterable[Tensor]], Any]

LAYERS = 12
WIDTH = 256
# They are not for dense gradients, or see the whole model as one vector.
_APART = {"Optimizer", "SparseAdam", "LBFGS"}
# Those that give each rule the most state and the most operations.
_OPTIONS: dict[str, dict[str, Any]] = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}


def _forms() -> dict[str, Make]:
    forms: dict[str, Make] = {}
    for name, kind in vars(torch.optim).items():
        if not isinstance(kind, type) or name in _APART:
            continue
        make = functools.partial(kind, lr=1e-3, **_OPTIONS.get(name, {}))
        offered = inspect.signature(kind).parameters
        forms[name] = functools.partial(
            make, **({"foreach": False} if "foreach" in offered else {})
        )
        for form in {"foreach", "fused"} & offered.keys():
            forms[f"{name} {form}"] = functools.partial(make, **{form: True})
    # A machine that is rented for its GPU may lack these.
    if importlib.util.find_spec("schedulefree"):
        for name in ("AdamWScheduleFree", "SGDScheduleFree"):
            kind = getattr(importlib.import_module("schedulefree"), name)
            make = functools.partial(kind, lr=1e-3, weight_decay=0.1)
            forms[name] = functools.partial(make, foreach=False)
            forms[f"{name} foreach"] = functools.partial(make, foreach=True)
    if importlib.util.find_spec("prodigyopt"):
        forms["Prodigy"] = importlib.import_module("prodigyopt").Prodigy
    return forms


FORMS = _forms()


def make_stack(dtype: torch.dtype = torch.float32, width: int = WIDTH, layers: int = LAYERS) -> Any:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*blocks).to(dtype)


def make_optimizer(name: str, model: nn.Module) -> Any:
    """Muon gets only the matrices, and the other parameters are frozen."""
    for each in model.parameters():
        each.requires_grad_(name != "Muon" or each.dim() > 1)
    options = {"ns_steps": 1} if name == "Muon" else {}
    optimizer = FORMS[name]((each for each in model.parameters() if each.requires_grad), **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def backward(model: nn.Module, step: int) -> Tensor:
    first = next(model.parameters())
    rows = torch.randn(4, first.shape[1], generator=torch.Generator().manual_seed(step))
    loss: Tensor = (model(rows.to(first)).float() - 1).square().mean()
    torch.autograd.backward(loss)
    return loss


def run(model: nn.Module, optimizer: Any, steps: Iterable[int]) -> None:
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


def arrays_of(optimizer: Any) -> list[Tensor]:
    """The tensors of its state that are large enough to count."""
    values = [value for entry in optimizer.state.values() for value in entry.values()]
    return [each for each in values if isinstance(each, Tensor) and each.nbytes >= 1024]  # noqa: PLR2004
