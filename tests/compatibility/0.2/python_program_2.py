"""A trainer that uses what is new in version 0.2. It resumes what that version saved.

python_program_2.py FOLDER           works in that folder
python_program_2.py --save FOLDER    is how checkpoint/ and trace.json were made
"""

import sys
from pathlib import Path
from typing import Any

import torch

import spillway

HERE = Path(__file__).parent
BATCHES = torch.arange(192.0).cos().view(2, 2, 48)


def make_model() -> torch.nn.Sequential:
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(3)))
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.arange(each.numel()).sin().view_as(each) / 8)
    return model


class Run:
    """Each layer has another kind of optimizer. Without an Offload it is plain PyTorch."""

    def __init__(self, offload: spillway.Offload | None) -> None:
        self.offload, self.model = offload, make_model()
        first, second, third = (list(layer.parameters()) for layer in self.model)
        sgd: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "nesterov": True}
        self.optimizers: dict[str, Any] = {
            "sgd": spillway.SGD(first, offload=offload, **sgd)
            if offload
            else torch.optim.SGD(first, **sgd),
            "adam": torch.optim.AdamW(second, lr=0.01, eps=1e-3),
            "other": torch.optim.Adafactor(third),
        }
        if offload:
            offload.manage(self.optimizers["adam"])
            offload.manage(self.optimizers["other"])

    def work(self, batch: torch.Tensor) -> float:
        loss = self.model(batch).square().sum()
        loss.backward()
        return float(loss.detach())

    def train(self, steps: int) -> list[float]:
        losses: list[float] = []
        for _ in range(steps):
            self.model.zero_grad()
            run = self.offload.interleave if self.offload else map
            losses += run(self.work, BATCHES)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            for optimizer in self.optimizers.values():
                optimizer.step()
        return losses


def save(folder: Path) -> None:
    run = Run(
        spillway.Offload(HERE / "config.json", spill_dirs=folder, trace=folder / "trace.json")
    )
    run.train(2)
    spillway.save_checkpoint(folder / "checkpoint", run.model, wait=False, **run.optimizers).wait()


def resume(folder: Path) -> None:
    offload = spillway.Offload(HERE / "config.json", spill_dirs=folder, update_ahead=False)
    run, plain = Run(offload), Run(None)
    spillway.load_checkpoint(HERE / "checkpoint", run.model, **run.optimizers)
    torch.testing.assert_close(run.train(2), plain.train(4)[4:], rtol=1e-4, atol=0)
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict())
    save(folder)
    assert spillway.newest_checkpoint(folder) == folder / "checkpoint"


if __name__ == "__main__":
    (save if "--save" in sys.argv else resume)(Path(sys.argv[-1]))
