"""The rates of the Adam kernels and of the drive, Spillway's beside the peers'."""

import sys
import tempfile

from machine import HERE, Figures, Setup, json_of, medians

# Spillway's name for each kind of traffic, and fio's.
TRAFFIC = {"read": "read", "write": "write", "read_and_write": "rw"}
# Request sizes and depths. Each kind of traffic gets the one that is best for it.
FIO_SETTINGS = (("4M", 16), ("4M", 4), ("1M", 64))


def benchmarks(setup: Setup, program: str, pattern: str, rate: str) -> Figures:
    """Rates by the first two parts of each name. Of several thread counts the last is kept."""
    command = [setup.bin_dir / program, f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    cases = json_of(command, {"TMPDIR": str(setup.spill_dir)})["benchmarks"]
    for case in cases:
        if case.get("error_occurred"):
            sys.exit(f"error: {case['name']}: {case['error_message']}")
    return {"/".join(case["name"].split("/")[:2]): case[rate] for case in cases}


def own_kernels(setup: Setup) -> Figures:
    """Parameters a second on all CPUs, for adam/bf16, compact/bf16 and stream_only/bf16."""
    pattern = "^(adam|compact|stream_only)/bf16"
    return benchmarks(setup, "kernels_bench", pattern, "items_per_second")


def kernels(setup: Setup) -> Figures:
    peers = [sys.executable, HERE / "peers_adam.py"]
    return medians(setup.rounds, lambda: own_kernels(setup), lambda: dict(json_of(peers)))


def fio(setup: Setup, kinds: tuple[str, ...], gib: int) -> Figures:
    """Bytes a second for each fio/KIND, on a file that has been written before."""
    with tempfile.TemporaryDirectory(prefix="fio-", dir=setup.spill_dir) as folder:

        def rate(pattern: str, request: str, depth: int, loops: int) -> float:
            command = ["fio", "--name=drive", f"--filename={folder}/data", f"--size={gib}G"]
            command += ["--direct=1", "--ioengine=io_uring", "--fixedbufs", "--registerfiles"]
            command += [f"--rw={pattern}", f"--bs={request}", f"--iodepth={depth}"]
            command += [f"--loops={loops}", "--output-format=json"]
            # Its buffers then lie on huge pages, as Spillway's do, which can double the rate.
            job = json_of(command, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})["jobs"][0]
            return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])

        rate("write", *FIO_SETTINGS[0], loops=1)
        return {
            f"fio/{kind}": max(rate(TRAFFIC[kind], *each, loops=2) for each in FIO_SETTINGS)
            for kind in kinds
        }


def drive(setup: Setup) -> Figures:
    """Bytes a second for each disk/KIND, through the store, and each fio/KIND."""
    pattern = "^disk/.*/chunk_kib:4096/io_uring:1"
    return medians(
        setup.rounds,
        lambda: benchmarks(setup, "tiers_bench", pattern, "bytes_per_second"),
        lambda: fio(setup, tuple(TRAFFIC), gib=2),
    )
