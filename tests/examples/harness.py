"""What the Python tests of the examples share. ctest sets their environment."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NoReturn

GPT2_EXAMPLE = Path(__file__).resolve().parents[2] / "examples/gpt2"
GPT2_PROGRAM = os.environ["GPT2_FINETUNE"]
SCRATCH_DIR = os.environ["SPILLWAY_SCRATCH_DIR"]
SKIP_RETURN_CODE = 77


def skip(reason: str) -> NoReturn:
    print(f"Skipped: {reason}")
    sys.exit(SKIP_RETURN_CODE)


def skip_without(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            skip(f"{sys.executable} cannot import {module}")
