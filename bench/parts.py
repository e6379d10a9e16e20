"""The rates of the Adam kernels and of the drive, Spillway's beside the peers'."""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from machine import HERE, MALLOC_ON_HUGE_PAGES, Figures, Setup, json_of, medians

# Spillway's name for each kind of traffic, and fio's.
TRAFFIC = {"read": "read", "write": "write", "read_and_write": "rw"}
CPUS = len(os.sched_getaffinity(0))
# Request sizes and depths. Each kind of traffic gets the one that is best for it.
FIO_SETTINGS = (("4M", 16), ("4M", 4), ("1M", 64))
LARGE_GIB = 8


def benchmarks(setup: Setup, program: str, pattern: str, rate: str) -> Figures:
    """Rates by the first two parts of each name. Of several thread counts the last is kept."""
    command = [setup.bin_dir / program, f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    cases = json_of(command, {"TMPDIR": str(setup.spill_dir)})["benchmarks"]
    for case in cases:
        if case.get("error_occurred"):
            sys.exit(f"error: {case['name']}: {case['error_message']}")
    return {"/".join(case["name"].split("/")[:2]): case[rate] for case in cases}


def own_kernels(setup: Setup) -> Figures:
    """Elements a second on all CPUs. An element of the checksums is four bytes."""
    pattern = f"^((adam|compact|stream_only)/bf16|in_cache|checksums).*threads:{CPUS}$"
    return benchmarks(setup, "kernels_bench", pattern, "items_per_second")


def kernels(setup: Setup) -> Figures:
    peers = [sys.executable, HERE / "peers_adam.py"]
    return medians(setup.rounds, lambda: own_kernels(setup), lambda: dict(json_of(peers)))


def seconds_outside_programs() -> float:
    """Of all CPUs: the kernel's, and those that a hypervisor has taken for its own work."""
    _, _, _, system, _, _, irq, soft_irq, stolen, *_ = Path("/proc/stat").read_text().split()
    return sum(map(int, (system, irq, soft_irq, stolen))) / os.sysconf("SC_CLK_TCK")


class Fio:
    """A file that has been written once, and goes when the folder does."""

    def __init__(self, folder: str, gib: int) -> None:
        self.folder, self.gib = folder, gib
        self.job = ["--name=drive", f"--filename={folder}/data", f"--size={gib}G", "--direct=1"]
        self.job += ["--ioengine=io_uring", "--fixedbufs", "--registerfiles"]
        self.run([*self.job, "--rw=write", "--bs=4M", "--iodepth=16"])

    @staticmethod
    def run(options: list[str]) -> Figures:
        # Its buffers then lie on huge pages, as Spillway's do, which can double the rate.
        huge_pages = {"GLIBC_TUNABLES": MALLOC_ON_HUGE_PAGES}
        job = json_of(["fio", "--output-format=json", *options], huge_pages)["jobs"][0]
        both = {name: job["read"][name] + job["write"][name] for name in ("bw_bytes", "io_bytes")}
        return both | {"seconds": max(job["read"]["runtime"], job["write"]["runtime"]) / 1000}

    def options(self, kind: str, request: str, depth: int) -> list[str]:
        return [*self.job, f"--rw={TRAFFIC[kind]}", f"--bs={request}", f"--iodepth={depth}"]

    def rate(self, kind: str, setting: tuple[str, int]) -> float:
        """It goes over the whole file, and twice unless that is large."""
        loops = f"--loops={2 if self.gib <= LARGE_GIB else 1}"
        return self.run([*self.options(kind, *setting), loops])["bw_bytes"]

    def best_rate(self, kind: str) -> float:
        return max(self.rate(kind, setting) for setting in FIO_SETTINGS)

    def copy_rate(self) -> float:
        """As a save, it reads three quarters of the file, and writes and syncs a new one."""
        copy = Path(self.folder, "copy")
        reading = [*self.options("read", *FIO_SETTINGS[0]), f"--io_size={768 * self.gib}M"]
        writing = [*self.options("write", *FIO_SETTINGS[0]), f"--filename={copy}", "--end_fsync=1"]
        writing.remove(f"--filename={self.folder}/data")
        figures = self.run(["--group_reporting", *reading, *writing])
        copy.unlink()
        return figures["io_bytes"] / figures["seconds"]

    def cpu_seconds_per_byte(self) -> float:
        """What reading and writing takes from programs that would keep every CPU busy."""
        timed = ["--time_based", "--runtime=3"]
        busy = ["--name=busy", "--ioengine=cpuio", "--cpuload=100", f"--numjobs={CPUS}", *timed]
        traffic = [*self.options("read_and_write", *FIO_SETTINGS[0]), *timed]
        start = seconds_outside_programs()
        self.run(busy)
        middle = seconds_outside_programs()
        moved = self.run([*traffic, *busy])["io_bytes"]
        return max(0, (seconds_outside_programs() - middle) - (middle - start)) / moved


def fio(setup: Setup, gib: int) -> Figures:
    """Bytes a second for each fio/KIND."""
    with tempfile.TemporaryDirectory(prefix="fio-", dir=setup.spill_dir) as folder:
        file = Fio(folder, gib)
        rates = {f"fio/{kind}": file.best_rate(kind) for kind in TRAFFIC}
        return rates | {"fio/copy": statistics.harmonic_mean(file.copy_rate() for _ in range(3))}


class MixedTraffic:
    """What the drive gives to reads and writes together, over a file of some size."""

    def __init__(self, setup: Setup, gib: int) -> None:
        self.spill_dir, self.gib = setup.spill_dir, gib
        self.rates: dict[tuple[str, int], list[float]] = {each: [] for each in FIO_SETTINGS}
        self.cpu_seconds_per_byte: list[float] = []

    @contextmanager
    def sampler(self) -> Iterator[Callable[[], None]]:
        """Each call times the next of fio's settings."""
        with tempfile.TemporaryDirectory(prefix="fio-", dir=self.spill_dir) as folder:
            file = Fio(folder, self.gib)

            def sample() -> None:
                setting = min(self.rates, key=lambda each: len(self.rates[each]))
                self.rates[setting].append(file.rate("read_and_write", setting))

            yield sample
            while not all(self.rates.values()):
                sample()
            self.cpu_seconds_per_byte.append(file.cpu_seconds_per_byte())

    def figures(self) -> Figures:
        return {
            "drive_bytes_per_second": max(map(statistics.median, self.rates.values())),
            "drive_cpu_seconds_per_byte": statistics.median(self.cpu_seconds_per_byte),
        }


def store(setup: Setup) -> Figures:
    """As for fio, each kind of traffic gets the best of three settings, the default first."""
    runs = [
        benchmarks(setup, "tiers_bench", f"^disk/.*/chunk_kib:{kib}/io_uring:1", "bytes_per_second")
        for kib in (2048, 4096, 1024)
    ]
    best = {name: max(run[name] for run in runs) for name in runs[0]}
    return best | {f"default/{name}": rate for name, rate in runs[0].items()}


def drive(setup: Setup) -> Figures:
    """Bytes a second for each disk/KIND and checkpoint/KIND of the store, and each fio/KIND."""
    return medians(
        setup.rounds,
        lambda: store(setup),
        lambda: benchmarks(setup, "tiers_bench", "^checkpoint/", "bytes_per_second"),
        lambda: fio(setup, gib=3),
    )
