"""Trains with exact and with compact state, and prints a Markdown table of the final losses.

The text is Python's language reference, which its standard library carries. A seed shuffles the
text and draws any random weights. No token is seen twice, so each step's loss is on held-out text.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

PRETRAINED = "distilbert/distilgpt2"
SEEDS = (1, 2, 3)
FINAL_STEPS = 100
TOLERANCE = 0.01


@dataclass(frozen=True)
class Task:
    name: str
    options: list[str]
    tokens: list[int]
    window_tokens: int
    steps: int


def fine_tuning(text: str, scratch: Path) -> Task:
    print(f"==> Getting {PRETRAINED} from huggingface.co (about 350 MB).", file=sys.stderr)
    config, tokenizer, weights = (
        hf_hub_download(PRETRAINED, name)
        for name in ("config.json", "tokenizer.json", "model.safetensors")
    )
    renamed = scratch / "model.safetensors"
    save_file({k.removeprefix("transformer."): v for k, v in load_file(weights).items()}, renamed)
    options = [f"--config={config}", f"--weights={renamed}", "--lr=5e-5", "--budget-mib=1536"]
    tokens = Tokenizer.from_file(tokenizer).encode(text).ids
    return Task("DistilGPT2, fine-tuned", options, tokens, window_tokens=32, steps=300)


def from_scratch(text: str, scratch: Path) -> Task:
    config = scratch / "config.json"
    shape = {"vocab_size": 256, "n_positions": 128, "n_layer": 4, "n_head": 2, "n_embd": 128}
    config.write_text(json.dumps(shape))
    options = [f"--config={config}", "--lr=5e-4"]
    name = "A GPT of 0.8M parameters on bytes, from scratch"
    return Task(name, options, list(text.encode()), window_tokens=128, steps=1500)


def write_shuffled(task: Task, seed: int, path: Path) -> None:
    starts = range(0, len(task.tokens) - task.window_tokens, task.window_tokens)
    chosen = random.Random(seed).sample(starts, task.steps + 1)
    tokens = [token for at in chosen for token in task.tokens[at : at + task.window_tokens]]
    path.write_text(json.dumps(tokens))


def losses_of(command: list[str]) -> list[float]:
    # The runs share the machine, a core each.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}error: {command[0]} ended with {result.returncode}")
    events = map(json.loads, result.stdout.splitlines())
    return [event["loss"] for event in events if event["event"] == "step"]


def compare(task: Task, seed: int, program: Path, scratch: Path) -> bool:
    """Prints a row, and says whether compact state trained as well."""
    write_shuffled(task, seed, scratch / "tokens.json")
    command = [str(program), *task.options, f"--tokens={scratch / 'tokens.json'}", f"--seed={seed}"]
    command += [f"--steps={task.steps}", f"--window-tokens={task.window_tokens}"]
    command.append("--sample-tokens=0")
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(losses_of, [command, [*command, "--compact"]]))
    first = statistics.mean(runs[0][:10])
    exact, compact = (statistics.mean(losses[-FINAL_STEPS:]) for losses in runs)
    cells = f"{seed} | {first:.2f} | {exact:.4f} | {compact:.4f} | {compact / exact - 1:+.2%}"
    print(f"| {task.name} | {task.steps} | {cells} |", flush=True)
    return exact < first and abs(compact / exact - 1) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/quality", description=__doc__)
    programs = Path(__file__).parents[1] / "build/bin"
    parser.add_argument("--bin-dir", type=Path, default=programs, help=argparse.SUPPRESS)
    args = parser.parse_args()
    # Topics repeat each other's paragraphs.
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    print("| Model | Steps | Seed | First loss | Final, exact | Final, compact | Difference |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory(prefix="spillway-quality-", dir="/var/tmp") as folder:
        scratch = Path(folder)
        tasks = [from_scratch(text, scratch), fine_tuning(text, scratch)]
        program = args.bin_dir / "gpt2_finetune"
        verdicts = [compare(task, seed, program, scratch) for task in tasks for seed in SEEDS]
    if not all(verdicts):
        sys.exit(f"error: a loss does not fall, or the two differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
