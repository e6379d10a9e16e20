"""Fine-tunes unmodified models from huggingface.co, each in a process of its own.

Four get a quarter of their training state as a budget, and must have torch.optim.AdamW's losses.
That is to rounding, which a ResNet magnifies, so torch's own fused AdamW shows how far it goes.
A fifth must stay under a cap on RSS, from loading to saving.
"""

import contextlib
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import spillway

STEPS = 10
TOLERANCE = 1e-5
STATE_BYTES = 16  # of a weight, its gradient and its moments
GIB = 2**30
COMPARED = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}
CAPPED = {"facebook/bart-large-cnn": "AutoModelForSeq2SeqLM"}
CAPPED_BUDGET = 3 * GIB // 4
MAX_RSS = 2.5 * GIB


class Run(NamedTuple):
    parameters: int
    losses: list[float]
    peak_rss: int

    def difference(self, other: "Run") -> float:
        pairs = zip(self.losses, other.losses, strict=True)
        return max(abs(own - others) / others for own, others in pairs)


def make_inputs(name: str) -> dict[str, Any]:
    if "resnet" in name:
        return {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.randint(1000, (4,))}
    tokens = torch.randint(1000, 3000, (2, 64))
    return {"input_ids": tokens, "labels": tokens}


def fine_tune(name: str, budget: int, fused: bool, folder: str) -> Run:
    """A budget of zero is plain PyTorch."""
    offload = spillway.Offload(host_budget=budget, spill_dirs=folder) if budget else None
    with offload.build() if offload else contextlib.nullcontext():
        model = getattr(transformers, (COMPARED | CAPPED)[name]).from_pretrained(name).train()
    optimizer: torch.optim.Optimizer
    if offload:
        optimizer = spillway.AdamW(model.parameters(), lr=1e-5, offload=offload)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused)
    torch.manual_seed(0)
    inputs = make_inputs(name)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.save_pretrained(folder)
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Run(model.num_parameters(), losses, int(kib) * 1024)


def run_apart(name: str, budget: int = 0, *, fused: bool = False) -> Run:
    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(fine_tune, name, budget, fused, folder).result()


def main() -> None:
    print("| Model | Budget | Peak RSS (in RAM) | Loss | Difference | That of fused AdamW |")
    print("|---" * 6 + "|")
    failed = []
    for name in COMPARED | CAPPED:
        plain = run_apart(name)
        rounding = run_apart(name, fused=True).difference(plain)
        budget = CAPPED_BUDGET if name in CAPPED else plain.parameters * STATE_BYTES // 4
        run = run_apart(name, budget)
        print(
            f"| `{name}` | {budget / GIB:.2f} GiB | {run.peak_rss / GIB:.2f} GiB "
            f"({plain.peak_rss / GIB:.2f}) | {run.losses[0]:.3f} to {run.losses[-1]:.3f} "
            f"| {run.difference(plain):.1e} | {rounding:.1e} |",
            flush=True,
        )
        matches = run.difference(plain) <= max(TOLERANCE, 3 * rounding)
        if not matches or (name in CAPPED and run.peak_rss >= MAX_RSS):
            failed.append(name)
    if failed:
        sys.exit(f"error: these missed their bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main()
