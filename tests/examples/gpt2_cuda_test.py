"""Fine-tunes the example's GPT-2 over the stand-in for CUDA, on a card smaller than its weights."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from harness import GPT2_EXAMPLE, GPT2_PROGRAM, SCRATCH_DIR, skip, skip_without

sys.path += [str(GPT2_EXAMPLE), os.environ["LIBTORCH_PARENT_DIR"]]
skip_without("huggingface_hub", "tokenizers", "torch", "transformers")

import torch
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel, logging

import hub

logging.disable_progress_bar()  # type: ignore[no-untyped-call]
MODEL_DIR = hub.cached_model() or skip(f"{hub.MODEL} is not in the cache; scripts/test fetches it")
CARD_MIB = 192  # the weights take 237 MiB in bf16
PARAMETERS = 124_439_808
WINDOW_TOKENS = 16
STEPS = 3
LR = 1e-4


def window() -> list[int]:
    tokenizer = Tokenizer.from_file(str(MODEL_DIR / "tokenizer.json"))
    tokens: list[int] = tokenizer.encode((GPT2_EXAMPLE / "default_text.txt").read_text()).ids
    return tokens[: WINDOW_TOKENS + 1]


def plain_losses(dtype: torch.dtype, autocast: bool) -> list[float]:
    """With transformers' model on this process's large card, and AdamW on fp32 masters."""
    model: Any = GPT2LMHeadModel.from_pretrained(MODEL_DIR, dtype=dtype, use_kernels=False)
    weights = list(model.cuda().parameters())
    masters = [each.detach().float() for each in weights]
    optimizer = torch.optim.AdamW(masters, lr=LR, fused=True)
    tokens = torch.tensor(window(), device="cuda")
    losses = []
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logits = model(tokens[None, :-1]).logits[0]
        loss = torch.nn.functional.cross_entropy(logits.float(), tokens[1:])
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data = master.to(dtype)
        losses.append(loss.item())
    return losses


def events_of_example(options: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=SCRATCH_DIR) as scratch:
        tokens_file = Path(scratch, "tokens.json")
        tokens_file.write_text(json.dumps(window()))
        command = [
            f"{GPT2_PROGRAM}_cuda",
            "--gpu",
            f"--config={MODEL_DIR / 'config.json'}",
            f"--weights={MODEL_DIR / 'model.safetensors'}",
            f"--tokens={tokens_file}",
            f"--spill-dir={scratch}",
            f"--steps={STEPS}",
            f"--lr={LR}",
            "--sample-tokens=0",
            *options,
        ]
        card = {"STAND_IN_CARD_MIB": str(CARD_MIB), "STAND_IN_PRINTS_WAITS": "1"}
        output = subprocess.check_output(command, env=os.environ | card, text=True)
    return [json.loads(line) for line in output.splitlines()]


class OnASmallCard(unittest.TestCase):
    def check(self, options: list[str], dtype: torch.dtype, tolerance: float) -> None:
        expected = plain_losses(dtype, autocast="--autocast" in options)
        events = events_of_example(options)
        losses = [event["loss"] for event in events if event["event"] == "step"]
        torch.testing.assert_close(losses, expected, rtol=0, atol=tolerance)
        self.assertGreater(expected[0] - expected[-1], 4 * tolerance)

        kinds = [event["event"] for event in events]
        self.assertIn("card wait", kinds)  # at the end, if not before
        last = max(i for i, kind in enumerate(kinds) if kind == "step")
        self.assertEqual(kinds[last - 1], "step", "the last step has freed, or waited for the card")
        down_bytes = events[kinds.index("finished")]["after_training"]["downloaded_bytes"]
        self.assertAlmostEqual(down_bytes / STEPS / PARAMETERS, dtype.itemsize, delta=0.01)

    def test_fp32(self) -> None:
        self.check(["--fp32"], torch.float32, 1e-4)

    # GPT-2's logits lie near -100, where bf16 values are 0.5 apart, and only sixteen are averaged.
    def test_bf16(self) -> None:
        self.check([], torch.bfloat16, 0.15)

    def test_autocast(self) -> None:
        self.check(["--fp32", "--autocast"], torch.float32, 0.15)


if __name__ == "__main__":
    unittest.main()
