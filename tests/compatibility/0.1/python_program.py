"""A trainer written against version 0.1. It resumes what two ranks of that version saved.

python_program.py FOLDER                            works in that folder
torchrun --nproc-per-node 2 python_program.py --save FOLDER    is how checkpoint/ was made
"""

import sys
from pathlib import Path
from typing import Any

import torch

import spillway

HERE = Path(__file__).parent


def make_model() -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.Tanh(), torch.nn.Linear(48, 1))
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.arange(each.numel()).sin().view_as(each) / 8)
    return model


class Run:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        self.progress = {"step": 0}

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(torch.arange(96.0).cos().view(2, 48)).square().sum().backward()
        self.optimizer.step()

    def train_until(self, end: int) -> None:
        while self.progress["step"] < end:
            self.step()
            self.schedule.step()
            self.progress["step"] += 1


def start(offload: spillway.Offload) -> Run:
    with offload.build(device="cpu", dtype=torch.float32, initialize=True):
        model = make_model()
    return Run(model, spillway.AdamW(model.parameters(), lr=0.01, eps=1e-3, offload=offload))


def parts(run: Run) -> dict[str, Any]:
    return {"schedule": run.schedule, "progress": run.progress}


def save(folder: Path) -> None:
    torch.distributed.init_process_group("gloo")
    run = start(spillway.Offload(host_budget="8MiB", process_group=torch.distributed.group.WORLD))
    run.train_until(2)
    spillway.save_checkpoint(folder / "checkpoint", run.model, run.optimizer, **parts(run))


def resume(folder: Path) -> None:
    offload = spillway.Offload(HERE / "config.json", spill_dirs=[folder], trace=None, threads=1)
    assert (offload.rank, offload.ranks, offload.config()["queue_depth"]) == (0, 1, 8)
    run = start(offload)
    spillway.load_checkpoint(HERE / "checkpoint", run.model, run.optimizer, **parts(run))
    assert run.progress == {"step": 2}
    plan: spillway.Plan = offload.plan(run.step)
    assert plan.fits and plan.host.peak_bytes > 0, plan

    offload.set_thresholds(prefetch_depth="1MiB", host={"low": 0.5})
    offload.set_budgets(host="32MiB")
    offload.set_lowest_tier(next(run.model.parameters()), "host")
    assert offload.thresholds()["host"]["low"] == 1 / 2
    run.train_until(4)
    offload.synchronize()
    stats: spillway.Stats = offload.stats()
    report: spillway.MemoryReport = offload.memory_report()
    assert (stats.steps, stats.skipped_steps, report.host.budget_bytes) == (2, 0, 32 << 20)

    plain = make_model()
    Run(plain, torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-3)).train_until(4)
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())

    for name in ("old", "new"):
        spillway.save_checkpoint(folder / "run" / name, run.model, run.optimizer)
    spillway.keep_last_checkpoints(folder / "run", 1)
    assert [spillway.newest_checkpoint(folder / "run")] == list((folder / "run").iterdir())
    spillway.save_safetensors(folder / "weights", run.model, dtype=torch.float32, shard_size="1GiB")
    copy = make_model()
    offload.manage(copy)
    loaded = spillway.load_safetensors(folder / "weights", copy, allow_missing=False)
    assert loaded == spillway.LoadReport(missing=[], unused=[])
    torch.testing.assert_close(copy.state_dict(), plain.state_dict())

    weight = torch.nn.Parameter(torch.zeros(4))
    adam = spillway.Adam([weight], lr=0.5, offload=offload)
    torch.autograd.backward(8 * weight.sum())
    adam.unscale_grad(8)
    assert (adam.clip_grad_norm(9), adam.step(), adam.last_step_skipped()) == (2, None, False)
    adam.load_state_dict(adam.state_dict())
    with offload.lease(weight, "read"):
        assert weight.data_ptr() != 0
    torch.testing.assert_close(weight.detach(), torch.full([4], -0.5))


if __name__ == "__main__":
    (save if "--save" in sys.argv else resume)(Path(sys.argv[-1]))
