"""Times Spillway and its peers on the reference workload, and prints a Markdown table.

A machine's speed drifts, so the sides take turns and each figure is a median over the rounds.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIDES = {
    "spillway": "Spillway",
    "in-memory": "PyTorch, all in RAM, pure bf16",
    "zero-infinity": "DeepSpeed ZeRO-Infinity",
    "zero-infinity-pipelined": "DeepSpeed ZeRO-Infinity, pipelined",
}
# Its weights have no fp32 master, so it loses small updates and soon goes its own way.
INEXACT_SIDE = "in-memory"
FIRST_LOSS_TOLERANCE = 0.002
LATER_LOSS_TOLERANCE = 0.02


@dataclass(frozen=True)
class Run:
    side: str
    parameters: int
    wide_matmul: bool
    step_seconds: float
    peak_rss_bytes: int
    disk_bytes_per_parameter: float
    losses: list[float | None]


def command_for(side: str, args: argparse.Namespace) -> list[str]:
    shared = [f"--{name}={getattr(args, name)}" for name in ("layers", "width", "tokens", "steps")]
    shared.append(f"--spill-dir={args.spill_dir}")
    if side == "spillway":
        matmul = ["--no-wide-matmul"] if args.no_wide_matmul else []
        program = str(args.bin_dir / "reference_step")
        return [program, f"--budget-mib={args.budget_mib}", *shared, *matmul]
    matmul = [] if args.no_wide_matmul else [f"--wide-matmul={args.bin_dir / 'libwide_matmul.so'}"]
    return [sys.executable, str(HERE / "peers.py"), side, *shared, *matmul]


def run_side(side: str, args: argparse.Namespace) -> Run:
    result = subprocess.run(command_for(side, args), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{result.stderr}error: {side} ended with {result.returncode}")
    # DeepSpeed logs to standard output too.
    line = next(line for line in reversed(result.stdout.splitlines()) if line.startswith('{"'))
    print(line, file=sys.stderr)
    figures = json.loads(line)
    return Run(**{field.name: figures[field.name] for field in fields(Run)})


def finite_losses(run: Run) -> list[float]:
    losses = [loss for loss in run.losses if loss is not None and math.isfinite(loss)]
    if len(losses) < len(run.losses):
        sys.exit(f"error: {run.side} has a loss that is not finite: {run.losses}")
    return losses


def check_answer(run: Run, earlier: list[Run]) -> None:
    """All sides start from the same weights and tokens, so a wrong one shows in its losses."""
    losses = finite_losses(run)
    if losses[-1] >= losses[0]:
        sys.exit(f"error: the loss of {run.side} does not fall: {losses}")
    for other in earlier:
        if (run.parameters, run.wide_matmul) != (other.parameters, other.wide_matmul):
            sys.exit(f"error: two sides ran different workloads: {run} and {other}")
        gaps = [abs(a - b) / losses[0] for a, b in zip(losses, finite_losses(other), strict=True)]
        both_exact = INEXACT_SIDE not in (run.side, other.side)
        if gaps[0] > FIRST_LOSS_TOLERANCE or (both_exact and max(gaps) > LATER_LOSS_TOLERANCE):
            sys.exit(f"error: the losses of two sides disagree: {run} and {other}")


def print_workload(run: Run, args: argparse.Namespace) -> None:
    products = (
        "Every side computes bf16 products in fp32 tiles (wide_matmul), because LibTorch has no "
        "fast ones for this CPU."
        if run.wide_matmul
        else "Every side uses LibTorch's own bf16 products."
    )
    print(
        f"{run.parameters / 1e6:.1f}M parameters, {args.tokens} tokens a step, "
        f"{len(os.sched_getaffinity(0))} CPUs, a {args.budget_mib} MiB host budget for Spillway. "
        f"Medians of {args.rounds} alternating runs of {args.steps} steps. {products}\n"
    )


def print_table(runs: list[Run]) -> None:
    def values(side: str, name: str) -> list[float]:
        return [getattr(run, name) for run in runs if run.side == side]

    def median(side: str, name: str) -> float:
        return statistics.median(values(side, name))

    base = runs[0].side
    print(
        f"| Side | s/step | Range | Time ÷ {SIDES[base]} | Peak RSS | RSS ÷ {SIDES[base]} "
        "| Disk bytes/parameter/step | Loss |\n|---|---|---|---|---|---|---|---|"
    )
    for side, run in {run.side: run for run in runs}.items():
        seconds, rss_bytes = median(side, "step_seconds"), median(side, "peak_rss_bytes")
        cells = [
            SIDES[side],
            f"{seconds:.2f}",
            f"{min(values(side, 'step_seconds')):.2f} to {max(values(side, 'step_seconds')):.2f}",
            f"{seconds / median(base, 'step_seconds'):.2f}",
            f"{rss_bytes / 2**30:.2f} GiB",
            f"{rss_bytes / median(base, 'peak_rss_bytes'):.2f}",
            f"{median(side, 'disk_bytes_per_parameter'):.1f}",
            f"{run.losses[0]:.3f} to {run.losses[-1]:.3f}",
        ]
        print("| " + " | ".join(cells) + " |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="ratios are to the first")
    add("--rounds", type=int, default=3, help="runs of each side")
    add("--steps", type=int, default=5, help="timed in each run, after two that warm up")
    add("--layers", type=int, default=24, help="of the model")
    add("--width", type=int, default=1024, help="a multiple of 64")
    add("--tokens", type=int, default=256, help="in a step: a multiple of 256")
    add("--budget-mib", type=int, default=768, help="Spillway's host budget")
    add("--spill-dir", type=Path, default=Path("/var/tmp"), help="a folder on the drive to use")
    add("--no-wide-matmul", action="store_true", help="use LibTorch's bf16 products even if slow")
    add("--bin-dir", type=Path, default=HERE.parent / "build/bin", help=argparse.SUPPRESS)
    add("--check-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if min(args.rounds, args.steps, args.layers, args.width, args.tokens, args.budget_mib) < 1:
        parser.error("every number must be above zero")
    if args.width % 64 or args.tokens % 256:
        parser.error("--width must be a multiple of 64, and --tokens of 256")
    if not args.spill_dir.is_dir():
        parser.error(f"{args.spill_dir} is not a folder; create it or give another --spill-dir")
    return args


def main() -> None:
    args = parse_arguments()
    if args.check_only:
        return
    if any(side.startswith("zero-") for side in args.sides):
        print("==> DeepSpeed's first run ever spends minutes on compiling.", file=sys.stderr)
    runs: list[Run] = []
    for round_number in range(1, args.rounds + 1):
        for side in args.sides:
            print(f"==> Round {round_number} of {args.rounds}: {side}", file=sys.stderr)
            run = run_side(side, args)
            check_answer(run, runs)
            runs.append(run)
    print_workload(runs[0], args)
    print_table(runs)


if __name__ == "__main__":
    main()
