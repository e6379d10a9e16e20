"""What the tests of the Python package share."""

import contextlib
import copy
import os
import tempfile
import unittest
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import spillway

WIDTH = 128
VOCABULARY = 50


class Net(nn.Module):
    """Has a tied weight, a buffer and dropout. Its training state is twice a test's budget."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(
            *[
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(dropout))
                for _ in range(16)
            ]
        )
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(self.norm(x)).float() / WIDTH
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def make_net(dtype: torch.dtype = torch.float32, seed: int = 0, dropout: float = 0.0) -> Net:
    torch.manual_seed(seed)
    return Net(dropout).to(dtype)


def twins() -> tuple[Net, Net]:
    model = make_net()
    return model, copy.deepcopy(model)


def batch(step: int) -> Tensor:
    return torch.randint(VOCABULARY, (16,), generator=torch.Generator().manual_seed(step))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: Iterable[int]) -> list[float]:
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = model(batch(step))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def values_in(tensor: Tensor) -> set[float]:
    return set(tensor.flatten().tolist())


def is_offloaded(tensor: Tensor) -> bool:
    """As a user would find out."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


def running_threads() -> list[str]:
    """Their names. The kernel lists a thread for a moment after it is joined, as exiting."""
    exiting, names = 0x4, []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, fields = (task / "stat").read_text().partition("(")[2].rsplit(")", 1)
            if not int(fields.split()[6]) & exiting:
                names.append(name)
    return names


class OffloadTest(unittest.TestCase):
    """Has a folder, and an Offload that spills into it."""

    def setUp(self) -> None:
        # The system's temporary folder may be in RAM.
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("SCRATCH_DIR"))
        self.folder = Path(self.enterContext(scratch))
        self.offload = self.make_offload()

    def make_offload(self, **settings: Any) -> spillway.Offload:
        usual: dict[str, Any] = {
            "host_budget": "2MiB",
            "chunk_size": "64KiB",
            "thresholds": {"min_spill_size": 0},
        }
        return spillway.Offload(spill_dirs=[self.folder], **usual | settings)

    def adamw(self, model: nn.Module, **options: Any) -> spillway.AdamW:
        options.setdefault("offload", self.offload)
        return spillway.AdamW(model.parameters(), **options)

    def assert_equal(self, found: Any, expected: Any) -> None:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def assert_same(self, found: nn.Module, expected: nn.Module) -> None:
        self.assert_equal(found.state_dict(), expected.state_dict())

    def assert_close(self, found: nn.Module, expected: nn.Module) -> None:
        """To a fiftieth of a step, since Adam magnifies the rounding of tiny gradients."""
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-5, atol=2e-5)

    @contextlib.contextmanager
    def assert_adds_less_memory(self, most_bytes: int) -> Iterator[None]:
        """To the process's resident memory, at its peak."""

        def resident(key: str) -> int:
            lines = Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))

        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        yield
        self.assertLess(resident("VmHWM") - before, most_bytes)
