"""Checkpoints and weights files."""

import copy
import os
import random
import resource
import subprocess
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

import spillway
from support import OffloadTest, make_net, train


class Checkpoints(OffloadTest):
    def start(self, seed: int) -> dict[str, Any]:
        model = make_net(torch.bfloat16, seed, dropout=0.1)
        random.seed(seed)
        np.random.seed(seed)
        optimizer = self.adamw(model)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
            "generator": torch.Generator().manual_seed(seed),
            "average": torch.zeros(1),
            "progress": {"steps": 0},
        }

    def advance(self, run: dict[str, Any], steps: int) -> None:
        for _ in range(steps):
            drawn = int(torch.randint(99, (), generator=run["generator"]))
            drawn += random.randrange(99) + np.random.randint(99)
            run["average"] += train(run["model"], run["optimizer"], [drawn])[0]
            run["scheduler"].step()
            run["progress"]["steps"] += 1

    def test_a_run_resumes_bit_identically_under_another_budget(self) -> None:
        run = self.start(0)
        self.advance(run, 2)
        spillway.save_checkpoint(self.folder / "step", **run)
        self.advance(run, 3)

        self.offload = self.make_offload(host_budget="32MiB")
        resumed = self.start(1)
        spillway.load_checkpoint(self.folder / "step", **resumed)
        self.advance(resumed, 3)
        self.assert_same(resumed["model"], run["model"])
        self.assert_equal(resumed["average"], run["average"])
        self.assertEqual(resumed["progress"], {"steps": 5})

    def test_a_damaged_one_changes_nothing_and_is_passed_over(self) -> None:
        run = self.start(0)
        for name in ("a", "b", "c"):
            self.advance(run, 1)
            spillway.save_checkpoint(self.folder / name, **run)
        spillway.keep_last_checkpoints(self.folder, 2)
        self.assertFalse((self.folder / "a").exists())
        file = self.folder / "c/optimizer.states.safetensors"
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

        self.advance(run, 1)
        before = copy.deepcopy(run["model"])
        with self.assertRaisesRegex(RuntimeError, "checksum"):
            spillway.load_checkpoint(self.folder / "c", **run)
        self.assert_same(run["model"], before)
        self.assertEqual((run["progress"]["steps"], run["scheduler"].last_epoch), (4, 4))
        self.assertEqual(spillway.newest_checkpoint(self.folder), self.folder / "b")

    def test_one_rescues_a_run_whose_drive_takes_no_writes(self) -> None:
        undisturbed = make_net()
        train(undisturbed, self.adamw(undisturbed, offload=self.make_offload()), range(6))
        model = make_net()
        optimizer = self.adamw(model)
        train(model, optimizer, range(2))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            with self.assertRaisesRegex(RuntimeError, "cannot spill"):
                train(model, optimizer, range(2, 6))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        spillway.save_checkpoint(self.folder / "other/rescued", model, optimizer)
        train(model, optimizer, range(self.offload.stats().steps, 6))
        self.assert_equal(list(model.parameters()), list(undisturbed.parameters()))

    def test_what_could_not_be_loaded_is_not_saved(self) -> None:
        wrong: list[tuple[Any, str]] = [
            (3, "put it in a dict"),
            ({"a": self}, "runs no code"),
        ]
        for part, advice in wrong:
            with self.assertRaisesRegex(TypeError, advice):
                spillway.save_checkpoint(self.folder / "step", part=part)
        self.assertIsNone(spillway.newest_checkpoint(self.folder))

    def test_a_run_goes_from_cpp_to_python_and_back(self) -> None:
        def in_cpp(source: str, target: str, first: int, end: int) -> None:
            program = Path(os.environ["BIN_DIR"]) / "other_language"
            arguments = [source, target, str(first), str(end)]
            subprocess.run([program, *arguments], cwd=self.folder, check=True)

        in_cpp("-", "straight", 0, 6)
        in_cpp("-", "first", 0, 2)
        model = nn.ModuleDict({"first": nn.Linear(8, 16), "second": nn.Linear(16, 8)}).bfloat16()
        optimizer = self.adamw(model)
        note = bytearray()
        spillway.load_checkpoint(self.folder / "first", model, optimizer, note=note)
        self.assertEqual(note, b"from C++")
        for _ in range(2):
            optimizer.zero_grad()
            x = torch.randn(4, 8).bfloat16()
            model["second"](model["first"](x).relu()).square().sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
        spillway.save_checkpoint(self.folder / "second", model, optimizer, note=note)
        in_cpp("second", "third", 4, 6)

        for name in ("model", "model.masters", "optimizer.states"):
            found, expected = (
                safetensors.torch.load_file(self.folder / run / f"{name}.safetensors")
                for run in ("third", "straight")
            )
            self.assert_equal(found, expected)


class Weights(OffloadTest):
    def test_they_go_out_in_shards_and_come_back(self) -> None:
        model = make_net()
        train(model, self.adamw(model), [0])
        spillway.save_safetensors(self.folder / "out", model, shard_size="256KiB")
        self.assertGreater(len(list(self.folder.glob("out/*.safetensors"))), 1)
        with self.offload.build(initialize=False):
            other = make_net(seed=1)
        report = spillway.load_safetensors(self.folder / "out", other)
        self.assertEqual(report, spillway.LoadReport([], []))
        self.assert_same(other, model)

    def test_names_are_mapped_and_missing_ones_listed(self) -> None:
        path = self.folder / "layer.safetensors"
        safetensors.torch.save_file({"old.weight": torch.eye(3), "extra": torch.ones(1)}, path)
        layer = nn.Linear(3, 3)
        with self.assertRaisesRegex(RuntimeError, "bias"):
            spillway.load_safetensors(path, layer, file_name_of="old.{}".format)
        report = spillway.load_safetensors(
            path, layer, file_name_of="old.{}".format, allow_missing=True
        )
        self.assertEqual(report, spillway.LoadReport(missing=["bias"], unused=["extra"]))
        self.assert_equal(layer.weight, torch.eye(3))

    def test_channels_last_weights_keep_their_values(self) -> None:
        layer: Any = nn.Conv2d(8, 16, 3)
        expected = copy.deepcopy(layer.state_dict())
        self.offload.manage(layer.to(memory_format=torch.channels_last))
        spillway.save_safetensors(self.folder / "conv.safetensors", layer)
        self.assert_equal(safetensors.torch.load_file(self.folder / "conv.safetensors"), expected)


if __name__ == "__main__":
    unittest.main()
