"""A script that uses what is new in version 0.2 of the command, on files which that version made.

command_program_2.py SPILLWAY FOLDER    works in that folder
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PROGRAM, FOLDER = sys.argv[1:]


def call(*arguments: str | Path) -> Any:
    command = [PROGRAM, *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=FOLDER, capture_output=True, check=True).stdout)


def read_bytes(*more: str) -> Any:
    sizes = "--params=1B", "--host-budget=1GiB", "--disk-budget=1TB", "--accumulate=8"
    stored = "--config", HERE / "config.json", "--rates", HERE / "rates.json"
    return call("plan", "--dir=.", *sizes, *stored, *more)["disk_read_bytes"]


assert read_bytes("--interleave", "--activations=16MiB") < read_bytes()
parts = call("checkpoint", "inspect", HERE / "checkpoint")["parts"]
assert {"model", "sgd", "adam"} <= set(parts)
call("checkpoint", "verify", HERE / "checkpoint")
assert call("report", HERE / "trace.json", "-o", "report.html")["end_seconds"] > 0
