"""Runs the programs that scripts/gpu-check has built, and prints a Markdown table."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

Rows = list[tuple[str, str]]
TIMEOUT_SECONDS = 150
GIB = 2**30
WORKLOADS = ("conv_lstm", "text_autoencoder", "variable_length", "vgg_transfer", "wide_linear")


class CheckError(Exception):
    pass


def run(*command: object) -> str:
    words = [str(word) for word in command]
    print("==>", *words, file=sys.stderr)
    try:
        result = subprocess.run(
            words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired as expired:
        print((expired.stdout or b"").decode(errors="replace")[-4000:], file=sys.stderr)
        raise CheckError(f"no end after {TIMEOUT_SECONDS} s") from expired
    if result.returncode != 0:
        print(result.stdout, result.stderr, file=sys.stderr)
        raise CheckError(f"exit status {result.returncode}")
    return result.stdout


def tests(program: Path, pattern: str) -> Rows:
    with tempfile.NamedTemporaryFile() as report:
        run(
            program,
            f"--gtest_filter={pattern}",
            "--gtest_brief=1",
            f"--gtest_output=json:{report.name}",
        )
        suites = json.loads(Path(report.name).read_text())["testsuites"]
    results = [test["result"] for suite in suites for test in suite["testsuite"]]
    skipped = results.count("SKIPPED")
    if skipped or not results:
        raise CheckError(f"{skipped} of {len(results)} tests were skipped")
    return [("", f"{len(results)} tests passed")]


def example(program: Path, spill: list[str]) -> Rows:
    output = run(program, *spill).splitlines()
    losses = [line.split()[-1] for line in output if line.startswith("step")]
    return [("", f"loss {losses[0]} to {losses[-1]}; {output[-1]}")]


def bandwidths(program: Path) -> Rows:
    cases = json.loads(run(program, "--benchmark_format=json"))["benchmarks"]
    return [
        (
            ", " + " ".join(case["name"].replace("_", " ").split("/")[:2]),
            f"{case['bytes_per_second'] / 1e9:.1f} GB/s",
        )
        for case in cases
    ]


def reference(program: Path, spill: list[str]) -> Rows:
    rows = []
    for tokens in (256, 32768):
        options = [f"--tokens={tokens}", *(f"--spill-dir={folder}" for folder in spill)]
        figures = json.loads(run(program, "--gpu", *options).splitlines()[-1])
        first, last = figures["losses"][0], figures["losses"][-1]
        if not last < first:
            raise CheckError(f"the loss does not fall: {figures['losses']}")
        result = (
            f"{figures['step_seconds']:.2f} s/step, loss {first:.3f} to {last:.3f}, "
            f"{figures['device_peak_bytes'] / GIB:.2f} GiB of the card, "
            f"{figures['disk_bytes_per_parameter']:.1f} disk bytes/parameter, "
            f"{figures['io_backend']}"
        )
        rows.append((f", {tokens} tokens", result))
    return rows


def workload(program: Path, spill: list[str]) -> Rows:
    """It fails by itself if its plan does not fit the card of the model's author."""
    options = [f"--spill-dir={folder}" for folder in spill]
    figures = json.loads(run(program, "--gpu", "--steps=2", *options).splitlines()[-1])
    step = figures["steps"][-1]
    if step["loss"] is None or not math.isfinite(step["loss"]):
        raise CheckError("the loss is not finite")
    result = (
        f"{step['seconds']:.2f} s/step, {figures['plan']['device_bytes'] / GIB:.2f} GiB of the "
        f"card, {figures['peak_rss_bytes'] / GIB:.2f} GiB of RSS"
    )
    return [("", result)]


def ranks(backend: str, package: Path, spill: list[str]) -> Rows:
    """Each rank fails by itself if its weights differ from plain PyTorch's on the whole batch."""
    cards = len(run("nvidia-smi", "--list-gpus").splitlines())
    if not package.is_dir():
        return [("", "not run: it needs Python's headers, and a torch in Python")]
    if backend == "nccl" and cards < 2:  # noqa: PLR2004
        return [("", "not run: NCCL needs a GPU for each rank")]
    worker = Path(__file__).parent.parent / "tests/python/ranks_worker.py"
    counts = (min(cards, 4) if backend == "nccl" else 2, 1)
    with tempfile.TemporaryDirectory(dir=spill[0] if spill else "/var/tmp") as folder:
        for count in counts:
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
            run(*launcher, worker, "train", folder, "--gpu", f"--backend={backend}")
    return [("", f"{counts[0]} ranks match plain PyTorch, and resume on one")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("--spill-dir", action="append", default=[])
    args = parser.parse_args()
    checks: dict[str, Callable[[], Rows]] = {
        "Device contract": lambda: tests(args.bin / "gpu_test", "DeviceContract.*"),
        "Engine on the device": lambda: tests(args.bin / "gpu_test", "DeviceStore.*:*/Device"),
        "Parity with plain LibTorch": lambda: tests(args.bin / "libtorch_gpu_test", "-Host*"),
        "Example with its own kernels": lambda: example(args.bin / "engine_cuda", args.spill_dir),
        "Copies": lambda: bandwidths(args.bin / "link_bench"),
        "Reference workload": lambda: reference(args.bin / "reference_step_cuda", args.spill_dir),
    }
    for name in ("Gloo", "NCCL"):
        package = args.bin.parent / "python"
        checks[f"Ranks over {name}"] = partial(ranks, name.lower(), package, args.spill_dir)
    for name in WORKLOADS:
        checks[f"`{name}`"] = partial(workload, args.bin / f"{name}_cuda", args.spill_dir)
    rows = []
    for name, check in checks.items():
        try:
            rows += [(name + detail, result) for detail, result in check()]
        except CheckError as error:
            rows.append((name, f"FAILED: {error}"))

    cards = run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    print(f"{'; '.join(cards.splitlines())} (driver), {len(os.sched_getaffinity(0))} CPUs\n")
    print("| Check | Result |\n|---|---|")
    for name, result in rows:
        print(f"| {name} | {result} |")
    return int(any(result.startswith("FAILED") for _, result in rows))


if __name__ == "__main__":
    sys.exit(main())
