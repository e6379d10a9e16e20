"""The check of the folders' rules finds each kind of breach."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Folders(unittest.TestCase):
    def findings(self, source: str, text: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            for path in (Path(scratch, source), Path(scratch, "docs/architecture.md")):
                path.parent.mkdir(parents=True)
            shutil.copy(ROOT / "docs/architecture.md", Path(scratch, "docs"))
            Path(scratch, source).write_text(text + "\n")
            command: list[str | Path] = [sys.executable, ROOT / "scripts/folders.py", scratch]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 1 if done.stderr else 0)
        return done.stderr

    def test_what_the_table_allows_passes(self) -> None:
        self.assertEqual(self.findings("tier/host/a.cc", '#include "io/queue.h"'), "")
        self.assertEqual(self.findings("tier/host/a.cc", '#include "tier/disk/mover.h"'), "")
        self.assertEqual(self.findings("libtorch/a.cc", '#include "spillway/engine.h"'), "")

    def test_each_breach_is_named_with_its_place(self) -> None:
        for source, text, fault in (
            ("io/a.cc", '#include "tier/host/chunk.h"', "io/ may not use tier/"),
            ("optim/a.h", '#include "io/queue.h"', "optim/ may not use io/"),
            ("tier/host/a.cc", '#include "spillway/store.h"', "tier/ may not use engine/"),
            ("libtorch/a.cc", '#include "engine/components.h"', "libtorch/ may not use engine/"),
            ("tier/host/a.cc", '#include "tier/device/device.h"', "comes before tier/device/"),
            ("engine/train/a.h", '#include "engine/components.h"', "comes before engine/"),
            ("engine/misc/a.cc", "", "not in the table"),
            ("engine/a.cc", '#include "tests/support/status.h"', "may not use tests/"),
            ("cli/a.cc", "#include <c10/core/Device.h>", "without LibTorch"),
            ("include/spillway/store.h", "#include <ATen/ATen.h>", "without LibTorch"),
            ("include/spillway/store.h", '#include "core/mutex.h"', "only a public one"),
            ("io/a.cc", '#include "../tier/host/chunk.h"', "by its folder"),
            ("tier/host/a.cc", "#include <cuda_runtime_api.h>", "cuda_*"),
            ("tier/host/a.cc", "#ifdef SPILLWAY_WITH_CUDA", "files that are linked"),
        ):
            with self.subTest(text):
                found = self.findings(source, text)
                self.assertIn(f"{source}:1: ", found)
                self.assertIn(fault, found)


if __name__ == "__main__":
    unittest.main()
