"""One rank of recipes_test.py. It writes the logs of each recipe with Spillway and under DDP."""

import json
import sys
import unittest
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import spillway
import with_accelerate
import with_dpo
import with_lightning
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
        trainer.train(checkpoint)
        dist.barrier()
    return trainer.state.log_history


def main(folder: Path) -> None:
    recipes = {
        "trainer": with_trainer.train,
        "restart": with_a_restart,
        "dpo": with_dpo.train,
        "accelerate": with_accelerate.train,
        "lightning": with_two_devices,
    }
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
