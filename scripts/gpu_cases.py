"""What scripts/gpu-check runs. The cases that tell most come first."""

import importlib.util
import json
import math
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_runner import ROOT, FailedError, NotRunError, Runner

GIB = 2**30
DEVICE_LIMIT_GIB = 24
PACKAGE = "spillway_python"
WORKLOADS = ("conv_lstm", "text_autoencoder", "variable_length", "vgg_transfer", "wide_linear")
PEERS = {"resident": "resident on the card", "fsdp": "with FSDP2's CPU offload"}
# A run's result for the table, and its figures.
Result = tuple[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    target: str
    run: Callable[[Runner], Result]
    seconds: int = 150  # beyond which it is taken to hang


def python(runner: Runner, *arguments: object, variables: dict[str, str] | None = None) -> str:
    if not any(runner.built.glob("python/spillway/_C.*.so")):
        raise NotRunError("it needs Python's headers, and a torch in Python")
    return runner.run(sys.executable, *arguments, variables=variables)


def last_json(output: str) -> Any:
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def passed(count: int, skipped: int) -> Result:
    if skipped or count == 0:
        raise FailedError(f"{skipped} of {count} tests were skipped")
    return f"{count} of {count} tests passed", count


def cpp_tests(program: str, pattern: str, runner: Runner) -> Result:
    report = runner.folder / "tests.json"
    runner.run(
        runner.program(program), f"--gtest_filter={pattern}", f"--gtest_output=json:{report}"
    )
    suites = json.loads(report.read_text())["testsuites"]
    results = [test["result"] for suite in suites for test in suite["testsuite"]]
    return passed(len(results), results.count("SKIPPED"))


def python_tests(names: str, runner: Runner, allocator: str | None = None) -> Result:
    start = runner.log.stat().st_size
    file, *classes = names.split()
    variables = {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else None
    python(runner, ROOT / "tests/python" / file, "--verbose", *classes, variables=variables)
    printed = runner.log.read_bytes()[start:].decode(errors="replace")
    return passed(int(printed.rpartition("\nRan ")[2].split()[0]), printed.count("... skipped"))


def check_losses(losses: list[float], others: list[float] | None) -> None:
    fall = losses[0] - losses[-1]
    if not (all(map(math.isfinite, losses)) and fall > 0):
        raise FailedError(f"the loss does not fall: {losses}")
    tolerance = fall / 10 + losses[0] / 1000
    if others and any(abs(a - b) > tolerance for a, b in zip(losses, others, strict=True)):
        raise FailedError(f"its losses are {losses}, and Spillway's {others}")


def llama(size: str, options: dict[str, str], like: str | None, runner: Runner) -> Result:
    """Its losses also have to agree with those of the case `like`, if that one has run."""
    shape = "small" if runner.stand_in else size
    job = [ROOT / "bench/gpu_job.py", runner.folder, f"--size={shape}"]
    if not (runner.folder / f"llama-{shape}").exists():
        python(runner, *job, "--prepare")
    job += [f"--{name}={value}" for name, value in options.items()]
    job += [f"--device-limit={DEVICE_LIMIT_GIB}GiB", f"--steps={5 if runner.stand_in else 10}"]
    found = last_json(python(runner, *job))
    losses, ours = found["losses"], runner.figures.get(like or "", {})
    text = (
        f"{found['tokens_per_second']:,.0f} tokens/s, GPU busy {found['busy_share']:.0%}; at most "
        f"{found['card_peak_bytes'] / GIB:.1f} GiB of the card, "
        f"{found['peak_rss_bytes'] / GIB:.1f} of RSS and "
        f"{found['disk_peak_bytes'] / GIB:.1f} of disk; "
        f"loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    try:
        check_losses(losses, ours.get("losses"))
        if "system" not in options and found["card_peak_bytes"] > DEVICE_LIMIT_GIB * GIB:
            raise FailedError("it passed its device_limit")
    except FailedError as error:
        raise FailedError(f"{error} ({text})") from error
    return text, found


def large_lora(runner: Runner) -> Result:
    """It fails by itself unless the loss falls."""
    if runner.stand_in:
        raise NotRunError("the stand-in cannot run the kernels of bitsandbytes")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise NotRunError("it needs bitsandbytes")
    found = last_json(python(runner, ROOT / "bench/large_lora.py", runner.folder))
    text = (
        f"{found['step_seconds']:.2f} s/step, {found['peak_rss_bytes'] / GIB:.1f} GiB of RSS; "
        f"loss {found['first_loss']:.3f} to {found['last_loss']:.3f}"
    )
    return text, found


def kernels(runner: Runner) -> Result:
    if runner.stand_in:
        raise NotRunError("the stand-in cannot run Triton's kernels")
    liger = " Liger" if importlib.util.find_spec("liger_kernel") else ""
    text, count = python_tests(f"kernels_test.py Inductor Triton{liger}", runner)
    return text + ("" if liger else "; Liger is not installed"), count


def link(runner: Runner) -> Result:
    options = ["--benchmark_format=json"]
    if runner.stand_in:
        options.append("--benchmark_min_time=0.01")
    cases = json.loads(runner.run(runner.program("link_bench"), *options))["benchmarks"]
    rates = {case["name"].removesuffix("/real_time"): case["bytes_per_second"] for case in cases}
    pairs = {way: (rates[f"engine/{way}"], rates[f"bare/{way}"]) for way in ("up", "down", "both")}
    parts = [
        f"{way} {own / 1e9:.1f} GB/s, {own / bare:.0%} of a bare copy"
        for way, (own, bare) in pairs.items()
    ]
    return "; ".join(parts), rates


def lease(runner: Runner) -> Result:
    found = last_json(python(runner, ROOT / "bench/lease_cost.py", runner.folder))
    parts = [
        f"`{name}` takes {each['added_us']:.1f} µs more than its plain {each['plain_us']:.1f}"
        for name, each in found.items()
    ]
    return "; ".join(parts), found


def ranks(backend: str, runner: Runner) -> Result:
    """Each rank fails by itself if its weights differ from plain PyTorch's on the whole batch."""
    if runner.stand_in and backend == "nccl":
        raise NotRunError("the stand-in cannot run NCCL's kernels")
    folder = runner.folder / backend
    folder.mkdir()
    for count in (2, 1):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        worker = [ROOT / "tests/python/ranks_worker.py", "train", folder]
        python(runner, *launcher, *worker, "--gpu", f"--backend={backend}")
    return "two ranks match plain PyTorch, and resume on one", None


def example(runner: Runner) -> Result:
    if runner.stand_in:
        raise NotRunError("the stand-in cannot run its kernels")
    output = runner.run(runner.program("engine_cuda"), runner.folder).splitlines()
    losses = [line.split()[-1] for line in output if line.startswith("step")]
    return f"loss {losses[0]} to {losses[-1]}; {output[-1]}", losses


def reference(tokens: int, runner: Runner) -> Result:
    size = ["--layers=2", "--width=128"] if runner.stand_in else [f"--tokens={tokens}"]
    program = runner.program("reference_step_cuda")
    found = last_json(runner.run(program, "--gpu", f"--spill-dir={runner.folder}", *size))
    check_losses(found["losses"], None)
    text = (
        f"{found['step_seconds']:.2f} s/step, {found['device_peak_bytes'] / GIB:.2f} GiB of the "
        f"card, {found['disk_bytes_per_parameter']:.1f} disk bytes/parameter, {found['io_backend']}"
    )
    return text, found


def workload(name: str, runner: Runner) -> Result:
    """It fails by itself if its plan does not fit the card of the model's author."""
    options = ["--gpu", "--steps=2", f"--spill-dir={runner.folder}"]
    if runner.stand_in:
        options += ["--small", "--size=4"]
    found = last_json(runner.run(runner.program(f"{name}_cuda"), *options))
    step = found["steps"][-1]
    if step["loss"] is None or not math.isfinite(step["loss"]):
        raise FailedError("the loss is not finite")
    text = (
        f"{step['seconds']:.2f} s/step, {found['plan']['device_bytes'] / GIB:.2f} GiB of the "
        f"card, {found['peak_rss_bytes'] / GIB:.2f} GiB of RSS"
    )
    return text, found


def llamas(size: str, precision: str) -> list[Case]:
    name = f"{size}-{precision}"
    how = "in bf16" if precision == "bf16" else "under autocast"
    title = f"Llama {size.upper()} {how}, with `Trainer` in {DEVICE_LIMIT_GIB} GiB"
    own = Case(name, title, PACKAGE, partial(llama, size, {"precision": precision}, None), 240)
    peers = [
        Case(
            f"{name}-{peer}",
            f"The same {where}",
            PACKAGE,
            partial(llama, size, {"precision": precision, "system": peer}, name),
            300,
        )
        for peer, where in PEERS.items()
    ]
    return [own, *peers]


def many_micro_batches() -> list[Case]:
    loop = partial(llama, "1b", {"recipe": "accumulate"}, None)
    turns = partial(llama, "1b", {"recipe": "interleave"}, "1b-accumulate")
    return [
        Case("1b-accumulate", "Llama 1B in bf16, in 16 recomputed micro-batches", PACKAGE, loop),
        Case("1b-interleave", "The same, interleaved", PACKAGE, turns),
    ]


def of_cpp(name: str, title: str, program: str, pattern: str, seconds: int) -> Case:
    return Case(name, title, program, partial(cpp_tests, program, pattern), seconds)


def of_python(name: str, title: str, names: str, allocator: str | None = None) -> Case:
    return Case(name, title, PACKAGE, partial(python_tests, names, allocator=allocator))


CASES = [
    of_cpp("contract", "The device's contract", "gpu_test", "DeviceContract.*", 60),
    *llamas("1b", "bf16"),
    of_python(
        "python", "Moves, traffic and streams", "cuda_test.py Moving Traffic Sharing Streams"
    ),
    of_python("cudnn", "Recurrent modules on cuDNN", "cuda_test.py Recurrent"),
    Case("link", "The link", "link_bench", link, 60),
    Case("lease", "An operation on a resident weight", PACKAGE, lease, 60),
    of_python("turns", "Micro-batches that take turns", "cuda_test.py Interleaving"),
    *many_micro_batches(),
    of_python("frozen", "Weights from files, and experts", "cuda_test.py Frozen"),
    Case("qlora", "LoRA on a 4-bit model of 7B parameters", PACKAGE, large_lora, 240),
    of_python("optimizers", "Optimizers that run their own code", "cuda_test.py OtherOptimizers"),
    Case("triton", "Inductor, Triton's kernels and Liger's", PACKAGE, kernels, 180),
    *llamas("1b", "autocast"),
    of_cpp("engine", "The engine's tests", "gpu_test", "DeviceStore.*:*/Device", 120),
    of_cpp("libtorch", "The LibTorch layer's tests", "libtorch_gpu_test", "-Host*", 240),
    Case("nccl", "Ranks over NCCL", PACKAGE, partial(ranks, "nccl")),
    of_python("recipes", "`Trainer`, LoRA and LSTM in each precision", "cuda_recipes_test.py"),
    of_python(
        "expandable", "Expandable segments", "cuda_test.py Sharing", "expandable_segments:True"
    ),
    of_python("async", "`cudaMallocAsync`", "cuda_test.py Sharing", "backend:cudaMallocAsync"),
    *llamas("3b", "bf16"),
    *llamas("3b", "autocast"),
    Case("gloo", "Ranks over Gloo", PACKAGE, partial(ranks, "gloo")),
    Case("example", "The example with its own kernels", "engine_cuda", example, 60),
    *[
        Case(
            f"reference-{n}",
            f"The reference workload at {n} tokens",
            "reference_step_cuda",
            partial(reference, n),
        )
        for n in (256, 32768)
    ],
    *[Case(name, f"`{name}`", f"{name}_cuda", partial(workload, name)) for name in WORKLOADS],
]
