"""One rank of the runs that ranks_test.py and scripts/gpu-check start. A failed check raises."""

import argparse
import copy
import datetime
import os
import signal
import threading
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import spillway

SAMPLES = 12
VOCABULARY = 1201
WIDTH = 67
# A large eps keeps Adam from magnifying the rounding of tiny gradients.
OPTIONS: dict[str, Any] = {"lr": 1e-2, "eps": 1e-3}


class Net(nn.Module):
    """Has tied, tiled, frozen, unused and seldom used weights, of sizes that divide by nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.wide = nn.Sequential(nn.Linear(WIDTH, 1501), nn.GELU(), nn.Linear(1501, WIDTH))
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, sample: int) -> Tensor:
        """Each sample takes its own way through the experts: all of them in odd steps."""
        generator = torch.Generator().manual_seed(sample)
        tokens = torch.randint(VOCABULARY, (8,), generator=generator).to(self.norm.weight.device)
        x = self.frozen(self.embedding(tokens))
        order = torch.randperm(len(self.experts), generator=generator).tolist()
        for index in order if sample // SAMPLES % 2 else order[: sample % 3]:
            x = x + self.experts[index](x).tanh()
        logits = self.head(self.norm(x + self.wide(x))) / WIDTH
        return nn.functional.cross_entropy(logits, tokens.roll(1))


class Run:
    """Trains this rank's share beside a plain model that gets the whole batch."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.offload = spillway.Offload(
            process_group=dist.group.WORLD,
            spill_dirs=folder,
            host_budget=f"{32 + 16 * self.rank}MiB",
            device_budget="64MiB",
            tile_size="96KiB",
        )
        torch.manual_seed(self.rank)
        with self.offload.build(device=device):
            self.model = Net()
        self.optimizer = spillway.AdamW(self.model.parameters(), offload=self.offload, **OPTIONS)
        torch.manual_seed(0)
        self.plain = Net().to(device)
        self.plain_optimizer = torch.optim.AdamW(self.plain.parameters(), **OPTIONS)
        self.progress = {"step": 0}

    def backward(self, model: Net, step: int, first: int, stride: int) -> None:
        for sample in range(first, SAMPLES, stride):
            (model(step * SAMPLES + sample) * stride / SAMPLES).backward()

    def plain_step(self, step: int) -> float:
        self.plain_optimizer.zero_grad()
        self.backward(self.plain, step, 0, 1)
        norm = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.01)
        self.plain_optimizer.step()
        return norm.item()

    def train(self, steps: int) -> None:
        for step in range(self.progress["step"], self.progress["step"] + steps):
            self.optimizer.zero_grad(set_to_none=True)
            self.backward(self.model, step, self.rank, self.ranks)
            # The user's own collectives go on beside Spillway's.
            dist.barrier()
            if step % 2 == 0:
                norm = float(self.optimizer.clip_grad_norm(0.01))
            else:
                # With that option, torch's own code gathers and writes the gradients.
                checks = step % 4 == 1
                norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.01, 2, checks).item()
            self.optimizer.step()
            torch.testing.assert_close(norm, self.plain_step(step), rtol=1e-4, atol=0)
            self.progress["step"] += 1
        self.compare(self.model.state_dict())

    def compare(self, state: dict[str, Tensor]) -> None:
        torch.testing.assert_close(state, self.plain.state_dict(), rtol=1e-5, atol=2e-6)

    def resume(self, path: Path) -> None:
        spillway.load_checkpoint(path, self.model, self.optimizer, progress=self.progress)
        for step in range(self.progress["step"]):
            self.plain_step(step)

    def save(self, path: Path) -> None:
        spillway.save_checkpoint(path, self.model, self.optimizer, progress=self.progress)


def train(run: Run, folder: Path) -> None:
    if (folder / "last").exists():
        run.resume(folder / "last")
    run.train(2)
    run.save(folder / "last")
    # One rank alone may read, while the others end.
    if run.rank == run.ranks - 1:
        spillway.save_safetensors(folder / "export.safetensors", run.model)


