"""Runs the demo as a user with no hub in reach would, on a tiny model."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from harness import GPT2_EXAMPLE, GPT2_PROGRAM, SCRATCH_DIR, skip_without


class OfflineDemo(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(dir=SCRATCH_DIR)))
        self.spill_dir = self.scratch / "spill"
        self.spill_dir.mkdir()

    def demo(self, *options: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, str(GPT2_EXAMPLE / "demo.py"), f"--program={GPT2_PROGRAM}"]
        command += ["--offline-shape", "4", "2", f"--spill-dir={self.spill_dir}", *options]
        no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(self.scratch / "empty-cache")}
        return subprocess.run(
            command, env=os.environ | no_hub, capture_output=True, text=True, check=False
        )

    def assert_refused(self, result: subprocess.CompletedProcess[str], message: str) -> None:
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stderr, message)
        self.assertNotIn("Traceback", result.stderr)

    def test_learns_from_random_weights_with_its_state_on_disk(self) -> None:
        # The model's 0.96M parameters have 13 MiB of state and gradients.
        result = self.demo("--steps=12", "--budget-mib=4")

        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("random weights", result.stdout)
        steps = re.findall(r"^step +(\d+)", result.stdout, re.MULTILINE)
        self.assertEqual(steps, [str(step) for step in range(1, 13)])
        before, after = map(float, re.findall(r"the text is (\d+\.\d+)", result.stdout))
        self.assertAlmostEqual(before, 5.545, delta=0.2, msg="a guess among 256 costs ln 256")
        self.assertLess(after, before - 0.5)
        written_mib = re.findall(r"([\d.]+) MiB written a step", result.stdout)
        self.assertGreater(float(written_mib[0]), 4)
        self.assertEqual(list(self.spill_dir.iterdir()), [])

    def test_names_what_is_wrong_with_a_text(self) -> None:
        cases = {
            "cannot read .*text.txt": None,
            "text.txt is empty": b" \n",
            "text.txt is too short: 5 tokens": b"Hello",
            "text.txt is not UTF-8 at byte 3": b"caf\xe9 au lait" * 10,
        }
        for message, content in cases.items():
            with self.subTest(message):
                text = self.scratch / "text.txt"
                if content is not None:
                    text.write_bytes(content)
                self.assert_refused(self.demo(f"--text={text}"), message)

    def test_passes_on_the_trainers_refusal_of_a_budget(self) -> None:
        # No address space holds a pebibyte. A small budget is no mistake, since weights are tiled.
        result = self.demo(f"--budget-mib={2**30}", "--steps=1")
        self.assert_refused(result, "error: .*budget")


if __name__ == "__main__":
    skip_without("huggingface_hub", "tokenizers")
    unittest.main()
