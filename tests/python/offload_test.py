"""Building, settings, reports and the plan."""

import copy
import unittest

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
