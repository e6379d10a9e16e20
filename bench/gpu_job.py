"""Trains one recipe on the GPU, and prints its losses, speed and memory as a line of JSON."""

import argparse
import ctypes
import json
import resource
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import torch

import gpu_recipes
import spillway

WARM_UP_STEPS = 3
SAMPLE_SECONDS = 0.02


class Watch:
    """Samples the card's used memory, and the driver's share of time with a kernel on it."""

    def __init__(self) -> None:
        self.busy_percents: list[int] = []
        self.peak_bytes = 0
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self._card = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        # CUDA_VISIBLE_DEVICES changes torch's numbers and not the driver's.
        own: Any = torch.cuda.get_device_properties(0)
        address = f"{own.pci_domain_id:x}:{own.pci_bus_id:x}:{own.pci_device_id:x}.0"
        self._call("nvmlDeviceGetHandleByPciBusId_v2", address.encode(), ctypes.byref(self._card))
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def _call(self, name: str, *arguments: object) -> None:
        if (error := getattr(self._nvml, name)(*arguments)) != 0:
            raise RuntimeError(f"{name} failed with error {error}")

    def _sample(self) -> None:
        rates = (ctypes.c_uint * 2)()
        while not self._ended.wait(SAMPLE_SECONDS):
            self._call("nvmlDeviceGetUtilizationRates", self._card, rates)
            self.busy_percents.append(rates[0])
            free, total = torch.cuda.mem_get_info()
            self.peak_bytes = max(self.peak_bytes, total - free)

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()


def measure(job: gpu_recipes.Job, offload: spillway.Offload | None) -> dict[str, object]:
    watch = Watch()
    losses: list[float] = []
    ends: list[tuple[float, int]] = []

    def after_step(loss: float) -> None:
        losses.append(loss)
        ends.append((time.perf_counter(), len(watch.busy_percents)))

    gpu_recipes.train(job, offload, after_step)
    watch.stop()
    (began, first), (ended, last) = ends[WARM_UP_STEPS - 1], ends[-1]
    stats = offload.stats() if offload else None
    return {
        "losses": losses,
        "tokens_per_second": job.tokens().numel() * (job.steps - WARM_UP_STEPS) / (ended - began),
        "busy_share": statistics.mean(watch.busy_percents[first:last]) / 100,
        "card_peak_bytes": watch.peak_bytes,
        "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "disk_peak_bytes": stats.disk.peak_bytes if stats else 0,
        "report": str(offload.memory_report()) if offload else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for the model's files and for spilling")
    add("--recipe", choices=gpu_recipes.RECIPES + gpu_recipes.LONG_RECIPES, default="trainer")
    add("--precision", choices=gpu_recipes.PRECISIONS, default="bf16")
    add("--system", choices=gpu_recipes.SYSTEMS, default="spillway")
    add("--size", choices=gpu_recipes.SHAPES, default="1b")
    add("--steps", type=int, default=10, help=f"of which {WARM_UP_STEPS} are not timed")
    add("--device-limit", default="24GiB")
    add("--host-budget", help="default: Spillway's")
    add("--prepare", action="store_true", help="only make the model's files, which takes memory")
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps has to be more than {WARM_UP_STEPS}")
    if args.system == "fsdp" and args.recipe != "trainer":
        parser.error("--system=fsdp runs only --recipe=trainer")
    job = gpu_recipes.Job(
        args.recipe, args.precision, args.system, args.size, args.steps, args.folder
    )
    if args.prepare:
        gpu_recipes.pretrained(job)
        return
    offload = None
    if job.system == "spillway":
        offload = spillway.Offload(
            spill_dirs=[job.folder], device_limit=args.device_limit, host_budget=args.host_budget
        )
    print(json.dumps(measure(job, offload)))


if __name__ == "__main__":
    main()
