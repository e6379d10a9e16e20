"""Times training steps of Spillway and its peers in turn, and checks answers and floors."""

import math
import statistics
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import parts
from machine import (
    HERE,
    MALLOC_ON_HUGE_PAGES,
    Entrant,
    Figures,
    Setup,
    Variables,
    json_of,
    median_of_each,
    print_table,
    take_turns,
)

FIRST_LOSS_TOLERANCE = 0.002
LATER_LOSS_TOLERANCE = 0.02
GRADIENT_BYTES = 2
PASSES = ("forward", "backward")
# malloc then keeps what is freed, on huge pages, so that no step pays for page faults.
NO_PAGE_FAULTS = {
    "GLIBC_TUNABLES": f"{MALLOC_ON_HUGE_PAGES}:glibc.malloc.mmap_max=0"
    f":glibc.malloc.trim_threshold={2**40}"
}
# An OpenMP thread that waits soon leaves its core to the drive and the optimizer.
SHORT_SPINS = {"GOMP_SPINCOUNT": "1000"}
UNUSED_DRIVE = {"drive_bytes_per_second": math.inf, "drive_cpu_seconds_per_byte": 0}


@dataclass(frozen=True)
class Side:
    name: str
    peer: str = ""  # its name in peers.py
    budget_mib: int = 0
    compact: bool = False
    interleaved: bool = False
    variables: Variables = field(default_factory=SHORT_SPINS.copy)
    # Sides that differ in these train different models.
    layers: int = 0
    small_tensors: int = 0
    learning_rate: float = 0  # Spillway's, if not the workload's

    @property
    def state_bytes(self) -> float:
        return 5.25 if self.compact else 12


# Its weights have no fp32 master, so it loses small updates and soon goes its own way.
IN_RAM = Side("PyTorch, all in RAM, pure bf16", peer="in-memory", variables=NO_PAGE_FAULTS)
# The first is the leanest, and the others spend memory on speed.
ZERO_INFINITY = (
    Side("DeepSpeed ZeRO-Infinity", peer="zero-infinity"),
    Side(
        "DeepSpeed ZeRO-Infinity, pipelined",
        peer="zero-infinity-pipelined",
        variables=NO_PAGE_FAULTS | SHORT_SPINS,
    ),
    Side("DeepSpeed ZeRO-Infinity, Reflow", peer="reflow", variables=NO_PAGE_FAULTS | SHORT_SPINS),
)


@dataclass(frozen=True)
class Run:
    side: Side
    figures: Figures
    losses: list[float]
    seconds: list[float]

    @staticmethod
    def of(side: Side, printed: dict[str, Any]) -> "Run":
        figures = {k: v for k, v in printed.items() if isinstance(v, int | float)}
        losses = [math.nan if loss is None else loss for loss in printed["losses"]]
        return Run(side, figures, losses, printed["each_step_seconds"])


def bytes_of_layer(setup: Setup) -> int:
    """Of its weights, gradients and exact state."""
    return (12 + GRADIENT_BYTES) * (12 * setup.width + 13) * setup.width


def shape_options(setup: Setup, layers: int, tokens: int, steps: int) -> list[str]:
    return [
        f"--layers={layers}",
        f"--width={setup.width}",
        f"--tokens={tokens}",
        f"--steps={steps}",
    ]


def own_command(setup: Setup) -> list[str]:
    program = [str(setup.bin_dir / "reference_step"), "--take-turns"]
    return program + ["--no-wide-matmul"] * setup.no_wide_matmul


def training(setup: Setup, side: Side, tokens: int, micro_batches: int, each: int) -> Entrant:
    options = shape_options(setup, side.layers or setup.layers, tokens, each * setup.steps)
    options += [f"--micro-batches={micro_batches}", f"--spill-dir={setup.spill_dir}"]
    options += [f"--budget-mib={side.budget_mib}"] * (side.budget_mib > 0)
    if side.peer:
        command = [sys.executable, str(HERE / "peers.py"), side.peer]
        if not setup.no_wide_matmul:
            options.append(f"--wide-matmul={setup.bin_dir / 'libwide_matmul.so'}")
    else:
        command = own_command(setup) + ["--compact"] * side.compact
        options += ["--interleave"] * side.interleaved
        options += [f"--small-tensors={side.small_tensors}"] * (side.small_tensors > 0)
        options += [f"--learning-rate={side.learning_rate}"] * (side.learning_rate > 0)
    return Entrant([*command, *options], side.variables, each)


