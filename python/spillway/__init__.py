"""Trains PyTorch models whose weights, gradients and optimizer state do not fit in memory.

    offload = spillway.Offload(host_budget="4GiB", spill_dirs=["/mnt/nvme"])
    with offload.build():
        model = Net()
    optimizer = spillway.AdamW(model.parameters(), lr=1e-4, offload=offload)

A budget that is too small raises torch.OutOfMemoryError, a wrong argument ValueError or TypeError,
and any other failure RuntimeError.
"""

import importlib
from types import ModuleType

from spillway import _torch_check  # noqa: F401
from spillway._build import VERSION as __version__  # noqa: N811
from spillway._checkpoints import (
    PendingSave,
    keep_last_checkpoints,
    load_checkpoint,
    newest_checkpoint,
    save_checkpoint,
)
from spillway._offload import Offload
from spillway._rules import SGD, Adam, AdamW
from spillway._weights import LoadReport, load_safetensors, save_safetensors
from spillway.reports import MemoryReport, Plan, Stats

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LoadReport",
    "MemoryReport",
    "Offload",
    "PendingSave",
    "Plan",
    "Stats",
    "__version__",
    "keep_last_checkpoints",
    "load_checkpoint",
    "load_safetensors",
    "newest_checkpoint",
    "save_checkpoint",
    "save_safetensors",
]


def __getattr__(name: str) -> ModuleType:
    """`spillway.lightning` imports Lightning, so it waits until it is asked for."""
    if name != "lightning":
        raise AttributeError(f"module 'spillway' has no attribute {name!r}")
    return importlib.import_module("spillway.lightning")
