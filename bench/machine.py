"""What bench/compare's measurements share: running programs, and taking turns."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Figures = dict[str, float]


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


def json_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Any:
    """The last JSON object that the command prints. DeepSpeed logs to standard output too."""
    words = [str(word) for word in command]
    print("==>", *words, file=sys.stderr, flush=True)
    variables = {**os.environ, **(environment or {})}
    result = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{result.stderr}error: {words[0]} ended with {result.returncode}")
    start = ("\n" + result.stdout).rindex("\n{")
    return json.JSONDecoder().raw_decode(result.stdout, start)[0]


def medians(rounds: int, *measurements: Callable[[], Figures]) -> Figures:
    """A machine's speed drifts, so the measurements take turns."""
    taken = [{k: v for each in measurements for k, v in each().items()} for _ in range(rounds)]
    return {name: statistics.median(figures[name] for figures in taken) for name in taken[0]}


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
