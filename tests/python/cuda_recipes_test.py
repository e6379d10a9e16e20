"""Whole recipes on a card smaller than their weights, beside plain PyTorch on a large one."""

import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from typing import ClassVar

import torch

import card
import gpu_recipes
import spillway
from card import MIB
from gpu_recipes import MICRO_BATCHES
from support import is_offloaded

STEPS = 4
CARD_BYTES = 64 * MIB
JOBS = list(itertools.product(gpu_recipes.RECIPES, gpu_recipes.PRECISIONS))
# Tiles sum a product in another order, and 16-bit results magnify that.
TOLERANCES = {"fp32": 2e-5, "bf16": 2e-3, "autocast": 2e-3}


def plain_losses(folder: Path) -> list[list[float]]:
    found: list[list[float]] = []
    for recipe, precision in JOBS:
        found.append([])
        job = gpu_recipes.Job(recipe, precision, "resident", "small", STEPS, folder)
        gpu_recipes.train(job, None, found[-1].append)
    return found


class Recipes(unittest.TestCase):
    folder: ClassVar[Path]
    expected: ClassVar[dict[tuple[str, str], list[float]]]

    @classmethod
    def setUpClass(cls) -> None:
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("SCRATCH_DIR"))
        cls.folder = Path(cls.enterClassContext(scratch))
        command = [sys.executable, "-Wignore", __file__, "--plain", str(cls.folder)]
        printed = subprocess.check_output(command, env=os.environ | {"STAND_IN_CARD_MIB": "4096"})
        cls.expected = dict(zip(JOBS, json.loads(printed.splitlines()[-1]), strict=True))

    def check(self, recipe: str, precision: str) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        # A real card cannot be made that small, so there a limit takes its place.
        small = torch.cuda.mem_get_info()[1] == CARD_BYTES
        limit = None if small else card.used_bytes() + CARD_BYTES
        offload = spillway.Offload(spill_dirs=[self.folder], device_limit=limit)
        losses: list[float] = []
        counts: list[Counter[str]] = []

        def after_step(loss: float) -> None:
            losses.append(loss)
            counts.append(card.counts(offload))

        job = gpu_recipes.Job(recipe, precision, "spillway", "small", STEPS, self.folder)
        weights = list(gpu_recipes.train(job, offload, after_step).parameters())
        expected = self.expected[recipe, precision]
        torch.testing.assert_close(losses, expected, rtol=TOLERANCES[precision], atol=0)
        self.assertGreater(1 - expected[-1] / expected[0], 5 * TOLERANCES[precision])
        self.assertTrue(all(each.is_cuda and is_offloaded(each) for each in weights))
        self.assertEqual(card.violations(), "")

        weight_bytes = sum(each.nbytes for each in weights)
        gradient_bytes = sum(each.nbytes for each in weights if each.requires_grad)
        self.assertGreater(weight_bytes, CARD_BYTES)
        done = counts[-1] - counts[-2]
        self.assertEqual((done["freed_bytes"], done["card_waits"]), (0, 0))
        # Of an embedding that is tiled and tied to nothing, only the used rows come down.
        gradient_bytes -= weights[0].nbytes if recipe == "lstm" else 0
        self.assertAlmostEqual(done["down_bytes"] / gradient_bytes, MICRO_BATCHES, delta=0.01)
        # Each pass brings up what the one before it has not left on the card.
        passes, resident_bytes = 2 * MICRO_BATCHES, CARD_BYTES / 4
        self.assertLess(done["up_bytes"], passes * weight_bytes - (passes - 1) * resident_bytes)

    def test_each_has_plain_pytorchs_losses_and_a_steady_step(self) -> None:
        for recipe, precision in JOBS:
            with self.subTest(recipe=recipe, precision=precision):
                self.check(recipe, precision)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        print(json.dumps(plain_losses(Path(sys.argv[2]))))
    else:
        unittest.main()
