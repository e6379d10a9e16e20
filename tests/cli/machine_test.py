"""The conventions of the command, and doctor, bench and tune."""

import json
import os
import pty
import signal
import subprocess
import unittest
from pathlib import Path
from typing import Any

from command import BIN_DIR, FAILED, INTERRUPTED, SPILLWAY, WRONG_CALL, CommandTest

SUBCOMMANDS = ("doctor", "bench", "tune", "plan", "report")
CHECKPOINT = ("checkpoint inspect", "checkpoint verify", "checkpoint export")


class Conventions(CommandTest):
    def test_each_help_has_an_example_of_itself(self) -> None:
        for name in (*SUBCOMMANDS, *CHECKPOINT):
            text = self.call(*name.split(), "--help").stdout
            self.assertIn(f"Example:\n  spillway {name} ", text)
            self.assertIn("--json", text)
            self.assertIn("--help", self.refusal(*name.split(), "--no-such-flag"))

    def test_a_wrong_call_is_named(self) -> None:
        self.assertIn("doctor", self.call(status=WRONG_CALL).stderr)
        self.assertIn("verify", self.call("checkpoint", status=WRONG_CALL).stderr)
        self.assertIn("bnech", self.refusal("bnech"))
        self.assertIn("does not exist", self.refusal("bench", "--dir", "absent"))
        self.assertIn("'2 cups' is not a size", self.refusal("bench", "--size", "2 cups"))
        self.assertIn("did you mean 'threads'", self.refusal("bench", "--set", "treads=1"))
        self.assertIn("cannot write", self.refusal("tune", "-o", "absent/config.json"))

    def test_it_does_not_need_libtorch(self) -> None:
        libraries = subprocess.run(["ldd", SPILLWAY], capture_output=True, text=True, check=True)
        self.assertNotIn("torch", libraries.stdout)


class Doctor(CommandTest):
    def checks(self, *arguments: str | Path, status: int = 0) -> dict[str, Any]:
        found = self.json("doctor", *arguments, status=status)["checks"]
        for check in found:
            self.assertTrue(check["verdict"] == "ok" or check["remedy"], check)
        return {check["name"].split(" /")[0]: check for check in found}

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def test_a_folder_in_ram_or_nowhere_is_an_error(self) -> None:
        self.assertIn(
            "in RAM", self.checks("--dir", "/dev/shm", status=FAILED)["folder"]["finding"]
        )
        absent = self.checks("--dir", self.folder / "absent", status=FAILED)["folder"]
        self.assertIn("create it", absent["remedy"])

    def test_it_reads_the_kind_of_drive_huge_pages_and_the_cgroup(self) -> None:
        device = self.folder.stat().st_dev
        numbers = f"{os.major(device)}:{os.minor(device)}"
        cgroup = "2 1 0:9999 / /cg rw - cgroup2 none rw\n"
        self.write("proc/self/mountinfo", f"1 0 {numbers} / / rw - nfs4 server:/ rw\n{cgroup}")
        self.write("proc/self/cgroup", "0::/\n")
        self.write("cg/memory.max", f"{2**30}\n")
        self.write("cg/cpu.max", "100000 100000\n")
        self.write("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]\n")
        checks = self.checks("--root", self.folder, "--host-budget", "1.5GiB")
        self.assertIn("network", checks["folder"]["finding"])
        self.assertIn("echo madvise", checks["huge pages"]["remedy"])
        self.assertIn("1 GiB, which is the cgroup's limit", checks["memory"]["finding"])
        self.assertEqual([checks[name]["verdict"] for name in ("memory", "CPUs")], ["warning"] * 2)
        self.assertLessEqual({"io_uring", "O_DIRECT", "SIMD", "GPU"}, checks.keys())

        self.write("proc/self/mountinfo", f"1 0 {numbers} / / rw - ext4 /dev/sda1 rw\n")
        self.write(f"sys/dev/block/{numbers}/queue/rotational", "1\n")
        self.assertIn("spinning", self.checks("--root", self.folder)["folder"]["finding"])
        self.write(f"sys/dev/block/{numbers}/queue/rotational", "0\n")
        self.assertEqual(self.checks("--root", self.folder)["folder"]["verdict"], "ok")

    def test_a_small_limit_on_locked_memory_is_a_warning(self) -> None:
        # Root is exempt from the limit only while it has that capability.
        unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
        self.program = ["prlimit", "--memlock=65536", *unprivileged, SPILLWAY]
        self.assertIn("64 KiB", self.checks()["locked memory"]["finding"])


