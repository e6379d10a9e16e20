"""The log of optimizer state, the update under backward, and saves that do not wait."""

import multiprocessing
import subprocess
import sys
import unittest
from pathlib import Path
from typing import Any

import torch

import spillway
from support import Net, OffloadTest, batch, make_net, train

# What is in here is never destroyed, so only the end of the process can finish its save.
HELD: list[object] = []


def save_and_return(folder: Path) -> None:
    offload = spillway.Offload(host_budget="2MiB", chunk_size="64KiB", spill_dirs=[folder])
    model = make_net()
    optimizer = spillway.AdamW(model.parameters(), offload=offload)
    HELD.extend((model, optimizer))
    train(model, optimizer, range(3))
    spillway.save_checkpoint(folder / "last", model, optimizer, wait=False)


class LoggedTest(OffloadTest):
    def run_with(self, **settings: Any) -> tuple[Net, spillway.AdamW]:
        small = {"host_budget": "640KiB", "chunk_size": "8KiB"}
        model = make_net(torch.bfloat16)
        return model, self.adamw(model, offload=self.make_offload(**small | settings))


class Log(LoggedTest):
    def test_it_saves_writes_and_changes_no_bit(self) -> None:
        for more in ({}, {"tile_size": "16KiB"}):
            runs = [self.run_with(log_length=length, **more) for length in (1, 4, "auto")]
            for model, optimizer in runs:
                train(model, optimizer, range(10))
            plain, logged, _ = (optimizer.offload.stats() for _, optimizer in runs)
            self.assertEqual((plain.log_length, logged.log_length), (1, 4))
            self.assertLess(logged.disk_written_bytes, 0.7 * plain.disk_written_bytes)
            for model, optimizer in runs[1:]:
                self.assert_same(model, runs[0][0])
                self.assert_equal(optimizer.state_dict()["state"], runs[0][1].state_dict()["state"])

    def test_a_length_that_is_no_count_is_refused(self) -> None:
        for length in (0, -1, 2.5, "long"):
            with self.assertRaisesRegex(ValueError, "log_length"):
                self.make_offload(log_length=length)


class UpdateAhead(LoggedTest):
    def test_it_follows_clipping_and_a_schedule_and_changes_no_bit(self) -> None:
        for more in ({}, {"tile_size": "16KiB"}):
            runs = [self.run_with(log_length=4, update_ahead=on, **more) for on in (False, True)]
            for model, optimizer in runs:
                optimizer.param_groups[0]["lr"] = 2e-5
                schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
                for step in range(12):
                    optimizer.zero_grad()
                    for part in range(2):
                        model(batch(2 * step + part)).backward()
                    optimizer.offload.synchronize()
                    self.assertGreater(optimizer.clip_grad_norm(0.01), 0.01)
                    optimizer.step()
                    schedule.step()
            self.assert_same(runs[1][0], runs[0][0])
            plain, ahead = (optimizer.offload.stats() for _, optimizer in runs)
            self.assertEqual((plain.guessed_steps, plain.ahead_elements), (0, 0))
            self.assertGreater(ahead.ahead_elements, ahead.updated_elements / 4)
            self.assertLess(ahead.wrong_guesses, ahead.guessed_steps / 2)
            self.assert_equal(runs[1][1].state_dict()["state"], runs[0][1].state_dict()["state"])


class SavesThatDoNotWait(LoggedTest):
    def test_each_part_is_saved_as_it_was_at_the_call(self) -> None:
        model, optimizer = self.run_with(log_length=4)
        train(model, optimizer, range(6))
        progress: dict[str, Any] = {"step": 6, "seen": torch.zeros(3)}
        saving = spillway.save_checkpoint(
            self.folder / "last", model, optimizer, progress=progress, wait=False
        )
        progress["seen"] += 1
        losses = train(model, optimizer, range(6, 10))
        saving.wait()
        self.assertTrue(saving.done())

        resumed, other = self.run_with()
        spillway.load_checkpoint(self.folder / "last", resumed, other, progress=progress)
        self.assert_equal(progress["seen"], torch.zeros(3))
        self.assertEqual(train(resumed, other, range(6, 10)), losses)
        self.assert_same(resumed, model)

    def test_a_wrong_call_is_refused_at_once(self) -> None:
        model, optimizer = self.run_with()
        train(model, optimizer, range(2))
        (self.folder / "file").write_text("in the way")
        with self.assertRaisesRegex(RuntimeError, "it is a file"):
            spillway.save_checkpoint(self.folder / "file", model, optimizer, wait=False)
        with self.assertRaisesRegex(TypeError, "True or False"):
            spillway.save_checkpoint(self.folder / "last", model, wait=model)  # type: ignore[arg-type]
        train(model, optimizer, [2])

    def test_a_process_finishes_it_before_it_ends(self) -> None:
        script = (
            "import sys, pathlib, log_test; log_test.save_and_return(pathlib.Path(sys.argv[1]))"
        )
        folders = [self.folder / name for name in ("script", "child")]
        for folder in folders:
            folder.mkdir()
        subprocess.run(
            [sys.executable, "-c", script, folders[0]], check=True, cwd=Path(__file__).parent
        )
        child = multiprocessing.get_context("forkserver").Process(
            target=save_and_return, args=folders[1:]
        )
        child.start()
        child.join()
        for folder in folders:
            self.assertEqual(spillway.newest_checkpoint(folder), folder / "last")


if __name__ == "__main__":
    unittest.main()
