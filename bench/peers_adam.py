"""Times the peers' CPU Adam on the job of Spillway's kernel, and prints one JSON line.

That job takes a bf16 gradient to new fp32 state and a new bf16 weight. Neither peer reads or writes
bf16 beside fp32 state, so each converts in a pass of its own. The rates are parameters a second.
"""

import json
import os
import statistics
import time
from collections.abc import Callable

import torch

ELEMENTS = 192 * 2**20  # as in kernels_bench.cc
STEPS = 5


def parameters_per_second(make: Callable[[list[torch.Tensor]], torch.optim.Optimizer]) -> float:
    weights = torch.empty(ELEMENTS, dtype=torch.bfloat16).uniform_(-1, 1)
    gradients = weights / 100
    masters = weights.float()
    masters.grad = widened = gradients.float()
    optimizer = make([masters])
    optimizer.step()  # makes the moments
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        widened.copy_(gradients)
        optimizer.step()
        weights.copy_(masters)
        seconds.append(time.perf_counter() - start)
    return ELEMENTS / statistics.median(seconds)


def main() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam  # noqa: PLC0415 - it reads the environment

    rates = {
        "deepspeed": parameters_per_second(lambda each: DeepSpeedCPUAdam(each, weight_decay=0.01)),
        "pytorch": parameters_per_second(lambda each: torch.optim.AdamW(each, fused=True)),
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
