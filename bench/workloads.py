"""Runs each example at full size, capped and then all in RAM, and prints a Markdown table.

It needs the programs in build/bin, 20 GiB of RAM and 16 GiB of disk.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
IN_RAM = ("--no-plan", "--host-budget-mib=20480")
# A giant fp32 weight is read twice and written once. Its gradient and moments move once each way.
TILED_BYTES_PER_PARAMETER = 36


@dataclass(frozen=True)
class Example:
    cap: str
    spilled_gib: int = 2
    tiled_budget_bytes: int = 0
    steps: int = 1


EXAMPLES = {
    "conv_lstm": Example("1 GiB budget", spilled_gib=12, tiled_budget_bytes=GIB, steps=2),
    "wide_linear": Example("1 GiB budget", spilled_gib=15, tiled_budget_bytes=GIB, steps=2),
    "text_autoencoder": Example("4 GiB limit"),
    "variable_length": Example("3 GiB limit", steps=5),
    "vgg_transfer": Example("4 GiB limit"),
}


@dataclass(frozen=True)
class Run:
    """The times and the traffic are those of the steps of the largest size."""

    parameters: int
    seconds: float
    disk_bytes: float
    peak_rss_bytes: int
    planned_rss_bytes: int
    planned_disk_bytes: int


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    print("==>", *words, f"\n{result.stdout}{result.stderr}", file=sys.stderr, flush=True)
    if result.returncode != 0:
        sys.exit(f"error: {words[0]} ended with {result.returncode}")
    return result.stdout.splitlines()[-1]


def run(*command: object) -> Run:
    figures = json.loads(output_of(*command))
    largest = [step for step in figures["steps"] if step["size"] == figures["steps"][0]["size"]]
    plan = figures.get("plan", {})
    return Run(
        parameters=figures["parameters"],
        seconds=statistics.median(step["seconds"] for step in largest),
        disk_bytes=statistics.median(step["disk_bytes"] for step in largest),
        peak_rss_bytes=max(figures["peak_rss_bytes"], figures["peak_rss_before_bytes"]),
        planned_rss_bytes=plan.get("peak_rss_bytes", 0),
        planned_disk_bytes=plan.get("disk_bytes", 0),
    )


def unavoidable_bytes(example: Example, capped: Run, in_ram: Run) -> int:
    """A lower bound: what cannot be resident at the peak has to go out and come back."""
    if example.tiled_budget_bytes:
        return TILED_BYTES_PER_PARAMETER * capped.parameters - 3 * example.tiled_budget_bytes
    return 2 * max(0, in_ram.peak_rss_bytes - capped.peak_rss_bytes)


def measure(name: str, args: argparse.Namespace) -> str:
    example = EXAMPLES[name]
    program = (args.bin_dir / name, f"--spill-dir={args.spill_dir}")
    # Untiled, a giant's gradient would be held twice. Its first timed step faults its moments in.
    more = ["--tile-mib=64", "--steps=3"] if example.tiled_budget_bytes else ["--steps=1"]
    probe = (args.bin_dir / "drive_rate", f"--gib={example.spilled_gib}", args.spill_dir)
    rounds = []
    for _ in range(args.rounds):
        rate = float(output_of(*probe))
        capped = run(*program, f"--steps={example.steps}", *(["--no-plan"] if args.no_plan else []))
        rate = max(rate, float(output_of(*probe)))
        in_ram = run(*program, *IN_RAM, *more)
        disk_seconds = unavoidable_bytes(example, capped, in_ram) / rate
        rounds.append(
            (capped.seconds / (in_ram.seconds + disk_seconds), disk_seconds, capped, in_ram)
        )
    ratio, disk_seconds, capped, in_ram = sorted(rounds, key=lambda each: each[0])[len(rounds) // 2]

    def with_plan(measured: float, planned: int) -> str:
        return f"{measured / GIB:.2f}" + ("" if args.no_plan else f" ({planned / GIB:.2f})")

    cells = [
        f"`{name}`",
        example.cap,
        with_plan(capped.peak_rss_bytes, capped.planned_rss_bytes),
        f"{in_ram.peak_rss_bytes / GIB:.2f}",
        with_plan(capped.disk_bytes, capped.planned_disk_bytes),
        f"{capped.seconds:.1f}",
        f"{in_ram.seconds:.1f} + {disk_seconds:.1f}",
        f"{ratio:.2f}",
    ]
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", action="append", choices=EXAMPLES, help="default: all")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=1, metavar="N")
    parser.add_argument("--no-plan", action="store_true", help="skip the dry runs, for time")
    parser.add_argument("--spill-dir", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--bin-dir", type=Path, default=Path(__file__).parents[1] / "build/bin")
    args = parser.parse_args()
    print(
        "| Example | Cap | Peak RSS, GiB (plan) | RSS in RAM | Disk GiB/step (plan) | s/step "
        "| Compute + disk, s | Step ÷ their sum |"
    )
    print("|---" * 8 + "|")
    for name in args.example or EXAMPLES:
        print(measure(name, args), flush=True)


if __name__ == "__main__":
    main()