class Bench(CommandTest):
    def test_it_measures_each_folder_and_link_and_names_the_slowest_stage(self) -> None:
        self.program = [BIN_DIR / "spillway_simulated"]
        (self.folder / "second").mkdir()
        found = self.json("bench", "--dir=.", "--dir=second", "--size=16MiB", "--sustain=64MiB")
        by_name = {each["name"]: each for each in found["measurements"]}
        self.assertEqual(len(by_name), 3 * 3 + 5)
        for name in ("disk read, second", "disk write, all folders", "device to host"):
            self.assertGreater(by_name[name]["bytes_per_second"], 0)
        for each in by_name.values():
            self.assertLess(0, each["median_latency_seconds"])
            self.assertLessEqual(each["median_latency_seconds"], each["slowest_latency_seconds"])
        rates = found["rates"]
        length = found["bottleneck"]["exact"]["log_length"]
        self.assertGreater(found["writes"]["sustained_bytes_per_second"], 0)
        self.assertGreater(found["writes"]["written_bytes"], 16 << 20)
        reading = (13 + length) / rates["read_bytes_per_second"]
        writing = (4 + 10 / length) / rates["sustained_write_bytes_per_second"]
        stages = {
            "disk": 1 / (reading + writing),
            "Adam": rates["exact_parameters_per_second"] * 2 / (length + 1),
            "link": rates["link_bytes_per_second"] / 4,
        }
        self.assertEqual(found["bottleneck"]["exact"]["name"], min(stages, key=stages.__getitem__))

    def test_it_writes_no_more_than_it_says(self) -> None:
        with subprocess.Popen(
            [SPILLWAY, "bench", "--dir", self.folder, "--size", "32MiB", "--sustain", "64MiB"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process:
            assert process.stderr is not None
            said = process.stderr.read().decode()
            _, _, usage = os.wait4(process.pid, 0)
        self.assertIn("Writing up to 288 MiB", said)
        self.assertNotIn("%", said, "there is a progress bar, and no terminal")
        self.assertTrue(64 << 20 < usage.ru_oublock * 512 <= 288 << 20, usage.ru_oublock)

    def test_a_terminal_gets_a_bar_and_an_interrupt_leaves_nothing(self) -> None:
        for arguments in (["bench", "--size=256MiB"], ["tune", "--size=16MiB", "-oconfig.json"]):
            ours, theirs = pty.openpty()
            with subprocess.Popen(
                [SPILLWAY, *arguments, "--dir=."], stderr=theirs, cwd=self.folder
            ) as process:
                os.close(theirs)
                shown = b""
                while b"..]" not in shown:
                    shown += os.read(ours, 4096)
                process.send_signal(signal.SIGINT)
                self.assertEqual(process.wait(), INTERRUPTED)
            os.close(ours)
            self.assertEqual(list(self.folder.iterdir()), [])


class Tune(CommandTest):
    def test_it_tries_each_setting_and_writes_a_config_that_loads(self) -> None:
        output = self.folder / "config.json"
        output.write_text('{"host_budget": "1GiB"} // mine')
        found = self.json("tune", "--config", output, "-o", output, "--size=16MiB", "--seconds=2")
        for setting in ("chunk_size", "queue_depth", "threads"):
            self.assertGreater(len({trial[setting] for trial in found["trials"]}), 1, setting)
        self.assertEqual(json.loads(output.read_text()), found["config"])
        self.assertEqual(found["config"]["spill_dirs"], [str(self.folder)])
        self.assertGreater(found["writes"]["burst_bytes_per_second"], 0)
        self.assertIn("// mine", (self.folder / "config.json.bak").read_text())
        self.assertEqual(self.json("plan", "--params=1M", "--config", output)["host_budget"], 2**30)


if __name__ == "__main__":
    unittest.main()