def passes(setup: Setup, tokens: int, each: int) -> Entrant:
    """One forward and one backward pass in plain LibTorch."""
    options = shape_options(setup, setup.layers, tokens, each * setup.steps)
    return Entrant([*own_command(setup), "--passes-only", *options], NO_PAGE_FAULTS, each)


def time_passes(setup: Setup, tokens: int) -> float:
    """The seconds of both."""
    [printed] = take_turns([passes(setup, tokens, 1)], setup.steps)
    return float(sum(statistics.median(printed[f"{name}_seconds"]) for name in PASSES))


def check_answer(run: Run, earlier: list[Run]) -> None:
    """All sides start from the same weights and tokens, so a wrong one shows in its losses."""
    if not all(map(math.isfinite, run.losses)) or run.losses[-1] >= run.losses[0]:
        sys.exit(f"error: the loss of {run.side.name} does not fall: {run.losses}")
    for other in earlier:
        one, two = run.side, other.side
        if (one.layers, one.small_tensors) != (two.layers, two.small_tensors):
            continue
        if any(run.figures[name] != other.figures[name] for name in ("parameters", "wide_matmul")):
            sys.exit(f"error: two sides ran different workloads: {run} and {other}")
        gaps = [abs(a - b) / run.losses[0] for a, b in zip(run.losses, other.losses, strict=False)]
        allowed = math.inf if IN_RAM in (one, two) else LATER_LOSS_TOLERANCE
        if gaps[0] > FIRST_LOSS_TOLERANCE or max(gaps) > allowed:
            sys.exit(f"error: the losses of two sides disagree: {run} and {other}")


def sample_once(drives: Iterable[parts.MixedTraffic]) -> None:
    for drive in drives:
        with drive.sampler() as sample:
            sample()


