"""Fine-tunes GPT-2 in bf16 on a text, with most of the training state on disk."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

import hub
from report import Report

HERE = Path(__file__).resolve().parent
TRAINING_SECONDS = 90
MIN_TOKENS = 32


@dataclass(frozen=True)
class Model:
    """A model as gpt2_finetune's options describe it, with its tokenizer."""

    options: list[str]
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def pretrained_model(folder: Path) -> Model:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Model(
        options=[f"--config={folder / 'config.json'}", f"--weights={folder / 'model.safetensors'}"],
        encode=lambda text: tokenizer.encode(text).ids,
        decode=tokenizer.decode,
    )


def random_model(layers: int, heads: int, scratch: Path) -> Model:
    config = scratch / "config.json"
    shape = {"n_layer": layers, "n_head": heads, "n_embd": 64 * heads}
    config.write_text(json.dumps({"vocab_size": 256, "n_positions": 1024, **shape}))
    return Model(
        options=[f"--config={config}", "--prompt-tokens=24"],
        encode=lambda text: list(text.encode()),
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
    )


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode().removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}; give --text a text file")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 at byte {error.start}; convert it, with iconv say")
    if not text.strip():
        sys.exit(f"error: {path} is empty; give --text a paragraph or more")
    return text


def positive(argument: str) -> int:
    if not argument.isdecimal() or int(argument) == 0:
        raise argparse.ArgumentTypeError(f"{argument!r} is not a whole number above zero")
    return int(argument)


def folder(argument: str) -> Path:
    if not Path(argument).is_dir():
        raise argparse.ArgumentTypeError(f"{argument} is not a folder; create it or name another")
    return Path(argument)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, default=HERE / "default_text.txt", metavar="FILE", help="in UTF-8")
    add("--steps", type=positive, metavar="N", help=f"default: those that fit {TRAINING_SECONDS} s")
    add("--spill-dir", type=folder, metavar="DIR", help="default: $TMPDIR, or /var/tmp")
    add("--budget-mib", type=positive, default=256, metavar="N", help="host budget; default: 256")
    add("--gpu", action="store_true", help="compute on the GPU")
    add("--no-wide-matmul", action="store_true", help="use LibTorch's bf16 products even if slow")
    add(
        "--offline-shape",
        type=positive,
        nargs=2,
        default=(12, 12),
        metavar=("LAYERS", "HEADS"),
        help="of the random model that stands in when GPT-2 cannot be had; default: 12 12",
    )
    add("--program", help=argparse.SUPPRESS)
    # Lets scripts/demo refuse bad input before it spends minutes on downloading and building.
    add("--check-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    name = "gpt2_finetune_cuda" if args.gpu else "gpt2_finetune"
    args.program = args.program or HERE.parents[1] / "build/bin" / name
    return args


def training_options(args: argparse.Namespace) -> list[str]:
    options = [f"--budget-mib={args.budget_mib}"]
    options.append(f"--steps={args.steps}" if args.steps else f"--seconds={TRAINING_SECONDS}")
    if args.spill_dir:
        options.append(f"--spill-dir={args.spill_dir}")
    if args.gpu:
        options.append("--gpu")
    if args.no_wide_matmul:
        options.append("--no-wide-matmul")
    return options


def run_trainer(command: list[str], report: Report) -> int:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout or ():
            report.show(json.loads(line))
            sys.stdout.flush()
    if trainer.returncode < 0:
        sys.exit(f"error: {command[0]} ended by {signal.Signals(-trainer.returncode).name}")
    return trainer.returncode


def main() -> int:
    args = parse_arguments()
    text = read_text(args.text)
    if args.check_only:
        return 0

    with tempfile.TemporaryDirectory(prefix="spillway-demo-") as scratch:
        try:
            model = pretrained_model(hub.fetch_model())
            print(f"Fine-tuning {hub.MODEL}.")
        except hub.UnavailableError as unavailable:
            print(f"{unavailable}\nTraining from random weights instead, with bytes as tokens.")
            layers, heads = args.offline_shape
            model = random_model(layers, heads, Path(scratch))

        tokens = model.encode(text)
        if len(tokens) < MIN_TOKENS:
            sys.exit(
                f"error: {args.text} is too short: {len(tokens)} tokens, where training needs "
                f"{MIN_TOKENS}; give --text a paragraph or more"
            )
        print(f"\nText      {args.text.name}, {len(tokens):,} tokens", flush=True)
        tokens_file = Path(scratch, "tokens.json")
        tokens_file.write_text(json.dumps(tokens))

        command = [str(args.program), f"--tokens={tokens_file}", *model.options]
        return run_trainer(command + training_options(args), Report(model.decode))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
