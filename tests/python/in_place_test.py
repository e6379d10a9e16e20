"""Weights that stay in the files that they were loaded from."""

import os
import shutil
import subprocess
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
from torch import nn

import spillway
from pretrained import TOKENS, PretrainedTest, hf, llama, loss_of
from support import is_offloaded, make_net, train


def overwrite_the_end(path: Path) -> None:
    with path.open("r+b") as file:
        file.seek(-(2**22), os.SEEK_END)
        file.write(bytes(2**22))


class InPlace(PretrainedTest):
    def setUp(self) -> None:
        super().setUp()
        self.path = self.saved(llama())
        self.file = self.path / "model.safetensors"

    def test_loading_reads_and_writes_no_weight_in_any_dtype(self) -> None:
        shards = self.saved(llama().bfloat16(), "shards", max_shard_size="1MB")
        links = self.folder / "snapshot"
        links.mkdir()
        for each in shards.iterdir():
            (links / each.name).symlink_to(Path("..") / shards.name / each.name)
            each.chmod(0o444)
        for path in (self.path, links):
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                with self.subTest(path=path.name, dtype=dtype):
                    self.offload = self.make_offload(thresholds={})
                    model = self.load(path, dtype=dtype)
                    self.assertEqual(self.offload.stats().disk_read_bytes, 0)
                    self.assert_equal(loss_of(model), loss_of(self.plain(path, dtype=dtype)))
                    stats = self.offload.stats()
                    self.assertEqual(stats.disk_written_bytes, 0)
                    self.assertLess(stats.disk.peak_bytes, stats.in_place_bytes / 10)

    def test_a_value_that_was_rounded_stays_rounded(self) -> None:
        model = self.load(self.path, dtype=torch.bfloat16).float()
        self.assert_same(model, self.plain(self.path, dtype=torch.bfloat16).float())

    def test_a_converted_model_is_still_in_place(self) -> None:
        model = self.load(self.path).bfloat16()
        self.assertEqual(self.offload.stats().disk_read_bytes, 0)
        self.assert_same(model, self.plain(self.path).bfloat16())

    def test_lora_reads_what_is_not_resident_twice_and_writes_none_of_it(self) -> None:
        path = self.saved(llama(layers=16), "deep")
        for recomputes in (False, True):
            with self.subTest(recomputes=recomputes):
                self.offload = self.make_offload(host_budget="8MiB")
                models = self.load(path), self.plain(path)
                losses = [self.train_lora(each, recomputes=recomputes) for each in models]
                torch.testing.assert_close(*losses)
                size = sum(each.nbytes for each in models[1].parameters())
                self.assertLess(self.step_read_bytes, 2 * (size - 6 * 2**20))
                self.assertLess(self.offload.stats().disk_written_bytes, size / 20)

    def test_generation_reads_what_is_not_resident_once_a_token(self) -> None:
        path = self.saved(llama(layers=16), "deep")
        self.offload = self.make_offload(host_budget="8MiB")
        model, plain = self.load(path), self.plain(path)
        options: dict[str, Any] = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
        model.generate(TOKENS, **options)
        before = self.offload.stats()
        self.assert_equal(model.generate(TOKENS, **options), plain.generate(TOKENS, **options))
        after = self.offload.stats()
        read = after.disk_read_bytes - before.disk_read_bytes
        self.assertLess(read / 8, sum(each.nbytes for each in plain.parameters()) - 6 * 2**20)
        self.assertLess(after.demand_read_bytes - before.demand_read_bytes, read / 10)

    def test_a_trained_weight_moves_at_its_first_update_with_the_same_bits(self) -> None:
        for dtype in (torch.float32, torch.bfloat16):
            self.offload = self.make_offload()
            models = self.load(self.path, dtype=dtype), self.plain(self.path, dtype=dtype)
            for model in models:
                optimizer = self.adamw(model)
                for _ in range(4):
                    loss_of(model).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            self.assert_same(*models)
            self.assertEqual(self.offload.stats().in_place_bytes, 0)

    def test_training_is_refused_at_once_if_the_weights_would_not_fit_the_drive(self) -> None:
        size = self.file.stat().st_size
        self.offload = self.make_offload(disk_budget=int(3.5 * size))
        model = self.load(self.path)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "disk_budget"):
            self.adamw(model)
        self.assertGreater(self.offload.stats().in_place_bytes, 0.9 * size)
        self.assert_equal(loss_of(model), loss_of(self.plain(self.path)))

    def test_a_source_may_be_replaced_moved_or_deleted(self) -> None:
        expected = loss_of(self.plain(self.path))
        other = self.saved(llama(seed=1), "other") / self.file.name
        changes: dict[str, Callable[[Path], object]] = {
            "replaced": lambda file: Path(shutil.copy(other, self.folder / "new")).replace(file),
            "moved": lambda file: file.rename(self.folder / "moved"),
            "deleted": lambda file: shutil.rmtree(file.parent),
            "protected": lambda file: file.chmod(0o400),
            "linked": (self.folder / "link").hardlink_to,
            "given its own mode": lambda file: file.chmod(file.stat().st_mode),
            "moved and back": lambda file: file.rename(self.folder / "away").rename(file),
            "emptied": lambda file: file.write_bytes(b""),
            "copied over": lambda file: shutil.copy(other, file),
        }
        for what, change in changes.items():
            with self.subTest(what):
                path = Path(shutil.copytree(self.path, self.folder / what.upper()))
                model = self.load(path)
                change(path / self.file.name)
                self.assert_equal(loss_of(model.double().float()), expected)

    def test_a_source_that_changes_is_named_whether_or_not_it_has_been_read(self) -> None:
        def hidden(file: Path) -> None:
            before = file.stat()
            overwrite_the_end(file)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

        def cut(file: Path) -> None:
            os.truncate(file, 2**20)

        def hidden_behind_a_new_mode(file: Path) -> None:
            hidden(file)
            file.chmod(0o400)

        changes = [overwrite_the_end, hidden, hidden_behind_a_new_mode, cut]
        for index, change in enumerate(2 * changes):
            with self.subTest(index):
                self.offload = self.make_offload()
                path = Path(shutil.copytree(self.path, self.folder / str(index)))
                model = self.load(path)
                if index >= len(changes):
                    loss_of(model)
                change(path / self.file.name)
                named = f"{path / self.file.name}.*changed"
                self.assertRaisesRegex(RuntimeError, named, loss_of, model)
                self.assertRaisesRegex(RuntimeError, named, model.save_pretrained, path / "out")

    def test_a_changed_source_can_be_loaded_again_beside_the_old_model(self) -> None:
        self.offload = self.make_offload(host_budget="16MiB", chunk_size="512KiB")
        old = self.load(self.path)
        other = self.saved(llama(seed=1), "other") / self.file.name
        subprocess.run(["cp", other, self.file], check=True)
        self.assert_same(self.load(self.path), llama(seed=1))
        self.assertRaisesRegex(RuntimeError, "changed", loss_of, old)

    def test_small_tensors_share_chunks_and_descriptors(self) -> None:
        file = self.folder / "small.safetensors"
        model = nn.ParameterDict({f"w{i}": torch.zeros(256) for i in range(200)})
        safetensors.torch.save_file({name: torch.ones(256) for name in model}, file)
        self.adamw(model)
        spillway.load_safetensors(file, model)
        self.assertEqual(sum(each.sum().item() for each in model.values()), 200 * 256)
        self.assertLess(self.offload.stats().host.used_bytes, 2**19)

        descriptors, kept = len(list(Path("/proc/self/fd").iterdir())), []
        with self.offload.build():
            for name in model:
                with safetensors.safe_open(file, "pt") as opened:
                    kept.append(opened.get_tensor(name))
            joined = torch.cat([torch.tensor([]), kept[0].view(2, -1)], dim=1)
        self.assertLessEqual(len(list(Path("/proc/self/fd").iterdir())), descriptors + 1)
        self.assert_equal(joined, torch.ones(2, 128))

    def test_saving_over_the_source(self) -> None:
        plain = self.plain(self.path)
        for save in (
            lambda model: model.save_pretrained(self.path),
            lambda model: spillway.save_safetensors(self.path, model),
            lambda model: self.file.write_bytes(safetensors.torch.save(model.state_dict())),
            lambda model: safetensors.torch.save_file(
                model.state_dict(), self.file, {"format": "pt", "author": "a test"}
            ),
        ):
            model = self.load(self.path)
            with torch.no_grad():
                for each in (model, plain):
                    each.lm_head.weight.mul_(2)
            save(model)
            self.assert_same(model, plain)
            self.assert_same(self.plain(self.path), plain)

    def test_load_safetensors_before_or_after_the_optimizer(self) -> None:
        file = self.folder / "net.safetensors"
        spillway.save_safetensors(file, make_net(torch.bfloat16, seed=1))
        expected = make_net(torch.bfloat16, seed=1)
        losses = train(expected, self.adamw(expected, offload=self.make_offload()), range(3))
        for before in (True, False):
            self.offload = self.make_offload(host_budget="256KiB", chunk_size="8KiB")
            with self.offload.build(initialize=False):
                model = make_net(torch.bfloat16)
            optimizer = self.adamw(model) if before else None
            written = self.offload.stats().disk_written_bytes
            spillway.load_safetensors(file, model)
            self.assertEqual(self.offload.stats().disk_read_bytes, 0)
            self.assertLessEqual(self.offload.stats().disk_written_bytes, written)
            self.assertEqual(train(model, optimizer or self.adamw(model), range(3)), losses)
            self.assert_same(model, expected)

    def test_a_state_dict_from_a_file_loads_in_place_within_a_build(self) -> None:
        file = self.folder / "layers.safetensors"
        plain = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
        safetensors.torch.save_file(plain.state_dict(), file)
        with self.offload.build(initialize=False):
            model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
            model.load_state_dict(safetensors.torch.load_file(file))
            with safetensors.safe_open(file, "pt") as opened:
                part = opened.get_slice("1.weight")[3:5]
        self.assertEqual(self.offload.stats().disk_written_bytes, 0)
        self.assert_same(model, plain)
        self.assert_equal(part, plain.state_dict()["1.weight"][3:5])
        self.assertFalse(any(map(is_offloaded, safetensors.torch.load_file(file).values())))

    def test_a_checkpoint_and_a_merged_adapter_have_the_base(self) -> None:
        models = []
        for base in (self.load(self.path), self.plain(self.path)):
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
            models.append(peft.get_peft_model(base, config))
        saving = spillway.save_checkpoint(self.folder / "run", models[0], wait=False)
        merged: list[Any] = [each.merge_and_unload() for each in models]
        saving.wait()
        self.assert_same(*merged)
        again = peft.get_peft_model(llama(seed=1), peft.LoraConfig(target_modules=["q_proj"]))
        spillway.load_checkpoint(self.folder / "run", again)
        self.assert_same(again.unload(), hf.AutoModelForCausalLM.from_pretrained(self.path))


if __name__ == "__main__":
    unittest.main()
