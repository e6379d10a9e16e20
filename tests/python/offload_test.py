"""Building, settings, reports and the plan."""

import copy
import random
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

import spillway
from support import Net, OffloadTest, batch, is_offloaded, make_net, train, twins

MIB = 1 << 20


class Building(OffloadTest):
    def test_values_are_the_usual_ones(self) -> None:
        with self.offload.build():
            model = make_net()
        self.assertTrue(all(map(is_offloaded, model.blocks.parameters())))
        self.assert_same(model, make_net())
        self.assertLessEqual(self.offload.stats().host.peak_bytes, 2 * MIB)
        self.assertIn("blocks.", str(self.offload.memory_report()))

    def test_it_converts(self) -> None:
        with self.offload.build(dtype=torch.bfloat16, device=self.offload.device()):
            model = make_net()
        self.assert_same(model.cpu(), make_net(torch.bfloat16))

    def test_a_layer_beyond_the_budget_trains_in_tiles(self) -> None:
        def losses(layer: nn.Module, optimizer: torch.optim.Optimizer) -> list[float]:
            found = []
            for _ in range(3):
                optimizer.zero_grad()
                loss = layer(torch.linspace(-1, 1, 1024)).square().mean()
                loss.backward()
                optimizer.step()
                found.append(loss.item())
            return found

        torch.manual_seed(0)
        with self.offload.build():
            layer = nn.Linear(1024, 1024)
        plain = nn.Linear(1024, 1024)
        torch.save(layer.state_dict(), self.folder / "layer.pt")
        plain.load_state_dict(torch.load(self.folder / "layer.pt"))
        self.assertEqual(repr(layer.weight), repr(plain.weight))
        self.assert_equal(copy.deepcopy(layer).weight, plain.weight)
        torch.testing.assert_close(
            losses(layer, self.adamw(layer)),
            losses(plain, torch.optim.AdamW(plain.parameters())),
            rtol=1e-4,
            atol=0,
        )

    def test_a_fill_that_is_put_off_comes_when_nothing_has_replaced_it(self) -> None:
        with self.offload.build(initialize=False):
            loaded, head = nn.Linear(256, 256), nn.Linear(256, 256)
            sampled = nn.init.trunc_normal_(torch.empty(64, 64), mean=1, a=0.5, b=1.5)
        loaded.load_state_dict({"weight": torch.eye(256), "bias": torch.ones(256)})
        self.assert_equal(loaded(torch.ones(256)), torch.full((256,), 2.0))
        # Torch draws them uniformly from within 1/16 of zero.
        self.assertAlmostEqual(head.weight.std().item(), 1 / 16 / 3**0.5, delta=1e-3)
        self.assertLessEqual(head.weight.abs().max().item(), 1 / 16)
        self.assertAlmostEqual(sampled.mean().item(), 1, delta=0.05)
        self.assertGreaterEqual(sampled.min().item(), 0.5)

    def test_a_buffer_keeps_a_dtype_that_its_module_chose(self) -> None:
        with self.offload.build(dtype=torch.bfloat16):
            module = nn.Linear(64, 64)
            module.register_buffer("frequencies", 1 / 1e4 ** (torch.arange(512).float() / 512))
            module.register_buffer("mask", torch.ones(512))
        found = {name: each.dtype for name, each in module.state_dict().items()}
        self.assertEqual(found.pop("frequencies"), torch.float32)
        self.assertEqual(set(found.values()), {torch.bfloat16})

    def test_an_exception_ends_it(self) -> None:
        with self.assertRaises(KeyError), self.offload.build():
            Net()
            raise KeyError
        self.assertFalse(any(map(is_offloaded, Net().parameters())))


