"""What bench/compare's measurements share: running programs, and taking turns."""

import json
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

HERE = Path(__file__).resolve().parent
Figures = dict[str, float]
Variables = Mapping[str, str]
MALLOC_ON_HUGE_PAGES = "glibc.malloc.hugetlb=1"


@dataclass(frozen=True)
class Setup:
    bin_dir: Path
    spill_dir: Path
    rounds: int
    steps: int
    layers: int
    width: int
    budget_mib: int
    no_wide_matmul: bool


class Program:
    """A running program, which may pause so that others can take their turns."""

    def __init__(self, stack: ExitStack, command: Sequence[object], variables: Variables) -> None:
        self.words = [str(word) for word in command]
        print("==>", *self.words, file=sys.stderr, flush=True)
        self.printed = "\n"
        self.errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        environment = {**os.environ, **variables}
        self.process = stack.enter_context(
            Popen(
                self.words, env=environment, stdin=PIPE, stdout=PIPE, stderr=self.errors, text=True
            )
        )
        # If it still runs then, another has failed. This signal lets Python remove its folders.
        stack.callback(self.process.send_signal, signal.SIGINT)

    def _read_to_pause(self) -> bool:
        """False if the program has ended instead."""
        for line in self.process.stdout or ():
            if line == "paused\n":
                return True
            self.printed += line
        if (status := self.process.wait()) != 0:
            self.errors.seek(0)
            sys.exit(
                f"{self.printed}{self.errors.read()}error: {self.words[0]} ended with {status}"
            )
        return False

    def await_pause(self) -> None:
        if not self._read_to_pause():
            sys.exit(f"{self.printed}error: {self.words[0]} ended before its last turn")

    def resume(self) -> None:
        print(file=self.process.stdin, flush=True)

    def result(self) -> Any:
        """The last JSON object that it prints. DeepSpeed logs to standard output too."""
        while self._read_to_pause():
            self.resume()
        return json.JSONDecoder().raw_decode(self.printed, self.printed.rindex("\n{") + 1)[0]


def json_of(command: Sequence[object], variables: Variables | None = None) -> Any:
    with ExitStack() as stack:
        return Program(stack, command, variables or {}).result()


@dataclass(frozen=True)
class Entrant:
    command: Sequence[object]
    variables: Variables
    steps_a_turn: int = 1


def take_turns(
    entrants: Sequence[Entrant], turns: int, after_each: Sequence[Callable[[], None]] = ()
) -> list[Any]:
    """Each one's result. Only one runs at a time, and every other round is in reverse order."""
    with ExitStack() as stack:
        programs = []
        for entrant in entrants:
            programs.append(Program(stack, entrant.command, entrant.variables))
            programs[-1].await_pause()
        order = [p for p, e in zip(programs, entrants, strict=True) for _ in range(e.steps_a_turn)]
        for _ in range(turns):
            for program in order:
                program.resume()
                program.await_pause()
            order.reverse()
            for measure in after_each:
                measure()
        results = []
        for program in programs:
            program.resume()
            results.append(program.result())
        return results


def proc_fields(name: str) -> dict[str, str]:
    lines = Path("/proc/self", name).read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)


def peak_rss_bytes() -> int:
    return int(proc_fields("status")["VmHWM"].removesuffix("kB")) * 1024


def read_bytes() -> int:
    return int(proc_fields("io")["read_bytes"])


def disk_bytes() -> int:
    return read_bytes() + int(proc_fields("io")["write_bytes"])


def median_of_each(taken: Sequence[Figures]) -> Figures:
    return {name: statistics.median(figures[name] for figures in taken) for name in taken[0]}


def medians(rounds: int, *measurements: Callable[[], Figures]) -> Figures:
    """A machine's speed drifts, so the measurements take turns."""
    return median_of_each(
        [{k: v for each in measurements for k, v in each().items()} for _ in range(rounds)]
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
