"""An optimizer's state within a framework's own checkpoint folder, streamed within the budget."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.optim import Optimizer

from spillway import _C
from spillway._checkpoints import load_checkpoint, save_checkpoint
from spillway._streaming import parameters_of

# What the framework's own file holds. A run without Spillway would otherwise find no file, and go
# on without any state. Torch refuses this one.
PLACEHOLDER = {"state": {}, "param_groups": [], "note": "resume with spillway.Offload.manage"}


def place_of(folder: str | os.PathLike[str], index: int = 0) -> Path:
    return Path(folder, f"spillway_{index}" if index else "spillway")


def is_placeholder(saved: object) -> bool:
    return isinstance(saved, dict) and saved.keys() == PLACEHOLDER.keys()


def _weights_at(optimizer: Optimizer, places: Iterable[int]) -> torch.nn.Module:
    """The framework's own file has these weights too, and lacks their masters."""
    parameters = parameters_of(optimizer)
    weights = torch.nn.Module()
    for place in places:
        if place < len(parameters):
            weights.register_parameter(str(place), parameters[place])  # type: ignore[arg-type]
    return weights


def save_state(place: Path, optimizer: Optimizer) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    trained = [
        index
        for index, each in enumerate(parameters_of(optimizer))
        if each.requires_grad or each in optimizer.state
    ]
    save_checkpoint(place, _weights_at(optimizer, trained), optimizer)


def load_state(place: Path, optimizer: Optimizer) -> None:
    """The weights stay as the framework has loaded them. One that was edited loses its master."""
    reader = _C.CheckpointReader(os.fsencode(place))
    load_checkpoint(place, optimizer=optimizer, random=False)
    weights = dict(_weights_at(optimizer, map(int, reader.names("model", 0))).named_parameters())
    managed = next(filter(None, map(_C.managed, weights.values())), None)
    reader.give_masters("model", managed.rank if managed else 0, weights)
