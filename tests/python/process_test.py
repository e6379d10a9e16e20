"""Threads, signals, exits and imports."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path

import spillway
from support import OffloadTest, make_net, train

TRAINER = """
import itertools, sys, threading, spillway, support
model = support.make_net()
offload = spillway.Offload(host_budget="2MiB", chunk_size="64KiB", spill_dirs=".", quiet=True)
optimizer = spillway.AdamW(model.parameters(), offload=offload)
support.train(model, optimizer, [0])
"""


class Process(OffloadTest):
    def start(
        self, code: str, *first_on_path: Path, stderr: int = subprocess.PIPE
    ) -> subprocess.Popen[str]:
        path = [*first_on_path, Path(__file__).parent, os.environ["PYTHONPATH"]]
        child = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.addCleanup(child.kill)
        return child

    def test_exits_with_work_in_flight_are_clean(self) -> None:
        endings = {
            "graph = model(support.batch(1)); lease = offload.lease(model.head.weight)\n"
            "lease.__enter__(); build = offload.build(); build.__enter__()": 0,
            "sys.exit(3)": 3,
        }
        for ending, status in endings.items():
            with self.subTest(ending):
                child = self.start(TRAINER + ending)
                self.assertEqual((child.communicate()[1], child.returncode), ("", status))
                self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_run_can_be_saved_after_ctrl_c(self) -> None:
        child = self.start(
            TRAINER
            + """
try:
    print("training", flush=True)
    support.train(model, optimizer, itertools.count())
finally:
    spillway.save_checkpoint("rescued", model, optimizer)
"""
        )
        assert child.stdout is not None
        self.assertEqual(child.stdout.readline(), "training\n")
        time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        self.assertRegex(child.communicate()[1], "KeyboardInterrupt\n$")
        self.assertEqual(child.returncode, -signal.SIGINT)
        self.assertEqual(spillway.newest_checkpoint(self.folder), self.folder / "rescued")

    def test_it_says_what_it_does_and_imports_no_framework(self) -> None:
        code = """
import sys, torch, spillway
offload = spillway.Offload(host_budget="16MiB", spill_dirs=".", log_length=1)
model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(10)])
optimizer = spillway.AdamW(model.parameters(), offload=offload)
for _ in range(4):
    before = offload.stats().disk_written_bytes
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    offload.synchronize()
print((offload.stats().disk_written_bytes - before) / 2**20)
print({"accelerate", "lightning", "transformers", "trl"} & sys.modules.keys())
spillway.save_checkpoint("saved", model)
spillway.load_checkpoint("saved", model)
"""
        terminal, its_end = os.openpty()
        child = self.start(code, stderr=its_end)
        os.close(its_end)
        shown = b""
        # Once the child has ended, a read fails.
        with contextlib.suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:
            while more := screen.read(4096):
                shown += more
        written_mib, imported = child.communicate()[0].splitlines()
        self.assertEqual(imported, "set()")
        text = shown.decode()
        self.assertRegex(text, "keeping up to 16 MiB of tensors in RAM, and spilling the rest to .")
        (forecast,) = re.findall(r"a step of AdamW will write about ([0-9.]+) MiB", text)
        self.assertAlmostEqual(float(forecast) / float(written_mib), 1, delta=0.15)
        self.assertRegex(text, r"writing model.safetensors: 50% of 40.* a checkpoint: 100% of 40")
        self.assertTrue(text.endswith("\r\x1b[K"))

    def test_a_library_that_is_imported_later_finds_tied_weights(self) -> None:
        code = """
from huggingface_hub import get_torch_storage_id as id_of
head, tied, other = model.head.weight, model.embedding.weight, next(model.blocks.parameters())
print(support.is_offloaded(head), id_of(head.detach()) == id_of(tied), id_of(head) == id_of(other))
"""
        self.assertEqual(self.start(TRAINER + code).communicate()[0], "True True False\n")

    def test_threads_that_begin_together_wrap_torch_once(self) -> None:
        code = """
import concurrent.futures, torch, spillway
original = torch.Tensor.tolist, torch.nn.Module.to, torch.optim.Adagrad.__init__
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda _: spillway.Offload(host_budget="2MiB", spill_dirs="."), range(8)))
wrapped = torch.Tensor.tolist, torch.nn.Module.to, torch.optim.Adagrad.__init__
print(tuple(each.__wrapped__ for each in wrapped) == original)
"""
        self.assertEqual(self.start(code).communicate()[0], "True\n")

    def test_another_torch_is_refused_at_import(self) -> None:
        package = self.folder / "spillway"
        shutil.copytree(Path(spillway.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
        with (package / "_build.py").open("a") as file:
            file.write('TORCH_VERSION = "2.11.99"\n')
        child = self.start("import spillway", self.folder)
        self.assertRegex(child.communicate()[1], "ImportError.*torch 2.11.99.*pip install")

    def test_waits_release_the_gil(self) -> None:
        model = make_net()
        optimizer = self.adamw(model)
        train(model, optimizer, [0])
        turns = [0]
        done = threading.Event()

        def count() -> None:
            while not done.wait(1e-5):
                turns[0] += 1

        # Then the other thread runs only when this one lets go.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        thread = threading.Thread(target=count)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(done.set)
        for wait in (self.offload.synchronize, self.offload.stats, optimizer.step):
            before = turns[0]
            deadline = time.monotonic() + 60
            while turns[0] == before and time.monotonic() < deadline:
                wait()
            self.assertGreater(turns[0], before, wait)

    def test_threads_train_side_by_side(self) -> None:
        self.offload = self.make_offload(host_budget="4MiB")
        models = [make_net() for _ in range(3)]
        train(models[0], self.adamw(models[0]), range(5))
        threads = [
            threading.Thread(target=train, args=(model, self.adamw(model), range(5)))
            for model in models[1:]
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            self.offload.memory_report()
            time.sleep(1e-3)
        for model in models[1:]:
            self.assert_same(model, models[0])


if __name__ == "__main__":
    unittest.main()
