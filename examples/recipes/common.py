"""What the recipes share: their options, and a toy task that needs no download."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import spillway

hf: Any = transformers
WORDS = ["<pad>", "</s>", "<unk>", *map(str, range(253))]
MICRO_BATCHES = 4


@dataclass
class Job:
    model: Path  # a folder or a name, as `from_pretrained` takes them
    output: Path
    offload: spillway.Offload | None  # None is plain PyTorch
    steps: int = 4

    def building(self) -> AbstractContextManager[object]:
        """A model that is made within it is never whole in RAM."""
        return nullcontext() if self.offload is None else self.offload.build()

    def load(self) -> Any:
        with self.building():
            return hf.AutoModelForCausalLM.from_pretrained(self.model)

    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.model)

    def arguments(self) -> dict[str, Any]:
        return {
            "output_dir": self.output,
            "max_steps": self.steps,
            "learning_rate": 1e-3,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": False,
            "use_cpu": not torch.cuda.is_available(),
            "report_to": "none",
            "disable_tqdm": True,
        }

    def rows(self) -> list[dict[str, torch.Tensor]]:
        """Tokens that count upwards."""
        return [{"input_ids": row, "labels": row} for row in torch.arange(3, 83).unfold(0, 16, 1)]


def counting(start: int, length: int) -> str:
    return "".join(f" {number}" for number in range(start, start + length))


def make_toy_model(folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """A Llama of 0.9M parameters, with a tokenizer that knows numbers."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
    config = hf.LlamaConfig(num_attention_heads=4, **shape, **ids)
    hf.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def main(train: Callable[[Job], object]) -> None:
    parser = argparse.ArgumentParser(description=train.__doc__)
    parser.add_argument("--model", type=Path, help="for from_pretrained; default: a toy")
    parser.add_argument("--host-budget", default="4MiB")
    parser.add_argument("--spill-dir", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--plain", action="store_true", help="train without Spillway")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.spill_dir) as folder:
        if args.model is None:
            make_toy_model(Path(folder))
        offload = (
            None
            if args.plain
            else spillway.Offload(host_budget=args.host_budget, spill_dirs=folder)
        )
        train(Job(args.model or Path(folder), Path(folder, "output"), offload))
