"""Runs the programs of scripts/gpu-check, each within the time that is left."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
GRACE_SECONDS = 3
# The card has the size of an H100.
# Its kernels run on the CPU, where OpenMP's spinning makes them crawl if the machine is busy.
STAND_IN = {"STAND_IN_CARDS": "1", "STAND_IN_CARD_MIB": "81559", "OMP_WAIT_POLICY": "passive"}


class FailedError(Exception):
    pass


class NotRunError(Exception):
    pass


@dataclass
class Runner:
    built: Path
    folder: Path
    log: Path
    stand_in: bool
    deadline: float
    case_deadline: float = 0
    figures: dict[str, Any] = field(default_factory=dict)  # by case

    def program(self, name: str) -> Path:
        if not (path := self.built / "bin" / name).exists():
            raise NotRunError(f"{name} cannot be built here")
        return path

    def environment(self) -> dict[str, str]:
        paths = [self.built / "python", ROOT / "bench", os.environ.get("PYTHONPATH", "")]
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "HF_HUB_OFFLINE": "1",
            "SCRATCH_DIR": str(self.folder),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        if not self.stand_in:
            return variables
        names = ("libcuda.so.1", "libnvidia-ml.so.1", "libtorch_stand_in.so")
        preloaded = ":".join(str(self.built / "stand_in" / name) for name in names)
        return variables | STAND_IN | {"LD_PRELOAD": preloaded}

    def run(self, *command: object, variables: Mapping[str, str] | None = None) -> str:
        """Returns its standard output. That and its errors also go to the log."""
        words = [str(word) for word in command]
        with self.log.open("a+", errors="replace") as log, tempfile.TemporaryFile() as output:
            print("==>", *words, file=log, flush=True)
            start = log.tell()
            process = subprocess.Popen(
                words,
                env=self.environment() | dict(variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )
            try:
                in_time = self._wait(process)
            finally:
                _stop(process)
            output.seek(0)
            printed = output.read().decode(errors="replace")
            print(printed, file=log, flush=True)
            log.seek(start)
            everything = log.read()
        if not in_time and self.deadline <= self.case_deadline:
            raise NotRunError("the deadline cut it off")
        if not in_time:
            raise FailedError("it took too long, and was stopped")
        if process.returncode != 0:
            raise FailedError(f"exit status {process.returncode}: {_cause(everything)}")
        return printed

    def _wait(self, process: "subprocess.Popen[bytes]") -> bool:
        try:
            process.wait(min(self.deadline, self.case_deadline) - time.monotonic())
        except subprocess.TimeoutExpired:
            return False
        return True


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """SIGABRT makes Python print where its threads are, and torchrun stops its ranks on SIGTERM."""
    first = signal.SIGTERM if "torch.distributed.run" in str(process.args) else signal.SIGABRT
    for how in (first, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, how)
            process.wait(GRACE_SECONDS)


def _cause(output: str) -> str:
    """The lines that name a failed test or an error, or else the last."""
    named = re.findall(
        r"^(?:\[  FAILED  \] \S+\.|FAIL: |ERROR: |.*\b\w*[Ee]rror: ).*", output, re.M
    )
    return "; ".join(list(dict.fromkeys(named))[:3] or output.strip().splitlines()[-1:])[:400]
