"""A script written against version 0.1 of the command, on files which that version made.

command_program.py SPILLWAY FOLDER    works in that folder
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PROGRAM, FOLDER = sys.argv[1:]


def call(arguments: str, keys: str, status: int = 0) -> Any:
    words = [word.format(here=HERE) for word in shlex.split(arguments)]
    done = subprocess.run([PROGRAM, *words, "--json"], cwd=FOLDER, capture_output=True, check=False)
    assert done.returncode == status, done
    found = json.loads(done.stdout)
    assert set(keys.split()) <= found.keys(), found
    return found


checks = call("doctor --dir .", "checks")["checks"]
assert {"name", "verdict", "finding", "remedy"} <= checks[0].keys()
call("bench --dir . --size 16MiB --set threads=1", "rates bottleneck most_bytes_written")
call("tune --dir . --size 16MiB --seconds 1 --output tuned.json", "config speed_ratio")

plan = call(
    "plan --params 7B --dtype bf16 --config {here}/config.json --dir . --host-budget 16GiB"
    " --device-budget 8GiB --disk-budget 1TB --state compact --accumulate 2"
    " --rates {here}/rates.json --pass-seconds 2.5",
    "fits problem parameters ranks host_budget roles device_bytes spill_bytes free_disk_bytes"
    " host_budget_for_no_spilling checkpoint_bytes room_for_checkpoints disk_read_bytes"
    " disk_written_bytes sent_bytes step_seconds pass_seconds terabytes_written_per_day notes",
)
assert plan["roles"]["parameter"]["bytes"] == 2 * plan["parameters"] == 2 * 7e9
call(
    "plan --params 1T --ranks 8 --disk-budget 1GB --tokens 4096 --tflops 100 --disk-rate 3GB/s"
    " --adam-rate 1B --link-rate 25GB/s --network-rate 12GB/s",
    "fits problem",
    status=1,
)
call("plan --params none", "error", status=2)

saved = call("checkpoint inspect {here}/checkpoint --tensors", "saved_at parts ranks files bytes")
assert {"model", "optimizer"} <= set(saved["parts"])
call("checkpoint verify {here}/checkpoint", "")
call("checkpoint export {here}/checkpoint -o weights --part model --dtype fp32 --shard-size 1G", "")
assert call("plan --model weights --dir .", "fits")["parameters"] == 49 * 48 + 49

report = call(
    "report {here}/trace.json -o report.html",
    "begin_seconds end_seconds steady_steps waiting_share waiting_seconds busy_share stalls advice"
    " dropped_events output",
)
assert {"disk", "host", "update", "device", "rank"} <= report["waiting_seconds"].keys()
assert report["stalls"][0]["seconds"] > 0