class Settings(OffloadTest):
    def test_keywords_go_over_a_file(self) -> None:
        file = self.folder / "config.json"
        file.write_text('{"host_budget": "8MiB", "state": "compact", /* why not */}')
        offload = spillway.Offload(file, host_budget=16 * MIB, spill_dirs=self.folder)
        self.assertEqual(offload.stats().host.budget_bytes, 16 * MIB)
        self.assertEqual(offload.config()["state"], "compact")
        self.assertEqual(spillway.Offload(**offload.config()).config(), offload.config())

    def test_wrong_ones_are_named(self) -> None:
        with self.assertRaisesRegex(ValueError, "host_budget"):
            self.make_offload(host_bugdet="1GiB")
        with self.assertRaisesRegex(ValueError, "lots"):
            self.make_offload(host_budget="lots")
        with self.assertRaisesRegex(torch.OutOfMemoryError, "budget"):
            self.adamw(make_net(), offload=self.make_offload(disk_budget="256KiB"))

    def test_live_changes_leave_the_results_alone(self) -> None:
        model, other = twins()
        train(other, self.adamw(other, offload=self.make_offload()), range(4))
        optimizer = self.adamw(model)
        train(model, optimizer, [0])
        self.offload.set_thresholds(prefetch_depth="128KiB", host={"low": 0.5})
        self.offload.set_lowest_tier(model.head.weight, "host")
        train(model, optimizer, [1])
        thresholds = self.offload.thresholds()
        self.assertEqual(
            (thresholds["prefetch_depth"], thresholds["host"]["low"]), (128 << 10, 0.5)
        )
        with self.assertRaisesRegex(ValueError, "low"):
            self.offload.set_thresholds(prefetch_depth=0, host={"low": 7})
        self.offload.set_thresholds(**thresholds)
        self.assertEqual(self.offload.thresholds(), thresholds)

        self.offload.set_budgets(host="16MiB")
        train(model, optimizer, [2])
        self.offload.synchronize()
        before = self.offload.stats()
        train(model, optimizer, [3])
        self.assert_same(model, other)
        self.assertGreater(before.disk_read_bytes, 0)
        self.assertEqual(self.offload.stats().disk_read_bytes, before.disk_read_bytes)
        self.assertEqual((before.steps, before.host.budget_bytes), (3, 16 * MIB))

    def test_a_budget_that_was_raised_can_be_filled(self) -> None:
        self.offload.set_budgets(host="8MiB")
        with self.offload.build():
            tensors = [torch.full((64, 1024), float(value)) for value in range(64)]
        self.assertEqual([each.mean().item() for each in tensors], list(range(64)))

    def test_activations_spill(self) -> None:
        self.offload = self.make_offload(spill_activations=True, host_budget="8MiB")
        model, plain = twins()
        self.adamw(model)
        tokens = batch(0).repeat(64)
        loss = model(tokens)
        self.assertGreater(self.offload.stats().disk.bytes_by_role["activation"], 0)
        loss.backward()
        plain(tokens).backward()
        self.assert_equal(model.head.weight.grad, plain.head.weight.grad)


class Planning(OffloadTest):
    def test_a_plan_leaves_no_trace(self) -> None:
        model, other = twins()
        optimizer = self.adamw(model)
        plan = self.offload.plan(lambda: train(model, optimizer, [9]))
        self.assertTrue(plan.fits, plan)
        self.assertGreater(plan.disk_written_bytes, 0)
        self.assertLessEqual(plan.host.peak_bytes, 2 * MIB)
        self.assertIn("disk", str(plan))
        self.assertEqual(
            train(model, optimizer, range(2)), train(other, self.adamw(other), range(2))
        )

    def test_it_puts_back_schedulers_scalers_generators_and_assignments(self) -> None:
        def run(*, plans: bool) -> tuple[list[float], float, int]:
            model = make_net(dropout=0.1)
            optimizer = self.adamw(model)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            scaler = torch.GradScaler("cpu", growth_interval=1)
            random.seed(0)

            def step() -> float:
                optimizer.zero_grad()
                loss = model(batch(random.randrange(99)))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                model.norm.weight.data = model.norm.weight.data * 0.9
                return float(loss.detach())

            if plans:
                self.assertTrue(self.offload.plan(step).fits)
            return [step() for _ in range(3)], scaler.get_scale(), scheduler.last_epoch

        self.assertEqual(run(plans=True), run(plans=False))

    def test_it_puts_back_a_schedule_and_a_counter_that_the_user_has_written(self) -> None:
        class Counter:
            def __init__(self, optimizer: Any = None) -> None:
                self.optimizer, self.count = optimizer, 0

        model: Any = make_net()
        model.calls, schedule, own = Counter(), Counter(self.adamw(model)), Counter()

        def step() -> None:
            train(model, schedule.optimizer, [0])
            for each in (model.calls, schedule, own):
                each.count += 1

        self.offload.plan(step)
        self.assertEqual((model.calls.count, schedule.count), (0, 0))
        self.assertGreater(own.count, 0)

    def test_a_step_of_another_thread_is_refused_meanwhile(self) -> None:
        optimizer = self.adamw(make_net())
        with ThreadPoolExecutor(1) as other, self.assertRaisesRegex(RuntimeError, "plan"):
            self.offload.plan(lambda: other.submit(optimizer.step).result())

    def test_it_says_what_does_not_fit_and_raises_the_rest(self) -> None:
        with self.offload.build():
            layer = nn.Conv1d(1024, 1024, 1)
        plan = self.offload.plan(lambda: layer(torch.ones(1024, 1)))
        self.assertFalse(plan.fits)
        self.assertIn("weight", plan.problem)
        with self.assertRaises(ZeroDivisionError):
            self.offload.plan(lambda: 1 / 0)


if __name__ == "__main__":
    unittest.main()
