"""Real processes that share a model over Gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import unittest
from pathlib import Path

import safetensors.torch
import torch

import spillway
from support import OffloadTest

WORKER = Path(__file__).with_name("ranks_worker.py")
BIN_DIR = Path(os.environ["BIN_DIR"])
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
TIMEOUT_SECONDS = 240


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class RanksTest(OffloadTest):
    def call(self, *command: object) -> str:
        result = subprocess.run(
            [str(word) for word in command],
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def torchrun(self, ranks: int, *command: object) -> str:
        options = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *options]
        return self.call(*launcher, f"--nproc-per-node={ranks}", *command)

    def errors_of_survivor(self, *arguments: object) -> str:
        """torchrun would stop the survivor by itself, so this starts the two without it."""
        place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        survivor, victim = (
            self.enterContext(
                subprocess.Popen(
                    [sys.executable, WORKER, *map(str, arguments)],
                    env=ENVIRONMENT | place | {"RANK": str(rank)},
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
            for rank in range(2)
        )
        self.addCleanup(victim.kill)
        self.addCleanup(survivor.kill)
        errors = survivor.communicate(timeout=TIMEOUT_SECONDS)[1]
        self.assertEqual(survivor.returncode, 1, errors)
        return errors


class Ranks(RanksTest):
    def test_they_match_one_process_and_resume_on_any_number(self) -> None:
        for ranks in (2, 3, 1, 4):
            self.torchrun(ranks, WORKER, "train", self.folder)
        command = [BIN_DIR / "spillway", "checkpoint"]
        found = json.loads(self.call(*command, "inspect", self.folder / "last", "--json"))
        self.assertEqual(found["ranks"], 4)
        sizes = [each["bytes"] for each in found["files"] if "states" in each["name"]]
        self.assertEqual(len(sizes), 4)
        self.assertLess(max(sizes) * 4 / sum(sizes), 1.05)
        self.call(*command, "export", self.folder / "last", "-o", self.folder / "x.safetensors")
        self.assert_equal(
            safetensors.torch.load_file(self.folder / "x.safetensors"),
            safetensors.torch.load_file(self.folder / "export.safetensors"),
        )

    def test_plans_state_dicts_writes_and_hooks(self) -> None:
        self.torchrun(2, WORKER, "everyday", self.folder)

    def test_interleaved_micro_batches_gather_each_weight_once_a_pass(self) -> None:
        self.torchrun(2, WORKER, "interleave", self.folder)

    def test_they_never_differ_in_silence(self) -> None:
        self.torchrun(2, WORKER.with_name("ranks_agreement_worker.py"))

    def test_a_dead_rank_is_an_error_and_the_checkpoint_stays_whole(self) -> None:
        errors = self.errors_of_survivor("die", self.folder)
        self.assertIn("another rank has died", errors)
        self.assertEqual(spillway.newest_checkpoint(self.folder), self.folder / "last")

    def test_a_frozen_rank_is_an_error_within_the_timeout(self) -> None:
        errors = self.errors_of_survivor("freeze", self.folder, "--timeout=15")
        self.assertRegex(errors, "spillway: .*Timed out")
        self.assertEqual(spillway.newest_checkpoint(self.folder), self.folder / "last")

    def test_the_examples_run_sharded(self) -> None:
        for name in ("text_autoencoder", "wide_linear"):
            options = ["--sharded", "--small", "--size=4", f"--spill-dir={self.folder}"]
            printed = self.torchrun(2, "--no-python", BIN_DIR / name, *options)
            figures = json.loads(printed.splitlines()[-1])
            self.assertTrue(figures["plan"]["fits"])
            self.assertGreater(figures["sent_bytes"], figures["parameters"])
            self.assertGreater(figures["steps"][-1]["loss"], 0)

    def test_wrong_groups_are_refused(self) -> None:
        with self.assertRaisesRegex(TypeError, "process_group is a str"):
            self.make_offload(process_group="world")
        alone = subprocess.run(
            [BIN_DIR / "wide_linear", "--sharded"], capture_output=True, text=True, check=False
        )
        self.assertIn("WORLD_SIZE is not set; start the program with torchrun", alone.stderr)


@unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
class OnGpus(RanksTest):
    def test_they_match_one_process_and_resume_on_one(self) -> None:
        for ranks in (2, 1):
            self.torchrun(ranks, WORKER, "train", self.folder, "--gpu")


if __name__ == "__main__":
    unittest.main()
