"""Has examples/qlora.py train a generated 4-bit model, and checks its loss and its memory.

It prints the figures as a line of JSON.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import HERE

STEPS = 3
TOKENS = 32


def train(folder: Path, size: str, host_budget: str) -> dict[str, float]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    generate: list[str | Path] = [sys.executable, HERE / "generated_model.py", folder / "model"]
    subprocess.run([*generate, f"--size={size}", "--quantized"], check=True, stdout=sys.stderr)
    # Every step has the same row, so the loss falls at once.
    (folder / "text").write_text("The quick brown fox jumps over the lazy dog.")
    command: list[str | Path] = [
        sys.executable,
        HERE.parent / "examples/qlora.py",
        folder / "model",
    ]
    command += [f"--text={folder / 'text'}", f"--out={folder / 'adapter'}", f"--spill-dir={folder}"]
    command += [f"--steps={STEPS}", f"--tokens={TOKENS}", f"--host-budget={host_budget}"]
    losses, ends, written_mib = [], [], 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        for line in example.stdout or ():
            print(line, end="", file=sys.stderr)
            if found := re.match(r"step \d+: loss (\S+)", line):
                losses.append(float(found[1]))
                ends.append(time.perf_counter())
            elif found := re.search(r"(\d+) MiB of weights", line):
                written_mib = float(found[1])
        _, status, usage = os.wait4(example.pid, 0)
    if status != 0 or not losses[-1] < losses[0]:
        sys.exit(f"error: the example ended with status {status} and the losses {losses}")
    return {
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "step_seconds": (ends[-1] - ends[0]) / (STEPS - 1),
        "peak_rss_bytes": usage.ru_maxrss * 1024,
        "written_weight_bytes": written_mib * 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model's files and for spilling")
    parser.add_argument("--size", default="7b", help="as for generated_model.py")
    parser.add_argument("--host-budget", default="1GiB")
    parser.add_argument("--most-rss-gib", type=float, help="it fails beyond this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        found = train(Path(folder), args.size, args.host_budget)
    print(json.dumps(found))
    if args.most_rss_gib is not None and found["peak_rss_bytes"] > args.most_rss_gib * 2**30:
        sys.exit(f"error: the run took more than {args.most_rss_gib:g} GiB of RSS")


if __name__ == "__main__":
    main()