class Race:
    """The sides take turns. With `floors`, it also measures what those need."""

    def __init__(
        self,
        setup: Setup,
        sides: list[Side],
        tokens: int = 256,
        micro_batches: int = 1,
        *,
        floors: bool = False,
    ) -> None:
        self.setup = setup
        self.sides = sides
        self.micro_batches = micro_batches
        self.runs: list[Run] = []
        self.passes: list[dict[str, list[float]]] = []
        self.rates: list[Figures] = []
        sizes = {self.state_gib(side) for side in sides if floors and self.spills(side)}
        self.drives = {gib: parts.MixedTraffic(setup, gib) for gib in sizes}
        # Turns are of about one length, so a shallower model takes more steps.
        deepest = max(map(self.depth, sides))
        entrants = [
            training(setup, side, tokens, micro_batches, round(deepest / self.depth(side)))
            for side in sides
        ]
        entrants += [passes(setup, tokens, round(deepest) * micro_batches)] * floors
        # Step by step, each of a deep model's steps would follow a long rest, and few of a shallow
        # one's. A real run has none, and a virtual drive can be slower after one.
        whole_runs = len(set(map(self.depth, sides))) > 1
        for _ in range(setup.rounds):
            results = self.run_in_turn(entrants) if whole_runs else self.step_in_turn(entrants)
            print(*results, sep="\n", file=sys.stderr)
            if floors:
                self.passes.append(results.pop())
                self.rates.append(parts.own_kernels(setup))
            for side, printed in zip(sides, results, strict=True):
                run = Run.of(side, printed)
                check_answer(run, self.runs)
                self.runs.append(run)
        print(self.rates, [drive.rates for drive in self.drives.values()], file=sys.stderr)

    def step_in_turn(self, entrants: list[Entrant]) -> list[Any]:
        """The drive drifts too, so fio takes turns, unless its file is too large to add."""
        with ExitStack() as stack:
            small = [drive for gib, drive in self.drives.items() if gib <= parts.LARGE_GIB]
            samplers = [stack.enter_context(drive.sampler()) for drive in small]
            results = take_turns(entrants, self.setup.steps, samplers)
        sample_once(drive for drive in self.drives.values() if drive not in small)
        return results

    def run_in_turn(self, entrants: list[Entrant]) -> list[Any]:
        results = [json_of(entrant.command, entrant.variables) for entrant in entrants]
        sample_once(self.drives.values())
        return results

    def depth(self, side: Side) -> float:
        return (side.layers or self.setup.layers) / self.setup.layers

    def training_bytes(self, side: Side) -> int:
        return (side.layers or self.setup.layers) * bytes_of_layer(self.setup)

    def spills(self, side: Side) -> bool:
        return not side.peer and self.training_bytes(side) > side.budget_mib * 2**20

    def state_gib(self, side: Side) -> int:
        return math.ceil(self.training_bytes(side) * 12 / (12 + GRADIENT_BYTES) / 2**30)

    def pass_seconds(self, name: str) -> float:
        """The fastest, so that a slow minute cannot bring a floor nearer."""
        return min(each for run in self.passes for each in run[f"{name}_seconds"])

    def median(self, side: Side, name: str) -> float:
        return statistics.median(run.figures[name] for run in self.runs if run.side == side)

    def steps(self, side: Side) -> list[float]:
        return [each for run in self.runs if run.side == side for each in run.seconds]

    def seconds(self, side: Side) -> float:
        return statistics.median(self.steps(side))

    def floor(self, side: Side) -> float | None:
        """The step's seconds if the drive and the cores overlapped as far as clipping allows.

        The update starts when backward ends, and the first forward pass cannot end before it does.
        What exceeds the budget then has to be read, and its share of the state written. Backward
        reads the weights that exceed it, and writes as much as its gradients push out. In a further
        micro-batch weights and gradients share the budget, and what exceeds it moves twice. Each
        such byte takes the cores a checksum, and whatever the drive itself takes from them. A log
        of the length that the run had changes the update's share of that, as in
        engine/train/log_length.cc.
        """
        if side.peer or side.interleaved or not self.rates:
            return None
        drive = self.drives[self.state_gib(side)].figures() if self.spills(side) else UNUSED_DRIVE
        rate = median_of_each(self.rates) | drive
        per_byte = (
            1 / (4 * rate["checksums/xxh3"]) + rate["drive_cpu_seconds_per_byte"] / parts.CPUS
        )

        def beside(computing: float, moved: float) -> float:
            return max(computing + moved * per_byte, moved / rate["drive_bytes_per_second"])

        parameters = self.median(side, "parameters")

        def excess(bytes_each: float) -> float:
            return max(0, parameters * bytes_each - side.budget_mib * 2**20)

        update = parameters / rate["compact/bf16" if side.compact else "adam/bf16"]
        forward, backward = (self.depth(side) * self.pass_seconds(name) for name in PASSES)
        read, written = excess(side.state_bytes + GRADIENT_BYTES), excess(side.state_bytes)
        length = self.median(side, "log_length")
        logged = min(1, written / (parameters * (side.state_bytes - GRADIENT_BYTES)))
        stays = 1 - excess(2 * GRADIENT_BYTES) / (parameters * 2 * GRADIENT_BYTES)
        unfolded = 1 - 1 / length
        more = length - 1 + unfolded * (GRADIENT_BYTES * (stays + 1) - side.state_bytes)
        more += GRADIENT_BYTES * stays * (length > 1)
        update *= 1 + logged * (length - 1) / 2
        first = beside(forward + update, read + written + logged * parameters * more)
        first += beside(backward, excess(GRADIENT_BYTES) + read - written)
        further = beside(forward + backward, 2 * excess(2 * GRADIENT_BYTES))
        return first + (self.micro_batches - 1) * further

    def print(self, title: str) -> None:
        wide = self.runs[0].figures["wide_matmul"]
        products = "computed in fp32 tiles, for want of fast ones" if wide else "LibTorch's own"
        print(f"{title} The bf16 products are {products}.\n")
        # A side with a log takes more steps to warm up.
        last = min(len(run.losses) for run in self.runs) - 1
        header = ["Side", "Parameters", "s/step", "Range", "Floor", "Peak RSS"]
        rows = []
        for side in self.sides:
            seconds, floor = self.steps(side), self.floor(side)
            losses = next(run.losses for run in self.runs if run.side == side)
            rows.append(
                [
                    side.name,
                    f"{self.median(side, 'parameters') / 1e6:.1f}M",
                    f"{self.seconds(side):.2f}",
                    f"{min(seconds):.2f} to {max(seconds):.2f}",
                    f"{floor:.2f}" if floor else "",
                    f"{self.median(side, 'peak_rss_bytes') / 2**30:.2f} GiB",
                    f"{self.median(side, 'disk_bytes_per_parameter'):.1f}",
                    f"{losses[0]:.3f} to {losses[last]:.3f}",
                ]
            )
        print_table([*header, "Disk bytes/parameter/step", "Loss"], rows)
