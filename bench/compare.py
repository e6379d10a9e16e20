"""Times Spillway beside its peers, and prints Markdown tables that end with one of the targets.

A machine's speed drifts, so the sides take turns, step by step, and each figure is a median.
"""

import argparse
import itertools
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

import parts
from machine import HERE, Setup, json_of, median_of_each, print_table
from steps import IN_RAM, SHORT_SPINS, ZERO_INFINITY, Race, Side, bytes_of_layer, time_passes

NEAR_FLOOR = 1.1
DISK_BYTES = "disk_bytes_per_parameter"
RSS = "peak_rss_bytes"


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    at_least: float = -math.inf
    at_most: float = math.inf
    at_floor: float | None = None  # what `measured` would be

    def cells(self) -> list[str]:
        verdict = "met" if self.at_least <= self.measured <= self.at_most else "missed"
        if verdict == "missed" and self.at_floor:
            excess = self.measured / self.at_floor
            if (1 / excess if self.at_most == math.inf else excess) <= NEAR_FLOOR:
                verdict = "within 10% of the floor"
        bound = f"≥ {self.at_least:g}" if self.at_most == math.inf else f"≤ {self.at_most:g}"
        floor = f"{self.at_floor:.2f}" if self.at_floor else ""
        return [self.what, f"{self.measured:.2f}", bound, floor, verdict]


def speed(what: str, race: Race, side: Side, peer: Side, at_least: float) -> Target:
    floor = race.floor(side)
    at_floor = race.seconds(peer) / floor if floor else None
    return Target(what, race.seconds(peer) / race.seconds(side), at_least, at_floor=at_floor)


def spillway(budget_mib: int, *, compact: bool = False) -> Side:
    name = f"Spillway, {'compact, ' if compact else ''}{budget_mib} MiB"
    return Side(name, budget_mib=budget_mib, compact=compact)


def roomy_mib(setup: Setup) -> int:
    """A budget that holds everything, with room for the ends of chunks."""
    return math.ceil(setup.layers * bytes_of_layer(setup) * 1.2 / 2**20) + 64


