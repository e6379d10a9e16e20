"""Runs the cases of scripts/gpu-check, and keeps their table up to date after each."""

import argparse
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from gpu_cases import CASES, Case
from gpu_runner import GRACE_SECONDS, FailedError, NotRunError, Runner

STAND_IN_SLOWNESS = 4


class Table:
    """A case counts as not run until it has a result."""

    def __init__(self, folder: Path, machine: str, cases: list[Case]) -> None:
        self.folder, self.machine, self.cases = folder, machine, cases
        self.results = {
            case.name: {"status": "not run", "text": "", "seconds": 0} for case in cases
        }
        folder.mkdir(parents=True, exist_ok=True)
        self.save()

    def row(self, case: Case) -> str:
        status, text = (str(self.results[case.name][key]) for key in ("status", "text"))
        result = text if status == "passed" else f"**{status}**" + (f": {text}" if text else "")
        return f"| `{case.name}` | {case.title} | {result.replace('|', '&#124;')} |"

    def markdown(self) -> str:
        head = [self.machine, "", "| Case | What | Result |", "|---|---|---|"]
        return "\n".join([*head, *map(self.row, self.cases), ""])

    def save(self) -> None:
        figures = json.dumps({"machine": self.machine, "cases": self.results}, indent=1)
        for name, text in (("results.md", self.markdown()), ("results.json", figures)):
            (self.folder / "partial").write_text(text, encoding="utf-8")
            (self.folder / "partial").replace(self.folder / name)

    def named(self, status: str) -> list[str]:
        return [name for name, result in self.results.items() if result["status"] == status]


def describe_machine(stand_in: bool) -> str:
    cpus = f"{len(os.sched_getaffinity(0))} CPUs and Linux {os.uname().release}"
    if stand_in:
        return f"A rehearsal on the stand-in for CUDA, whose figures mean nothing, with {cpus}."
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    cards = subprocess.check_output(query, text=True).replace(", ", " on driver ").splitlines()
    return f"{'; '.join(cards)}, with {cpus}."


def choose(patterns: list[str]) -> list[Case]:
    names = [case.name for case in CASES]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            sys.exit(f"error: there is no case {pattern!r}; choose from {', '.join(names)}")
    return [case for case in CASES if any(fnmatch.fnmatch(case.name, each) for each in patterns)]


def run_case(case: Case, runner: Runner) -> dict[str, object]:
    began = time.monotonic()
    runner.case_deadline = began + case.seconds * (STAND_IN_SLOWNESS if runner.stand_in else 1)
    try:
        text, runner.figures[case.name] = case.run(runner)
        status = "passed"
    except NotRunError as error:
        status, text = "not run", str(error)
    except FailedError as error:
        status, text = "FAILED", str(error)
    except Exception:  # what a program printed was not understood, and the other cases still run
        status, text = "FAILED", " ".join(traceback.format_exc().splitlines()[-3:])
    seconds = round(time.monotonic() - began)
    return {
        "status": status,
        "text": text,
        "seconds": seconds,
        "figures": runner.figures.get(case.name),
    }


def run_all(table: Table, args: argparse.Namespace) -> None:
    deadline = time.monotonic() + args.seconds - 2 * GRACE_SECONDS
    log = args.out / "log.txt"
    log.write_text("")
    with tempfile.TemporaryDirectory(prefix="spillway-gpu-check-", dir=args.spill_dir) as folder:
        runner = Runner(args.built, Path(folder).resolve(), log, args.stand_in, deadline)
        for case in table.cases:
            if time.monotonic() >= deadline:
                break
            table.results[case.name] = run_case(case, runner)
            table.save()
            print(table.row(case), file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", action="append", default=[])
    add("--spill-dir", type=Path, default=Path(os.environ.get("TMPDIR") or "/var/tmp"))
    add("--stand-in", action="store_true")
    add("--list", action="store_true")
    add("--targets", action="store_true", help="print what the cases need to have built")
    add("--out", type=Path)
    add("--built", type=Path, help="without it, the table is only begun")
    add("--seconds", type=int)
    args = parser.parse_args()
    cases = choose([name.strip() for each in args.only for name in each.split(",")] or ["*"])
    if not args.spill_dir.is_dir():
        sys.exit(
            f"error: {args.spill_dir} is not a folder; create it, or name another with --spill-dir"
        )
    if args.list:
        print(*(f"{case.name:22}{case.title}" for case in cases), sep="\n")
        return 0
    if args.targets:
        stand_in = ["torch_stand_in"] if args.stand_in else []
        print(*dict.fromkeys([case.target for case in cases] + stand_in), sep="\n")
        return 0

    table = Table(args.out, describe_machine(args.stand_in), cases)
    if args.built is None:
        return 0
    # Leaving in this way stops the case that is running, and removes its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    run_all(table, args)
    print(table.markdown())
    print(f"The table, the figures and the log are in {args.out}.")
    for status in ("FAILED", "not run"):
        if names := table.named(status):
            print(f"{status}: --only {','.join(names)}")
    return int(len(table.named("passed")) < len(cases))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
