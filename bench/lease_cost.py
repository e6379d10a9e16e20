"""What the host pays for each operation on an offloaded weight that is on the GPU already."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import spillway

WEIGHTS = 100
PASSES = 10
ROUNDS = 100


def microseconds(operation: Callable[[Tensor], object], weights: list[Tensor]) -> float:
    began = time.perf_counter()
    for _ in range(PASSES):
        for weight in weights:
            operation(weight)
    seconds = time.perf_counter() - began
    torch.cuda.synchronize()
    return seconds / PASSES / WEIGHTS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for spilling")
    offload = spillway.Offload(spill_dirs=[parser.parse_args().folder], host_budget="1GiB")
    plain, offloaded = ([torch.ones(64, 64, device="cuda") for _ in range(WEIGHTS)] for _ in "ab")
    offload.manage(offloaded)
    x = torch.ones(64, 64, device="cuda")
    operations: dict[str, Callable[[Tensor], object]] = {
        # It is leased like any other, and launches no kernel that could hide the cost.
        "is_set_to": x.is_set_to,
        "mm": x.mm,
    }
    figures = {}
    for name, operation in operations.items():
        rounds = [[microseconds(operation, w) for w in (plain, offloaded)] for _ in range(ROUNDS)]
        without, with_lease = map(min, zip(*rounds, strict=True))
        figures[name] = {"plain_us": without, "added_us": with_lease - without}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
