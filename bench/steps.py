"""Times training steps of Spillway and its peers in turn, and checks answers and floors."""

import math
import statistics
import sys
from dataclasses import dataclass

import parts
from machine import HERE, Figures, Setup, json_of, print_table

FIRST_LOSS_TOLERANCE = 0.002
LATER_LOSS_TOLERANCE = 0.02
GRADIENT_BYTES = 2


@dataclass(frozen=True)
class Side:
    name: str
    peer: str = ""  # its name in peers.py
    budget_mib: int = 0
    compact: bool = False
    # Sides that differ in these train different models.
    layers: int = 0
    small_tensors: int = 0

    @property
    def state_bytes(self) -> float:
        return 5.25 if self.compact else 12


# Its weights have no fp32 master, so it loses small updates and soon goes its own way.
IN_RAM = Side("PyTorch, all in RAM, pure bf16", peer="in-memory")
ZERO_INFINITY = (
    Side("DeepSpeed ZeRO-Infinity", peer="zero-infinity"),
    Side("DeepSpeed ZeRO-Infinity, pipelined", peer="zero-infinity-pipelined"),
)


@dataclass(frozen=True)
class Run:
    side: Side
    figures: Figures
    losses: list[float]


def run_side(setup: Setup, side: Side, batch: list[str]) -> Run:
    options = [f"--layers={side.layers or setup.layers}", f"--width={setup.width}", *batch]
    options += [f"--steps={setup.steps}", f"--spill-dir={setup.spill_dir}"]
    if side.peer:
        command = [sys.executable, str(HERE / "peers.py"), side.peer]
        options += [f"--budget-mib={side.budget_mib}"] * (side.budget_mib > 0)
        if not setup.no_wide_matmul:
            options.append(f"--wide-matmul={setup.bin_dir / 'libwide_matmul.so'}")
    else:
        command = [str(setup.bin_dir / "reference_step"), f"--budget-mib={side.budget_mib}"]
        options += ["--no-wide-matmul"] * setup.no_wide_matmul + ["--compact"] * side.compact
        options += [f"--small-tensors={side.small_tensors}"] * (side.small_tensors > 0)
    printed = json_of([*command, *options])
    print(printed, file=sys.stderr)
    losses = [math.nan if loss is None else loss for loss in printed["losses"]]
    return Run(side, {k: v for k, v in printed.items() if isinstance(v, int | float)}, losses)


def time_passes(setup: Setup, tokens: int) -> Figures:
    """The seconds of one forward and one backward pass in plain LibTorch."""
    options = [f"--layers={setup.layers}", f"--width={setup.width}", f"--tokens={tokens}"]
    options += [f"--steps={setup.steps}", *["--no-wide-matmul"] * setup.no_wide_matmul]
    return dict(json_of([setup.bin_dir / "reference_step", "--passes-only", *options]))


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
        gaps = [abs(a - b) / run.losses[0] for a, b in zip(run.losses, other.losses, strict=True)]
        allowed = math.inf if IN_RAM in (one, two) else LATER_LOSS_TOLERANCE
        if gaps[0] > FIRST_LOSS_TOLERANCE or max(gaps) > allowed:
            sys.exit(f"error: the losses of two sides disagree: {run} and {other}")


class Race:
    """Runs the sides in turn. With `floors`, it also measures what the floors need."""

    def __init__(
        self,
        setup: Setup,
        sides: list[Side],
        tokens: int = 256,
        micro_batches: int = 1,
        *,
        floors: bool = False,
    ) -> None:
        self.layers = setup.layers
        self.sides = sides
        self.micro_batches = micro_batches
        self.runs: list[Run] = []
        self.rates: list[Figures] = []
        batch = [f"--tokens={tokens}", f"--micro-batches={micro_batches}"]
        for _ in range(setup.rounds):
            for side in sides:
                run = run_side(setup, side, batch)
                check_answer(run, self.runs)
                self.runs.append(run)
            if floors:
                gib = math.ceil(self.median(sides[0], "parameters") * 12 / 2**30)
                rates = parts.mixed_traffic(setup, gib) | parts.own_kernels(setup)
                self.rates.append(rates | time_passes(setup, tokens))
                print(self.rates[-1], file=sys.stderr)

    def values(self, side: Side, name: str) -> list[float]:
        return [run.figures[name] for run in self.runs if run.side == side]

    def median(self, side: Side, name: str) -> float:
        return statistics.median(self.values(side, name))

    def seconds(self, side: Side) -> float:
        return self.median(side, "step_seconds")

    def floor(self, side: Side) -> float | None:
        """The step's seconds if the drive and the cores overlapped as far as clipping allows.

        The update starts when backward ends, and the first forward pass cannot end before it does.
        What exceeds the budget then has to be read, and its share of the state written. Each such
        byte takes the cores a checksum, and whatever the drive itself takes from them.
        """
        if side.peer or not self.rates:
            return None
        rate = {key: statistics.median(each[key] for each in self.rates) for key in self.rates[0]}
        parameters, budget = self.median(side, "parameters"), side.budget_mib * 2**20
        read = max(0, parameters * (side.state_bytes + GRADIENT_BYTES) - budget)
        moved = read + max(0, parameters * side.state_bytes - budget)
        per_byte = (
            1 / (4 * rate["checksums/xxh3"]) + rate["drive_cpu_seconds_per_byte"] / parts.CPUS
        )
        update = parameters / rate["compact/bf16" if side.compact else "adam/bf16"]
        depth = (side.layers or self.layers) / self.layers
        forward, backward = depth * rate["forward_seconds"], depth * rate["backward_seconds"]
        first = max(forward + update + moved * per_byte, moved / rate["drive_bytes_per_second"])
        return first + backward + (self.micro_batches - 1) * (forward + backward)

    def print(self, title: str) -> None:
        wide = self.runs[0].figures["wide_matmul"]
        products = "computed in fp32 tiles, for want of fast ones" if wide else "LibTorch's own"
        print(f"{title} The bf16 products are {products}.\n")
        header = ["Side", "Parameters", "s/step", "Range", "Floor", "Peak RSS"]
        rows = []
        for side in self.sides:
            seconds, floor = self.values(side, "step_seconds"), self.floor(side)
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
                    f"{losses[0]:.3f} to {losses[-1]:.3f}",
                ]
            )
        print_table([*header, "Disk bytes/parameter/step", "Loss"], rows)
