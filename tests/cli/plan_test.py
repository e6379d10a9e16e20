"""spillway plan. The engine's tests hold its forecast against real runs."""

import json
import re
import unittest
from typing import Any

from command import FAILED, CommandTest

WITH_LOG = ("plan", "--params", "7B", "--host-budget", "16GiB", "--disk-budget", "1TB")
SEVEN_B = (*WITH_LOG, "--set=log_length=1")


class Plan(CommandTest):
    def test_roles_space_and_traffic_follow_the_formats(self) -> None:
        found = self.json(*SEVEN_B)
        sizes = [role["bytes"] / 7e9 for role in found["roles"].values()]
        self.assertEqual(sizes, [2, 2, 10])
        self.assertEqual(found["roles"]["gradient"]["disk_bytes"], 0)
        self.assertAlmostEqual(found["spill_bytes"] / 7e9, 14, delta=0.05)
        self.assertEqual(found["checkpoint_bytes"], 12 * 7e9)
        self.assertIsNone(found["step_seconds"])
        compact = self.json(*SEVEN_B, "--state=compact")
        self.assertAlmostEqual(compact["checkpoint_bytes"] / 7e9, 5.25, places=3)
        self.assertLess(compact["disk_written_bytes"], found["disk_written_bytes"] / 2)
        accumulated = self.json(*SEVEN_B, "--accumulate=8")
        self.assertGreater(accumulated["disk_read_bytes"], 2 * found["disk_read_bytes"])

    def test_ranks_divide_the_state_and_add_network_traffic(self) -> None:
        one = self.json(*SEVEN_B)
        self.assertEqual(one["sent_bytes"], 0)
        call = (*SEVEN_B, "--ranks=4", "--accumulate=2", "--disk-rate=1000GB/s")
        each = self.json(*call, "--network-rate=1GB/s")
        self.assertEqual(each["parameters"], 7e9)
        self.assertAlmostEqual(each["checkpoint_bytes"] * 4 / one["checkpoint_bytes"], 1, places=3)
        self.assertAlmostEqual(each["sent_bytes"] / 7e9, 2 * 3 * 2 * 3 / 4, places=3)
        self.assertAlmostEqual(each["step_seconds"], 63, delta=0.5)
        self.assertIn("Give --network-rate", self.call(*call).stdout)
        tiny = self.json("plan", "--params=1B", "--ranks=64", "--host-budget=1M", status=FAILED)
        least = re.findall(r"host_budget to (\d+ .iB)", tiny["problem"])[0]
        self.call("plan", "--params=1B", "--ranks=64", f"--host-budget={least}")

    def test_what_does_not_fit_gets_status_1_and_budgets_that_do(self) -> None:
        small = ("plan", "--params=7B", "--set=chunk_size=4MiB")
        problem = self.json(*small, "--host-budget=1G", "--disk-budget=9G", status=FAILED)[
            "problem"
        ]
        disk, host = re.findall(r"_budget to (\d+) MiB", problem)
        self.call(*small, "--host-budget=1G", f"--disk-budget={disk}MiB")
        self.call(*small, "--host-budget=1G", f"--disk-budget={int(disk) - 4}MiB", status=FAILED)
        roomy = self.json(*small, f"--host-budget={host}MiB", "--disk-budget=0")
        self.assertEqual(roomy["disk_read_bytes"], 0)
        self.assertIn("60 MiB", self.json(*small, "--host-budget=1M", status=FAILED)["problem"])
        self.assertIn("free", self.call("plan", "--params=900T", status=FAILED).stdout)

    def test_a_model_is_planned_from_its_header(self) -> None:
        header: dict[str, Any] = {
            "w": {"dtype": "F32", "shape": [2**18, 2**18], "data_offsets": [0, 2**38]},
            "ids": {"dtype": "I64", "shape": [1], "data_offsets": [2**38, 2**38 + 8]},
        }
        model = self.write_safetensors("model.safetensors", header, 2**38 + 8)
        found = self.json("plan", "--model=.", "--disk-budget=9T")
        self.assertEqual(found["parameters"], 2**36)
        self.assertEqual(found["roles"]["parameter"]["bytes"], 2**38)
        halved = self.json("plan", "--model", model, "--disk-budget=9T", "--dtype=bf16")
        self.assertEqual(halved["roles"]["parameter"]["bytes"], 2**37)
        model.write_text("version https://git-lfs.github.com/spec/v1")
        self.assertIn("Git LFS", self.refusal("plan", "--model", model))

    def test_step_time_and_wear_come_from_the_rates(self) -> None:
        rates = {
            "disk_bytes_per_second": 4e9,
            "exact_parameters_per_second": 5e9,
            "link_bytes_per_second": 0,
            "cpus": 2,
        }
        (self.folder / "bench.json").write_text(json.dumps({"rates": rates}))
        found = self.json(*SEVEN_B, "--rates=bench.json", "--tokens=1000", "--tflops=1")
        moving = (found["disk_read_bytes"] + found["disk_written_bytes"]) / 4e9
        # The writes that make room for 14 GB of gradients take one of the CPUs from backward.
        waiting = moving - 14 / 4
        self.assertAlmostEqual(found["step_seconds"], 28 + waiting + 14 / 4 / 2)
        computing = self.json(*SEVEN_B, "--rates=bench.json", "--pass-seconds=168")
        self.assertAlmostEqual(computing["step_seconds"], 168 + 7 / 5 + moving / 2)
        self.assertAlmostEqual(
            found["terabytes_written_per_day"],
            found["disk_written_bytes"] / 1e12 * 86400 / found["step_seconds"],
        )
        on_gpu = self.json(*SEVEN_B, "--disk-rate=4GB/s", "--link-rate=25GB/s", "--pass-seconds=42")
        self.assertAlmostEqual(on_gpu["step_seconds"], 28 + waiting)

        # Where the two only take turns, the times add up. Where neither slows, the longer counts.
        for share, seconds in ((0.5, 168 + 7 / 5 + moving), (1, 168 + 7 / 5)):
            rates |= {"computing_beside_disk": share, "disk_beside_computing": share}
            (self.folder / "bench.json").write_text(json.dumps({"rates": rates}))
            shared = self.json(*SEVEN_B, "--rates=bench.json", "--pass-seconds=168")
            self.assertAlmostEqual(shared["step_seconds"], seconds)

    def test_the_log_follows_the_drive_and_its_room(self) -> None:
        consumer = ("--disk-rate=7GB/s", "--write-rate=2GB/s")
        without, found = self.json(*SEVEN_B, *consumer), self.json(*WITH_LOG, *consumer)
        self.assertEqual((without["log_length"], found["log_length"]), (1, 7))
        self.assertEqual(found["log_bytes"], 7 * 2 * 7e9)
        self.assertLess(found["disk_written_bytes"], without["disk_written_bytes"] / 2)
        self.assertGreater(without["step_seconds"], 1.4 * found["step_seconds"])
        self.assertLess(self.json(*WITH_LOG, "--disk-rate=7GB/s")["log_length"], 7)
        cramped = self.json(*WITH_LOG[:-1], "145GB", *consumer)
        self.assertEqual((cramped["fits"], cramped["log_length"]), (True, 3))
        self.assertIn("--disk-rate", self.refusal(*WITH_LOG, "--write-rate=2GB/s"))

    def test_a_gpu_hides_the_update_under_backward(self) -> None:
        call = (*WITH_LOG, "--disk-rate=7GB/s", "--write-rate=2GB/s", "--link-rate=25GB/s")
        drive = self.json(*call)["step_seconds"]
        ahead, plain = (
            self.json(*call, f"--pass-seconds={drive}", f"--set=update_ahead={on}")["step_seconds"]
            for on in ("auto", "false")
        )
        self.assertLess(ahead, 1.18 * drive)
        # bench/simulated_step measures 1.5.
        self.assertAlmostEqual(plain / drive, 1.5, delta=0.075)

    def test_interleaved_micro_batches_cost_about_the_traffic_of_one(self) -> None:
        def moved(*options: str) -> tuple[int, int]:
            found = self.json(*WITH_LOG, *options)
            return found["group_size"], found["disk_read_bytes"] + found["disk_written_bytes"]

        one, plain = moved()[1], moved("--accumulate=16")[1]
        self.assertGreater(plain, 2 * one)
        many = ("--accumulate=16", "--interleave")
        self.assertEqual(moved(*many, "--activations=0"), (16, one))
        size, with_activations = moved(*many, "--activations=1GB")
        self.assertEqual((size, with_activations), (16, one + 2 * 15 * 10**9))
        self.assertEqual(moved(*many, "--activations=100GB"), (1, plain))
        self.assertIn("--activations", self.refusal(*WITH_LOG, *many))

    def test_it_says_how_much_of_the_drives_endurance_a_run_uses(self) -> None:
        call = (*WITH_LOG, "--steps=5000", "--endurance=1200TB")
        found = self.json(*call)
        self.assertAlmostEqual(
            found["endurance_share"], found["disk_written_bytes"] * 5000 / 1.2e15
        )
        self.assertIn("of a rated endurance of 1200 TB", self.call(*call).stdout)
        self.assertIn("above 0", self.refusal(*WITH_LOG, "--endurance=0"))

    def test_flags_override_variables_and_those_the_file(self) -> None:
        (self.folder / "config.json").write_text('{"host_budget": "1GiB"}')
        call = ("plan", "--params=1M", "--config=config.json")
        self.environment["SPILLWAY_HOST_BUDGET"] = "2GiB"
        self.assertEqual(self.json(*call)["host_budget"], 2 * 2**30)
        self.assertEqual(self.json(*call, "--host-budget=3 gb")["host_budget"], 3e9)

    def test_mistakes_are_wrong_calls(self) -> None:
        self.assertIn("--params or --model", self.refusal("plan"))
        for count in ("0", "seven", "1.5", "7GiB", "1e30"):
            self.assertIn("is not a count", self.refusal("plan", f"--params={count}"))
        self.assertIn("--tflops", self.refusal(*SEVEN_B, "--tokens=9"))
        self.assertIn("bench --json", self.refusal(*SEVEN_B, "--rates=absent"))
        self.assertIn("bench --json", self.refusal(*SEVEN_B, "--rates=."))


if __name__ == "__main__":
    unittest.main()