def peers(setup: Setup) -> Iterator[Target]:
    exact, compact = spillway(setup.budget_mib), spillway(setup.budget_mib, compact=True)
    tight = spillway(max(1, setup.budget_mib // 4))
    roomy = replace(spillway(roomy_mib(setup)), variables={})
    race = Race(setup, [exact, compact, tight, *ZERO_INFINITY], floors=True)
    race.print("256 tokens a step.")
    # The sides of a race are in memory together, so these two have their own.
    in_ram = Race(setup, [roomy, IN_RAM], floors=True)
    in_ram.print("The same, with all in RAM.")
    faster = min(ZERO_INFINITY, key=race.seconds)
    least_rss = min(race.median(side, RSS) for side in ZERO_INFINITY)
    yield speed("Speed ÷ the fastest ZeRO-Infinity's", race, exact, faster, 2)
    yield speed("The same with compact state", race, compact, faster, 2.5)
    yield speed("Speed ÷ training in RAM, when all fits", in_ram, roomy, IN_RAM, 0.97)
    for what, side, limit in (
        ("Disk bytes/parameter/step", exact, 24),
        ("The same with compact state", compact, 13.5),
        ("The same when gradients spill", tight, 28),
    ):
        yield Target(what, race.median(side, DISK_BYTES), at_most=limit)
    for side, limit in ((exact, 6), (tight, 7)):
        written = race.median(side, "written_bytes_per_parameter")
        yield Target(f"Those written, at {side.budget_mib} MiB", written, at_most=limit)
    yield Target("Disk bytes when all fits", in_ram.median(roomy, DISK_BYTES), at_most=0)
    for side, limit in ((exact, 0.4), (tight, 0.25)):
        what = f"RSS ÷ the smallest ZeRO-Infinity's, at {side.budget_mib} MiB"
        yield Target(what, race.median(side, RSS) / least_rss, at_most=limit)


def python(setup: Setup) -> Iterator[Target]:
    native = spillway(setup.budget_mib)
    bound = Side(f"{native.name}, from Python", peer="spillway", budget_mib=setup.budget_mib)
    race = Race(setup, [native, bound])
    race.print("256 tokens a step.")
    ratio = race.seconds(bound) / race.seconds(native)
    yield Target("Step time from Python ÷ from C++", ratio, at_most=1.05)


def plan(setup: Setup) -> Iterator[Target]:
    """Each round measures the machine as a user would, and then runs the step."""
    side, once = spillway(setup.budget_mib), replace(setup, rounds=1)
    command: list[str | Path] = [setup.bin_dir / "spillway", "plan", "--measure", "--json"]
    command += [f"--dir={setup.spill_dir}", f"--host-budget={setup.budget_mib}MiB"]
    planned, taken = [], []
    for _ in range(setup.rounds):
        race = Race(once, [side])
        seconds = time_passes(setup, tokens=256)
        model = [f"--params={race.median(side, 'parameters'):.0f}", f"--pass-seconds={seconds}"]
        planned.append(json_of([*command, *model])["step_seconds"])
        taken.append(race.seconds(side))
    rows = [[f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}"] for a, b in zip(planned, taken, strict=True)]
    print_table(["Planned, s", "Taken, s", "Ratio"], rows)
    error = abs(statistics.median(planned) / statistics.median(taken) - 1)
    yield Target("The error of a plan's step time", error, at_most=0.2)


def batches(setup: Setup) -> Iterator[Target]:
    plain = spillway(setup.budget_mib)
    long = Race(setup, [plain, IN_RAM], tokens=1024, floors=True)
    long.print("1024 tokens a step.")
    yield speed("Speed ÷ training in RAM, at 1024 tokens", long, plain, IN_RAM, 0.85)
    turns = replace(plain, name=f"{plain.name}, interleaved", interleaved=True)
    many = Race(setup, [plain, turns, IN_RAM], micro_batches=16, floors=True)
    many.print("16 micro-batches of 256 tokens a step.")
    yield speed("The same at 16 micro-batches", many, plain, IN_RAM, 0.92)
    yield speed("The same, interleaved", many, turns, IN_RAM, 0.92)
    moved = many.median(turns, DISK_BYTES) - many.median(turns, "activation_bytes_per_parameter")
    what = "Their disk bytes beside activations ÷ those of one micro-batch"
    yield Target(what, moved / long.median(plain, DISK_BYTES), at_most=1.1)


def budgets(setup: Setup) -> Iterator[Target]:
    sizes = [roomy_mib(setup) * eighths // 8 for eighths in (1, 2, 3, 4, 6, 8)]
    race = Race(setup, [spillway(size) for size in sizes])
    for title, values in (
        ("Seconds a step", [race.seconds(side) for side in race.sides]),
        ("Disk bytes/parameter", [race.median(side, DISK_BYTES) for side in race.sides]),
    ):
        line = [round(value, 2) for value in values]
        print(f'```mermaid\nxychart-beta\n  x-axis "Host budget, MiB" {sizes}')
        print(f'  y-axis "{title}" 0 --> {math.ceil(max(line))}\n  line {line}\n```\n')
    yield from ()


def frozen(setup: Setup) -> Iterator[Target]:
    """A Llama of 1.2B parameters in bf16. Whole runs alternate."""
    # accelerate leaves a part of its budget unused, so Spillway is given less.
    own, theirs = (f"--budget-mib={setup.budget_mib * quarters // 4}" for quarters in (3, 4))
    sides = {
        "Spillway": ["spillway", own],
        "accelerate": ["accelerate", theirs],
        "accelerate, from the page cache": ["accelerate", theirs, "--cached"],
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    answers = set()
    with tempfile.TemporaryDirectory(dir=setup.spill_dir) as folder:
        json_of([sys.executable, HERE / "generated_model.py", folder])
        options = [folder, f"--passes={setup.steps}"]
        for _ in range(setup.rounds):
            for name, words in sides.items():
                found = json_of(
                    [sys.executable, HERE / "frozen_side.py", *words, *options], SHORT_SPINS
                )
                answers.add(tuple(found.pop("tokens")))
                runs[name].append(found)
    if len(answers) > 1:
        sys.exit(f"error: the sides generate different tokens: {answers}")
    figures = {name: median_of_each(each) for name, each in runs.items()}
    times = {"load_seconds": "Load", "forward_seconds": "Forward pass", "token_seconds": "Token"}
    rows = [
        [name, *(f"{each[key]:.2f}" for key in times)]
        + [f"{each[key] / 2**30:.2f}" for key in ("token_bytes", RSS)]
        for name, each in figures.items()
    ]
    header = ["Side", *(f"{title}, s" for title in times.values())]
    print_table([*header, "GiB read for a token", "Peak RSS, GiB"], rows)
    for key, title in (times | {RSS: "Peak RSS"}).items():
        ratio = figures["Spillway"][key] / figures["accelerate"][key]
        yield Target(f"{title} ÷ accelerate's", ratio, at_most=1)


def optimizers(setup: Setup) -> Iterator[Target]:
    """Muon and Adafactor, which run their own code."""
    options = [f"--layers={setup.layers}", f"--width={setup.width}", f"--steps={setup.steps}"]
    options.append(f"--spill-dir={setup.spill_dir}")
    if not setup.no_wide_matmul:
        options.append(f"--wide-matmul={setup.bin_dir / 'libwide_matmul.so'}")
    rows = []
    for name, budget_mib in itertools.product(
        ("muon", "adafactor"), (setup.budget_mib // 4, setup.budget_mib)
    ):
        side = [HERE / "optimizer_side.py", name, f"--budget-mib={budget_mib}"]
        found = json_of([sys.executable, *side, *options], SHORT_SPINS)
        if not found["losses"][-1] < found["losses"][0]:
            sys.exit(f"error: the loss does not fall under {name}: {found['losses']}")
        moved, least = found[DISK_BYTES], found["least_below_watermark"]
        figures = (
            moved,
            least,
            found["least_for_budget"],
            found[RSS] / 2**30,
            found["step_seconds"],
        )
        rows.append([name, str(budget_mib), *(f"{each:.2f}" for each in figures)])
        if least > 0:
            yield Target(
                f"Bytes of {name} at {budget_mib} MiB ÷ the least", moved / least, at_most=1.1
            )
    print_table(
        [
            "Optimizer",
            "Budget, MiB",
            "Disk bytes",
            "The least",
            "With no room free",
            "Peak RSS, GiB",
            "s/step",
        ],
        rows,
    )


def kernels(setup: Setup) -> Iterator[Target]:
    rates = parts.kernels(setup)
    names = {
        "adam/bf16": "Spillway",
        "compact/bf16": "Spillway, compact",
        "in_cache/exact": "Spillway, on state in the first-level cache",
        "in_cache/compact": "Spillway, compact, on state in that cache",
        "deepspeed": "DeepSpeed's CPU Adam",
        "pytorch": "PyTorch's fused Adam",
        "stream_only/bf16": "A loop that only streams the exact arrays",
    }
    rows = [[name, f"{rates[key] / 1e9:.2f}"] for key, name in names.items()]
    print_table(["Kernel", "Gparam/s"], rows)
    exact, streaming = rates["adam/bf16"], rates["stream_only/bf16"]
    floor = min(streaming, rates["in_cache/exact"])
    peer = max(rates["deepspeed"], rates["pytorch"])
    yield Target("Adam kernel ÷ the faster peer", exact / peer, 1.7, at_floor=floor / peer)
    yield Target(
        "Adam kernel ÷ only streaming", exact / streaming, 0.85, at_floor=floor / streaming
    )
    compact, at_floor = rates["compact/bf16"] / exact, rates["in_cache/compact"] / exact
    yield Target("Compact kernel ÷ exact kernel", compact, 1, at_floor=at_floor)


def drive(setup: Setup) -> Iterator[Target]:
    rates = parts.drive(setup)
    both = {k.replace("_", " "): (rates[f"disk/{k}"], rates[f"fio/{k}"]) for k in parts.TRAFFIC}
    rows = [
        [
            kind,
            *(f"{rates[f'{side}/{kind}'] / 1e9:.2f}" for side in ("default/disk", "disk", "fio")),
        ]
        for kind in parts.TRAFFIC
    ]
    print_table(["GB/s", "The store by default", "At its best", "fio at its best"], rows)
    print(f"fio copies into a new file at {rates['fio/copy'] / 1e9:.2f} GB/s.\n")
    for kind, (own, fio) in both.items():
        yield Target(f"The store ÷ fio: {kind}", own / fio, 0.95, at_floor=1)
    mixed = rates["fio/read_and_write"]
    for kind, floor in (("save", rates["fio/copy"] / mixed), ("load", 1)):
        what = f"A checkpoint's {kind} ÷ fio reading and writing"
        yield Target(what, rates[f"checkpoint/{kind}"] / mixed, 0.8, at_floor=floor)


def large(setup: Setup) -> Iterator[Target]:
    room = int(0.9 * shutil.disk_usage(setup.spill_dir).free / bytes_of_layer(setup))
    layers = min(10 * setup.layers, room)
    usual = spillway(setup.budget_mib)
    name = f"{usual.name}, {layers} layers"
    # At the usual rate its loss swings too widely for a few steps to show that it falls.
    deep = Side(name, budget_mib=setup.budget_mib, layers=layers, learning_rate=1e-5)
    race = Race(setup, [usual, deep], floors=True)
    limited = " The drive has room for no more." if layers == room else ""
    race.print(f"256 tokens a step, on {setup.layers} layers and on {layers}.{limited}")
    each = [race.seconds(side) / race.median(side, "parameters") for side in race.sides]
    times = f"{layers / setup.layers:.3g} times the parameters"
    # Both floors rest on the same timed passes, so drift in those cancels.
    least = [
        (race.floor(side) or math.nan) / race.median(side, "parameters") for side in race.sides
    ]
    what = f"Time per parameter, at {times}"
    yield Target(what, each[1] / each[0], at_most=1.15, at_floor=least[1] / least[0])
    held = race.median(deep, "host_peak_bytes") / (setup.budget_mib * 2**20)
    yield Target(f"Spillway's memory ÷ its budget, at {times}", held, at_most=1)


def many(setup: Setup) -> Iterator[Target]:
    # Each budget is about a quarter of the state and the gradients.
    sides = [
        Side(f"Spillway, {count:,} tensors", budget_mib=count // 1250, small_tensors=count)
        for count in (10_000, 100_000)
    ]
    race = Race(setup, sides)
    race.print("Tensors of 256 elements.")
    each = [race.seconds(side) / side.small_tensors for side in sides]
    yield Target("Time per tensor, at 100,000 ÷ at 10,000", each[1] / each[0], at_most=1.2)


SUITES: dict[str, Callable[[Setup], Iterator[Target]]] = {
    suite.__name__: suite
    for suite in (
        peers,
        python,
        plan,
        batches,
        budgets,
        frozen,
        optimizers,
        kernels,
        drive,
        large,
        many,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="what to measure")
    add("--rounds", type=int, default=3, help="runs of each side")
    add("--steps", type=int, default=5, help="timed in each run, after those that warm up")
    add("--layers", type=int, default=24, help="of the model")
    add("--width", type=int, default=1024, help="a multiple of 64")
    add("--budget-mib", type=int, default=768, help="Spillway's usual host budget")
    add("--spill-dir", type=Path, default=Path("/var/tmp"), help="a folder on the drive to use")
    add("--no-wide-matmul", action="store_true", help="use LibTorch's bf16 products even if slow")
    add("--bin-dir", type=Path, default=HERE.parent / "build/bin", help=argparse.SUPPRESS)
    add("--check-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if min(args.rounds, args.steps, args.layers, args.width, args.budget_mib) < 1:
        parser.error("every number must be above zero")
    if args.width % 64:
        parser.error("--width must be a multiple of 64")
    if not args.spill_dir.is_dir():
        parser.error(f"{args.spill_dir} is not a folder; create it or give another --spill-dir")
    return args


def main() -> None:
    args = parse_arguments()
    if args.check_only:
        return
    setup = Setup(**{field.name: getattr(args, field.name) for field in fields(Setup)})
    print(
        f"{parts.CPUS} CPUs. Medians of {setup.rounds} alternating runs, "
        f"each of {setup.steps} timed steps.\n"
    )
    rows = [target.cells() for name in args.suites for target in SUITES[name](setup)]
    if rows:
        print_table(["What", "Measured", "Target", "At the floor", "Verdict"], rows)


if __name__ == "__main__":
    main()
