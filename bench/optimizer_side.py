"""Counts the traffic of an optimizer that runs its own code, and prints a line of JSON."""

import argparse
import json
import tempfile
import time
from typing import Any

import torch

import spillway
from machine import disk_bytes, peak_rss_bytes
from peers import LEARNING_RATE, MAX_GRADIENT_NORM
from reference_model import SEQUENCE_TOKENS, VOCABULARY, Model

WARM_UP_STEPS = 3


def make_optimizers(name: str, model: Model, offload: spillway.Offload) -> list[Any]:
    if name == "adafactor":
        return [torch.optim.Adafactor(model.parameters())]
    matrices = [each for each in model.layers.parameters() if each.dim() > 1]
    rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
    # The iterations touch only temporaries, and would take minutes a step on a CPU.
    return [
        torch.optim.Muon(matrices, lr=LEARNING_RATE, ns_steps=0),
        spillway.AdamW(rest, lr=LEARNING_RATE, offload=offload),
    ]


def least_bytes(weight_bytes: int, state_bytes: int, budget_bytes: int) -> int:
    """A weight that does not stay is read for both passes and the step, and written once.

    A gradient or state that does not stay is written once and read once, so weights stay first.
    """
    spare_bytes = max(0, budget_bytes - weight_bytes)
    rest_bytes = max(0, weight_bytes + state_bytes - spare_bytes)
    return 4 * max(0, weight_bytes - budget_bytes) + 2 * rest_bytes


def measure(args: argparse.Namespace, offload: spillway.Offload) -> dict[str, object]:
    torch.manual_seed(0)
    with offload.build(dtype=torch.bfloat16):
        model = Model(args.layers, args.width)
    batch = torch.randint(VOCABULARY, (1, SEQUENCE_TOKENS + 1))
    optimizers = make_optimizers(args.optimizer, model, offload)

    def step() -> float:
        loss = model(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        return float(loss.detach())

    losses = [step() for _ in range(WARM_UP_STEPS)]
    before, began = disk_bytes(), time.perf_counter()
    losses += [step() for _ in range(args.steps)]
    moved, seconds = disk_bytes() - before, time.perf_counter() - began
    parameters = sum(each.numel() for each in model.parameters())
    state = [each for own in optimizers for entry in own.state.values() for each in entry.values()]
    sizes = 2 * parameters, sum(each.nbytes for each in state)
    budget_bytes = args.budget_mib << 20
    usable_bytes = int(budget_bytes * offload.thresholds()["host"]["high"])
    return {
        "losses": losses,
        "step_seconds": seconds / args.steps,
        "disk_bytes_per_parameter": moved / args.steps / parameters,
        "least_for_budget": least_bytes(*sizes, budget_bytes) / parameters,
        "least_below_watermark": least_bytes(*sizes, usable_bytes) / parameters,
        "peak_rss_bytes": peak_rss_bytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizer", choices=("muon", "adafactor"))
    for name in ("--layers", "--width", "--steps", "--budget-mib"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--spill-dir", required=True)
    parser.add_argument("--wide-matmul", metavar="LIBRARY", help="the path of libwide_matmul.so")
    args = parser.parse_args()
    if args.wide_matmul:
        torch.ops.load_library(args.wide_matmul)  # type: ignore[no-untyped-call]
        torch.ops.wide_matmul.enable_if_faster()
    with tempfile.TemporaryDirectory(dir=args.spill_dir) as folder:
        offload = spillway.Offload(host_budget=f"{args.budget_mib}MiB", spill_dirs=folder)
        print(json.dumps(measure(args, offload)))


if __name__ == "__main__":
    main()