def everyday(run: Run, _folder: Path) -> None:
    def step() -> None:
        run.optimizer.zero_grad()
        run.backward(run.model, 0, run.rank, run.ranks)
        run.optimizer.step()

    if not run.offload.plan(step).fits:
        raise AssertionError("the plan does not fit")
    run.train(1)
    saved = copy.deepcopy(run.optimizer.state_dict())
    run.optimizer = spillway.AdamW(run.model.parameters(), offload=run.offload, **OPTIONS)
    run.optimizer.load_state_dict(saved)
    with torch.no_grad():
        for model in (run.model, run.plain):
            for parameter in model.parameters():
                parameter.clamp_(-0.1, 0.1)
    # A hook has to see a tiled layer's gradient, which then stays on its rank until it is whole.
    seen: list[Tensor] = []
    tiled: Any = run.model.get_parameter("wide.0.weight")
    tiled.register_hook(lambda found: seen.append(found.sum()))
    run.train(1)
    if len(seen) != SAMPLES // run.ranks:
        raise AssertionError(f"the hook ran {len(seen)} times")
    torch.testing.assert_close(run.model.head.weight.grad, run.plain.head.weight.grad)

    check = unittest.TestCase()
    run.offload.synchronize()
    dist.barrier()
    before = run.offload.stats().received_bytes
    nn.utils.clip_grad_norm_([run.model.head.weight], 1e-4)
    check.assertLess(run.offload.stats().received_bytes - before, run.model.head.weight.nbytes / 10)
    other = torch.optim.RMSprop(run.model.parameters())
    for call in (other.step, lambda: run.offload.manage(other)):
        with check.assertRaisesRegex((RuntimeError, ValueError), "RMSprop cannot step"):
            call()


def interleave(run: Run, folder: Path) -> None:
    """The ranks have different budgets, and their micro-batches different lengths."""
    device = run.model.norm.weight.device

    def train(*, plain: bool) -> tuple[dict[str, Tensor], int]:
        budget = f"{8 + 2 * run.rank}MiB"
        offload = spillway.Offload(
            process_group=dist.group.WORLD, spill_dirs=folder, host_budget=budget
        )
        torch.manual_seed(0)
        with offload.build(device=device, dtype=torch.bfloat16):
            model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(32)])
        optimizer = spillway.AdamW(model.parameters(), offload=offload, **OPTIONS)

        def work(index: int) -> None:
            x = torch.randn(1 + (index + run.rank) % 3, 256).to(device, torch.bfloat16)
            for layer in model:
                x = x + layer(x).tanh()
            loss = x.float().square().mean()
            dist.all_reduce(loss.detach().clone())
            torch.autograd.backward(loss)

        torch.manual_seed(run.rank)
        for _ in range(3):
            before = offload.stats().received_bytes
            _ = list(map(work, range(4))) if plain else offload.interleave(work, range(4))
            optimizer.step()
            optimizer.zero_grad()
        received = offload.stats().received_bytes - before
        return {name: each.clone() for name, each in model.state_dict().items()}, received

    (found, received), (expected, _) = train(plain=False), train(plain=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    # Two gathers, and four gradients. The plain loop has eight gathers. What is gathered ahead may
    # be counted with the step before.
    share = sum(each.nbytes for each in found.values()) * (run.ranks - 1) / run.ranks
    torch.testing.assert_close(received / share, 2.0 + 4, rtol=0, atol=0.5)
    # Micro-batches that go their own ways sum in another order.
    for step in range(2):
        run.optimizer.zero_grad()
        samples = range(step * SAMPLES + run.rank, (step + 1) * SAMPLES, run.ranks)
        run.offload.interleave(lambda i: (run.model(i) * run.ranks / SAMPLES).backward(), samples)
        run.optimizer.clip_grad_norm(0.01)
        run.optimizer.step()
        run.plain_step(step)
    run.compare(run.model.state_dict())


def fail(run: Run, folder: Path, how: signal.Signals) -> None:
    """Rank 1 gets the signal while the ranks do nothing but save."""
    run.train(1)
    run.save(folder / "last")
    if run.rank == 1:
        threading.Timer(0.1, os.kill, (os.getpid(), how)).start()
    while True:
        run.save(folder / "last")


def main() -> None:
    scenarios: dict[str, Callable[[Run, Path], None]] = {
        "train": train,
        "everyday": everyday,
        "interleave": interleave,
        "die": lambda run, folder: fail(run, folder, signal.SIGKILL),
        "freeze": lambda run, folder: fail(run, folder, signal.SIGSTOP),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--timeout", type=float, default=120)
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.gpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if args.backend == "nccl" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    dist.init_process_group(
        args.backend,
        timeout=datetime.timedelta(seconds=args.timeout),
        device_id=device if args.backend == "nccl" else None,
    )
    scenarios[args.scenario](Run(args.folder, device), args.folder)


if __name__ == "__main__":
    main()
