"""Times a peer, or Spillway's Python package, on the reference workload.

It pauses as `reference_step --take-turns` does, and prints a JSON line with the same meaning.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from machine import disk_bytes, peak_rss_bytes
from reference_model import SEQUENCE_TOKENS, VOCABULARY, Model

WARM_UP_STEPS = 2
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0


class Trainer(Protocol):
    def step(self, batch: Tensor) -> float:
        """Trains on the batch, once for each micro-batch, and returns its loss."""


class InMemory:
    """Everything in RAM and in bf16, the moments too: a ceiling for any engine that offloads."""

    def __init__(self, model: Model, micro_batches: int) -> None:
        self.model = model.bfloat16()
        self.micro_batches = micro_batches
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

    def step(self, batch: Tensor) -> float:
        self.optimizer.zero_grad()
        for _ in range(self.micro_batches):
            loss = self.model(batch)
            (loss / self.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        return float(loss.detach())


class Spillway:
    """The twin of reference_step.cc. A step starts with the update that its forward pass awaits."""

    def __init__(self, model: Model, spill_dir: str, budget_mib: int) -> None:
        import spillway  # noqa: PLC0415 - the peers do without it

        offload = spillway.Offload(host_budget=f"{budget_mib}MiB", spill_dirs=spill_dir)
        self.model = model.bfloat16()
        self.has_gradients = False
        offload.manage(model)
        self.optimizer = spillway.AdamW(
            model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, offload=offload
        )

    def log_length(self) -> int:
        return self.optimizer.offload.stats().log_length

    def step(self, batch: Tensor) -> float:
        if self.has_gradients:
            self.optimizer.step()
        self.has_gradients = True
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.clip_grad_norm(MAX_GRADIENT_NORM)
        return float(loss.detach())


class ZeroInfinity:
    """DeepSpeed's ZeRO stage 3, with the parameters and the optimizer's state on disk."""

    def __init__(self, model: Model, spill_dir: str, mode: str) -> None:
        become_the_only_rank()
        import deepspeed  # noqa: PLC0415 - it reads the environment as it is imported

        largest = max(parameter.numel() for parameter in model.parameters())
        self.engine = deepspeed.initialize(
            model=model,
            model_parameters=model.parameters(),
            config=deepspeed_config(spill_dir, largest, mode),
        )[0]

    def step(self, batch: Tensor) -> float:
        loss = self.engine(batch)
        self.engine.backward(loss)
        self.engine.step()
        return float(loss.detach())


def become_the_only_rank() -> None:
    """Does the work of DeepSpeed's launcher, for one process on the CPU."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    os.environ.update(
        DS_ACCELERATOR="cpu",
        GLOO_SOCKET_IFNAME="lo",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(free_port),
        WORLD_SIZE="1",
        LOCAL_SIZE="1",
        RANK="0",
        LOCAL_RANK="0",
    )


def deepspeed_config(spill_dir: str, largest_elements: int, mode: str) -> dict[str, Any]:
    optimizer_offload: dict[str, Any] = {"device": "nvme", "nvme_path": spill_dir}
    if mode == "zero-infinity-pipelined":
        # Pipelining fails for want of buffers unless there are more than eight.
        optimizer_offload.update(pipeline_read=True, pipeline_write=True, buffer_count=12)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_GRADIENT_NORM,
        "bf16": {"enabled": True},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
        },
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": optimizer_offload,
            "offload_param": {
                "device": "nvme",
                "nvme_path": spill_dir,
                "buffer_count": 40,
                "buffer_size": largest_elements,
                "max_in_cpu": 0,
            },
            "sub_group_size": 25_000_000,
            "reduce_bucket_size": 2 * largest_elements,
            "stage3_prefetch_bucket_size": 4 * largest_elements,
            "stage3_max_live_parameters": 8 * largest_elements,
            "stage3_max_reuse_distance": 0,
        },
        "aio": {"block_size": 2**20, "queue_depth": 16, "intra_op_parallelism": 1},
    }
    if mode == "reflow":
        config["zero_optimization"]["reflow"] = {}
        # The timer needs an accelerator's events.
        config["timers"] = {"throughput": {"enabled": False}}
    return config


def await_turn() -> None:
    """Lets the other sides of a comparison run."""
    print("paused", flush=True)
    sys.stdin.readline()


def measure(trainer: Trainer, batch: Tensor, steps: int, parameters: int) -> dict[str, object]:
    losses = [trainer.step(batch) for _ in range(WARM_UP_STEPS)]
    # Until a log has gone round once, it has fewer entries to read than it will have.
    while isinstance(trainer, Spillway) and len(losses) <= trainer.log_length():
        losses.append(trainer.step(batch))

    # A peer builds its model whole in fp32. Resetting the peak charges it for training alone.
    setup_peak_rss_bytes = peak_rss_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    disk_bytes_before = disk_bytes()
    seconds = []
    for _ in range(steps):
        await_turn()
        start = time.perf_counter()
        losses.append(trainer.step(batch))
        seconds.append(time.perf_counter() - start)
    await_turn()
    return {
        "step_seconds": statistics.median(seconds),
        "each_step_seconds": seconds,
        "losses": losses,
        "peak_rss_bytes": peak_rss_bytes(),
        "setup_peak_rss_bytes": setup_peak_rss_bytes,
        "disk_bytes_per_parameter": (disk_bytes() - disk_bytes_before) / steps / parameters,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "side",
        choices=["in-memory", "zero-infinity", "zero-infinity-pipelined", "reflow", "spillway"],
    )
    for name in ("--layers", "--width", "--tokens", "--steps"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--spill-dir", required=True)
    parser.add_argument("--wide-matmul", metavar="LIBRARY", help="the path of libwide_matmul.so")
    parser.add_argument("--micro-batches", type=int, default=1, help="for in-memory alone")
    parser.add_argument("--budget-mib", type=int, default=768, help="for spillway alone")
    args = parser.parse_args()
    if args.micro_batches != 1 and args.side != "in-memory":
        parser.error("only in-memory takes --micro-batches")

    wide = False
    if args.wide_matmul:
        torch.ops.load_library(args.wide_matmul)  # type: ignore[no-untyped-call]
        wide = torch.ops.wide_matmul.enable_if_faster()

    torch.manual_seed(0)
    model = Model(args.layers, args.width)
    batch = torch.randint(VOCABULARY, (args.tokens // SEQUENCE_TOKENS, SEQUENCE_TOKENS + 1))
    parameters = sum(parameter.numel() for parameter in model.parameters())

    with tempfile.TemporaryDirectory(prefix="peer-", dir=args.spill_dir) as spill_dir:
        trainer: Trainer
        if args.side == "in-memory":
            trainer = InMemory(model, args.micro_batches)
        elif args.side == "spillway":
            trainer = Spillway(model, spill_dir, args.budget_mib)
        else:
            trainer = ZeroInfinity(model, spill_dir, args.side)
        figures = measure(trainer, batch, args.steps, parameters)
    print(json.dumps({"side": args.side, "parameters": parameters, "wide_matmul": wide, **figures}))


if __name__ == "__main__":
    main()
