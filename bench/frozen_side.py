"""Times forward passes and generation on an offloaded model, and prints a line of JSON.

Spillway reads past the page cache. So that its peer meets the drive too, as it would with a model
larger than memory, the model's pages are dropped before each pass unless `--cached` is given.
"""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import spillway
from machine import read_bytes

Llama: Any = transformers.LlamaForCausalLM
PROMPT_TOKENS = 8
NEW_TOKENS = 8


def drop_pages(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def load(side: str, folder: Path, budget_mib: int) -> Any:
    budget = f"{budget_mib}MiB"
    if side == "accelerate":
        placing = {"device_map": "auto", "max_memory": {"cpu": budget}}
        return Llama.from_pretrained(folder, offload_folder=folder / "off", **placing)
    with spillway.Offload(host_budget=budget, spill_dirs=folder).build():
        return Llama.from_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("spillway", "accelerate"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget-mib", type=int, default=768)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--cached", action="store_true")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if not args.cached:
        drop_pages(args.folder)
    load_seconds, model = timed(lambda: load(args.side, args.folder, args.budget_mib))
    if not args.cached:
        model.register_forward_pre_hook(lambda *_: drop_pages(args.folder))

    prompt = torch.arange(PROMPT_TOKENS)[None]
    passes = [timed(lambda: model(prompt).logits)[0] for _ in range(2 + args.passes)][2:]
    before = read_bytes()
    count = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    seconds, tokens = timed(lambda: model.generate(prompt[:, :1], do_sample=False, **count))
    figures = {
        "load_seconds": load_seconds,
        "forward_seconds": statistics.median(passes),
        "token_seconds": seconds / NEW_TOKENS,
        "token_bytes": (read_bytes() - before) / NEW_TOKENS,
        "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "tokens": tokens[0].tolist(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
