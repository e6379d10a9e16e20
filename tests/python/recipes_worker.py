"""One rank of recipes_test.py. It writes the logs of each recipe with Spillway and under DDP."""

import json
import os
import sys
import unittest
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import torch
import torch.distributed as dist

import spillway
import with_accelerate
import with_dpo
import with_grpo
import with_lightning
import with_sft
import with_trainer
from common import Job, hf

check = unittest.TestCase()


def with_two_devices(job: Job) -> Any:
    module = with_lightning.Module(job)
    rows: Any = job.rows()
    with_lightning.make_trainer(job, devices=2).fit(module, torch.utils.data.DataLoader(rows, 2))
    return module.logs


def with_a_restart(job: Job) -> Any:
    saving = {"save_strategy": "steps", "save_steps": 1, "ddp_backend": "gloo"}
    arguments = hf.TrainingArguments(**job.arguments() | saving)
    for checkpoint in (None, job.output / "checkpoint-1"):
        trainer = hf.Trainer(job.load(), arguments, train_dataset=job.rows())
        if job.offload:
            job.offload.manage(trainer)
        # Without Spillway, transformers 5.17 loads the state onto "cpu:0", which torch refuses.
        on_cpu = mock.patch("torch.serialization.default_restore_location", lambda each, _: each)
        with nullcontext() if job.offload else on_cpu:
            trainer.train(checkpoint)
        dist.barrier()
    return trainer.state.log_history


def with_a_hook_on_one_rank(job: Job) -> Any:
    arguments = hf.TrainingArguments(**job.arguments())
    trainer = hf.Trainer(job.load(), arguments, train_dataset=job.rows())
    seen: list[None] = []
    if dist.get_rank() == 0:
        trainer.model.lm_head.register_forward_hook(lambda *_: seen.append(None))
    if job.offload:
        job.offload.manage(trainer)
    trainer.train()
    return trainer.state.log_history


def with_a_save_on_one_rank(job: Job) -> Any:
    """Each rank also has a layer that the other leaves without a gradient, and changes a buffer."""
    accelerator = accelerate.Accelerator(
        cpu=True,
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if job.offload:
        job.offload.manage(accelerator)
    torch.manual_seed(0)
    model: Any = OwnLayer(torch.nn.Linear(64, 64) for _ in range(2))
    model.register_buffer("seen", torch.full((64,), dist.get_rank() / 2))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    logs = []
    for before in ("", "save", "load", ""):
        if before == "save" and accelerator.is_main_process:
            accelerator.save_state(job.output)
        accelerator.wait_for_everyone()
        if before == "load":
            accelerator.load_state(job.output)
        accelerator.backward(model(torch.ones(64)).square().sum())
        logs.append({"norm": accelerator.clip_grad_norm_(model.parameters(), 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return logs


class OwnLayer(torch.nn.ModuleList):
    def forward(self, row: torch.Tensor) -> Any:
        self.get_buffer("seen").add_(dist.get_rank() + 1)
        return self[dist.get_rank()](row * self.get_buffer("seen").clone())


def main(folder: Path) -> None:
    recipes = {
        "trainer": with_trainer.train,
        "restart": with_a_restart,
        "hook": with_a_hook_on_one_rank,
        "dpo": with_dpo.train,
        "accelerate": with_accelerate.train,
        "saving": with_a_save_on_one_rank,
        "lightning": with_two_devices,
    }
    # They take too long for every change, so scripts/long-checks sets this.
    if "ALL_RECIPES" in os.environ:
        recipes |= {"sft": with_sft.train, "grpo": with_grpo.train}
    logs = {}
    for name, train in recipes.items():
        offload = spillway.Offload(host_budget="4MiB", spill_dirs=folder)
        logs[name] = [
            train(
                Job(
                    folder / "model",
                    folder / f"{name}-{each is None}",
                    each,
                    steps=2 + 2 * (name == "accelerate"),
                )
            )
            for each in (offload, None)
        ]
        check.assertEqual(offload.ranks, 2)
        check.assertGreater(offload.stats().sent_bytes, 0)
    if dist.get_rank() == 0:
        (folder / "logs.json").write_text(json.dumps(logs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
