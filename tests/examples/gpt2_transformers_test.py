"""Checks the example's GPT-2, loaded and saved through Spillway, against that of `transformers`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from harness import GPT2_EXAMPLE, GPT2_PROGRAM, SCRATCH_DIR, skip, skip_without

# Where LibTorch is part of the user's own torch package, this interpreter has none and borrows it.
sys.path += [str(GPT2_EXAMPLE), os.environ["LIBTORCH_PARENT_DIR"]]
skip_without("huggingface_hub", "tokenizers", "torch", "transformers")

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel

import hub

MODEL_DIR = hub.cached_model() or skip(f"{hub.MODEL} is not in the cache; scripts/test fetches it")
WINDOW_TOKENS = 128
PROMPT_TOKENS = 8


def fixed_tokens() -> list[int]:
    tokenizer = Tokenizer.from_file(str(MODEL_DIR / "tokenizer.json"))
    tokens: list[int] = tokenizer.encode((GPT2_EXAMPLE / "default_text.txt").read_text()).ids
    return tokens[: WINDOW_TOKENS + 1]


def example_evaluation(*options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=SCRATCH_DIR) as scratch:
        tokens_file = Path(scratch, "tokens.json")
        tokens_file.write_text(json.dumps(fixed_tokens()))
        command = [
            GPT2_PROGRAM,
            f"--config={MODEL_DIR / 'config.json'}",
            f"--weights={MODEL_DIR / 'model.safetensors'}",
            f"--tokens={tokens_file}",
            f"--window-tokens={WINDOW_TOKENS}",
            f"--prompt-tokens={PROMPT_TOKENS}",
            f"--spill-dir={scratch}",
            "--steps=0",
            *options,
        ]
        output = subprocess.check_output(command, text=True)
    events: list[dict[str, Any]] = [json.loads(line) for line in output.splitlines()]
    return next(event for event in events if event["event"] == "evaluation")


def reference_logits(tokens: list[int]) -> torch.Tensor:
    model = GPT2LMHeadModel.from_pretrained(MODEL_DIR, dtype=torch.float32)
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([tokens])).logits[0]
    return logits


def reference_loss() -> float:
    tokens = fixed_tokens()
    logits = reference_logits(tokens[:-1])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).item()


class AgreementWithTransformers(unittest.TestCase):
    def setUp(self) -> None:
        self.saved = Path(self.enterContext(tempfile.TemporaryDirectory(dir=SCRATCH_DIR)))

    def assert_saved_weights(self, dtype: torch.dtype, files: int) -> None:
        shards = list(self.saved.glob("*.safetensors"))
        self.assertEqual(len(shards), files)
        self.assertEqual(
            {each.dtype for path in shards for each in load_file(path).values()}, {dtype}
        )
        shutil.copy(MODEL_DIR / "config.json", self.saved)
        saved, original = (
            GPT2LMHeadModel.from_pretrained(folder, dtype=dtype).state_dict()
            for folder in (self.saved, MODEL_DIR)
        )
        torch.testing.assert_close(saved, original, rtol=0, atol=0)

    def test_fp32_has_the_same_weights_loss_and_sample(self) -> None:
        # The budget holds the 147 MiB embedding, and about half of the 475 MiB of weights.
        evaluation = example_evaluation(
            "--fp32", "--budget-mib=256", "--sample-tokens=4", f"--save={self.saved}"
        )
        self.assert_saved_weights(torch.float32, files=2)

        self.assertAlmostEqual(evaluation["loss"], reference_loss(), delta=2e-5)
        sample = evaluation["sample"]
        likeliest = reference_logits(sample[:-1]).argmax(dim=1).tolist()
        self.assertEqual(sample, fixed_tokens()[:PROMPT_TOKENS] + likeliest[-4:])

    def test_bf16_has_the_same_weights_and_the_same_loss_to_rounding(self) -> None:
        # GPT-2's logits lie near -100, where bf16 values are 0.5 apart. So each token's loss is off
        # by about 0.15, and the mean of 128 by about 0.015.
        evaluation = example_evaluation(
            "--budget-mib=256", "--sample-tokens=0", f"--save={self.saved}"
        )
        self.assert_saved_weights(torch.bfloat16, files=1)
        self.assertAlmostEqual(evaluation["loss"], reference_loss(), delta=0.05)


if __name__ == "__main__":
    unittest.main()
