"""Runs the manual's samples in Python, for the command and of settings, and follows its links."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import torch
import transformers

import spillway
from samples import FENCE, PAGES, ROOT, samples

hf: Any = transformers
BIN_DIR = Path(os.environ["BIN_DIR"])

# The drive tests are made short. A model of billions may not fit this machine, which is status 1.
SHELL = """set -e
spillway() {
  case $1 in
    bench) command spillway "$@" --size 16MiB ;;
    tune) command spillway "$@" --size 16MiB --seconds 1 ;;
    plan) command spillway "${@/#--measure/--rates=rates.json}" || (($? == 1)) ;;
    *) command spillway "$@" ;;
  esac
}
"""


def tiny_gpt2() -> Any:
    sizes: dict[str, Any] = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class Manual(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(dir=BIN_DIR.parent)))
        self.enterContext(contextlib.chdir(self.folder))
        for name in ("nvme", "nvme0", "nvme1"):
            (self.folder / name).mkdir()

    def here(self, text: str) -> str:
        return text.replace("/mnt", str(self.folder))

    def test_python_samples_run(self) -> None:
        tiny_gpt2().save_pretrained("openai-community/gpt2")
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(GLOO_SOCKET_IFNAME="lo")
        tokens = torch.arange(8)[None]
        trained = []
        for page, found in itertools.groupby(samples("python"), key=lambda sample: sample[0]):
            given: dict[str, Any] = {
                "spillway": spillway,
                "dist": torch.distributed,
                "Net": tiny_gpt2,
                "model": tiny_gpt2(),
                "batches": [{"input_ids": tokens, "labels": tokens}],
                "step": 100,
                "args": hf.TrainingArguments("out", max_steps=1, use_cpu=True, report_to="none"),
                "dataset": [{"input_ids": tokens[0], "labels": tokens[0]}],
            }
            for _, text in found:
                exec(compile(self.here(text), page.name, "exec"), given)
                if "optimizer" in given:
                    given["scheduler"] = torch.optim.lr_scheduler.StepLR(given["optimizer"], 9)
            trained.append(given["offload"].stats().steps)
        torch.distributed.destroy_process_group()
        self.assertIn(1, trained)
        self.assertIsNotNone(spillway.newest_checkpoint("run"))

    def test_commands_run(self) -> None:
        release = ROOT / "tests/compatibility/0.1"
        shutil.copy(release / "rates.json", ".")
        shutil.copytree(release / "checkpoint", "run/step-100")
        tiny_gpt2().save_pretrained("weights")
        trainer = Path("trainer")
        trainer.write_text(f'#!/bin/sh\nexec "{BIN_DIR}/planted_run" . none\n')
        trainer.chmod(0o755)
        variables = os.environ | {"PATH": f"{BIN_DIR}:{os.environ['PATH']}", "TMPDIR": "."}
        for page, text in samples("sh"):
            if not re.search(r"^spillway |\./trainer", text, re.MULTILINE):
                continue
            with self.subTest(page=page.name, text=text):
                command = ["bash", "-c", SHELL + self.here(text)]
                done = subprocess.run(command, env=variables, capture_output=True, check=False)
                self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("</html>", Path("report.html").read_text())

    def test_settings_load(self) -> None:
        ((_, text),) = samples("jsonc")
        Path("config.json").write_text(self.here(text))
        self.assertIn("host_budget", spillway.Offload("config.json").config())

    def test_links_lead_somewhere(self) -> None:
        for page in PAGES:
            prose = FENCE.sub("", page.read_text())
            for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
                with self.subTest(page=page.name, link=f"{name}#{anchor}"):
                    target = page.parent / name if name else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors_of(target))


if __name__ == "__main__":
    unittest.main()
