"""Runs the `spillway` command as a user would. ctest sets BIN_DIR."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

BIN_DIR = Path(os.environ["BIN_DIR"])
SPILLWAY = BIN_DIR / "spillway"
VERSION_1 = Path(__file__).resolve().parents[1] / "engine/checkpoints_v1"
FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130


class CommandTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(dir=BIN_DIR.parent)))
        self.environment = {**os.environ, "TMPDIR": str(self.folder)}
        self.program: list[str | Path] = [SPILLWAY]

    def call(self, *arguments: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [*self.program, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
            cwd=self.folder,
            env=self.environment,
        )
        self.assertEqual(done.returncode, status, f"{arguments}: {done.stdout}{done.stderr}")
        return done

    def json(self, *arguments: str | Path, status: int = 0) -> Any:
        return json.loads(self.call(*arguments, "--json", status=status).stdout)

    def refusal(self, *arguments: str | Path) -> str:
        """The message for a wrong call, which is the same with --json."""
        message: str = self.json(*arguments, status=WRONG_CALL)["error"]
        self.assertIn(message, self.call(*arguments, status=WRONG_CALL).stderr)
        return message

    def write_safetensors(self, name: str, header: dict[str, Any], data_bytes: int) -> Path:
        text = json.dumps(header).encode()
        with (self.folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + data_bytes)
        return self.folder / name
