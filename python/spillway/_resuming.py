"""An optimizer's state within a framework's own checkpoint folder, streamed within the budget."""

import os
from pathlib import Path

import torch
from torch.optim import Optimizer

from spillway._checkpoints import load_checkpoint, save_checkpoint
from spillway._streaming import parameters_of

# What the framework's own file holds. A run without Spillway would otherwise find no file, and go
# on without any state. Torch refuses this one.
PLACEHOLDER = {"state": {}, "param_groups": [], "note": "resume with spillway.Offload.manage"}


def place_of(folder: str | os.PathLike[str], index: int = 0) -> Path:
    return Path(folder, f"spillway_{index}" if index else "spillway")


def _trained(optimizer: Optimizer) -> torch.nn.Module:
    """The framework's own file has these weights too, and lacks their masters."""
    return torch.nn.ParameterList(each for each in parameters_of(optimizer) if each.requires_grad)


def save_state(place: Path, optimizer: Optimizer) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    save_checkpoint(place, _trained(optimizer), optimizer)


def load_state(place: Path, optimizer: Optimizer) -> None:
    load_checkpoint(place, _trained(optimizer), optimizer, random=False)
