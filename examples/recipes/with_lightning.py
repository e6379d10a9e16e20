"""Lightning's Trainer. With `devices` above 1 its processes share the model."""

from typing import Any

import lightning
import torch

import spillway
from common import MICRO_BATCHES, Job, main


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.load().train()
        self.logs: list[dict[str, Any]] = []

    def training_step(self, batch: Any) -> Any:
        loss = self.model(**batch).loss
        self.logs.append({"loss": loss.item()})
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


def make_trainer(job: Job, devices: int = 1) -> lightning.Trainer:
    return lightning.Trainer(
        strategy=spillway.lightning.Strategy(job.offload) if job.offload else "auto",
        devices=devices,
        max_steps=job.steps,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=1.0,
        default_root_dir=job.output,
        logger=False,
    )


def train(job: Job) -> list[dict[str, Any]]:
    module = Module(job)
    rows: Any = job.rows()
    make_trainer(job).fit(module, torch.utils.data.DataLoader(rows, 2))
    return module.logs


if __name__ == "__main__":
    main(train)
