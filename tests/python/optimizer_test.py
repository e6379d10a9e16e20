"""The optimizers beside torch's."""

import copy
import io
import math
import unittest
from typing import Any

import torch
from torch.optim import lr_scheduler

import spillway
from support import Net, OffloadTest, batch, is_offloaded, make_net, train, twins


def through_a_file(value: Any) -> Any:
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream)


class Training(OffloadTest):
    def test_each_kind_matches_torch(self) -> None:
        cases: list[tuple[str, dict[str, Any]]] = [
            ("AdamW", {}),
            ("AdamW", {"amsgrad": True, "betas": (0.8, 0.9), "lr": torch.tensor(5e-4)}),
            ("Adam", {"weight_decay": 0.1, "eps": 1e-6}),
            ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ]
        for kind, options in cases:
            with self.subTest(kind=kind, options=options):
                model, plain = twins()
                ours = getattr(spillway, kind)(model.parameters(), offload=self.offload, **options)
                self.assertIsInstance(ours, torch.optim.Optimizer)
                train(model, ours, range(4))
                train(plain, getattr(torch.optim, kind)(plain.parameters(), **options), range(4))
                self.assert_close(model, plain)
                self.assertTrue(is_offloaded(model.head.weight))
        self.assertGreater(self.offload.stats().disk_read_bytes, 0)

    def test_groups_follow_a_scheduler_and_may_be_added(self) -> None:
        def run(model: Net, kind: Any, **options: Any) -> None:
            groups = [
                {"params": model.blocks[:8].named_parameters()},
                {"params": model.norm.named_parameters(), "weight_decay": 0.0, "lr": 1e-2},
            ]
            optimizer = kind(groups, **options)
            # It changes the betas too.
            scheduler = lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-2], total_steps=4)
            for step in range(3):
                train(model, optimizer, [step])
                scheduler.step()
            model.zero_grad()
            optimizer.add_param_group({"params": model.embedding.named_parameters(), "lr": 3e-3})
            train(model, optimizer, range(3, 5))

        model, plain = twins()
        run(model, spillway.AdamW, offload=self.offload)
        run(plain, torch.optim.AdamW)
        self.assert_close(model, plain)

    def test_a_closure_and_hooks_run(self) -> None:
        model, other = twins()
        optimizer = self.adamw(model)
        calls = []
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

        def closure() -> float:
            loss = model(batch(0))
            loss.backward()
            return float(loss.detach())

        with torch.no_grad():
            loss = optimizer.step(closure)
        self.assertEqual([loss], train(other, self.adamw(other), [0]))
        self.assert_same(model, other)
        self.assertEqual(calls, ["hook"])

    def test_clipping_matches_torch(self) -> None:
        def run(model: Net, optimizer: torch.optim.Optimizer, clip: Any) -> list[float]:
            norms = []
            for step in range(3):
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                for micro_batch in range(2):
                    model(batch(2 * step + micro_batch)).backward()
                norms.append(float(clip(model, optimizer)))
                optimizer.step()
            return norms

        def stock(model: Net, _: object) -> torch.Tensor:
            return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)

        plain = make_net()
        expected = run(plain, torch.optim.AdamW(plain.parameters()), stock)
        self.assertGreater(min(expected), 0.01)
        for clip in (stock, lambda _, optimizer: optimizer.clip_grad_norm(0.01)):
            model = make_net()
            torch.testing.assert_close(
                run(model, self.adamw(model), clip), expected, rtol=1e-4, atol=0
            )
            self.assert_close(model, plain)

    def test_autocast_with_a_grad_scaler_skips_overflows(self) -> None:
        def run(model: Net, optimizer: torch.optim.Optimizer) -> tuple[list[float], list[float]]:
            scaler = torch.GradScaler("cpu", init_scale=2.0**28, backoff_factor=2.0**-6)
            losses, scales = [], []
            for step in range(6):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(batch(step))
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.item())
                scales.append(scaler.get_scale())
            return losses, scales

        model, plain = twins()
        losses, scales = run(model, self.adamw(model))
        expected_losses, expected_scales = run(plain, torch.optim.AdamW(plain.parameters()))
        self.assertEqual(scales, expected_scales)
        self.assertLess(scales[0], 2.0**28)
        self.assertGreater(self.offload.stats().steps, 2)
        torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)

    def test_a_step_with_a_nan_is_skipped(self) -> None:
        model = make_net()
        optimizer = self.adamw(model)
        (model(batch(0)) * math.nan).backward()
        before = copy.deepcopy(model)
        optimizer.step()
        self.assertTrue(optimizer.last_step_skipped())
        self.assert_same(model, before)

    def test_a_long_run_of_skipped_steps_is_an_error(self) -> None:
        layer = torch.nn.Linear(4, 4)
        self.offload.manage(layer)
        optimizer = self.adamw(layer)
        for value in [math.nan] * 100 + [1.0] + [math.inf] * 100:
            layer.bias.grad = torch.full((4,), value)
            optimizer.step()
        with self.assertRaisesRegex(RuntimeError, "gradient of bias.*last 100 steps"):
            optimizer.step()

    def test_wrong_options_are_named(self) -> None:
        model = make_net()
        with self.assertRaisesRegex(ValueError, "maximize"):
            self.adamw(model, maximize=True)
        with self.assertRaisesRegex(ValueError, "lr|learning rate"):
            self.adamw(model, lr=-1)
        with self.assertRaisesRegex(TypeError, "Offload"):
            self.adamw(model, offload="8GiB")
        optimizer = self.adamw(model)
        with self.assertRaisesRegex(RuntimeError, "Double"):
            optimizer.add_param_group(
                {"params": torch.ones(3, dtype=torch.float64).requires_grad_()}
            )
        self.assertEqual(len(train(model, optimizer, [0])), 1)
        self.assertEqual(len(optimizer.param_groups), 1)


class StateDicts(OffloadTest):
    def test_a_run_resumes_bit_identically(self) -> None:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for state in ("exact", "compact"):
                with self.subTest(dtype=dtype, state=state):
                    self.offload = self.make_offload(state=state)
                    model = make_net(dtype)
                    optimizer = self.adamw(model, lr=3e-3, amsgrad=state == "exact")
                    train(model, optimizer, range(2))
                    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
                    train(model, optimizer, range(2, 5))

                    resumed = make_net(dtype, seed=1)
                    optimizer = self.adamw(resumed)
                    resumed.load_state_dict(saved[0])
                    optimizer.load_state_dict(saved[1])
                    train(resumed, optimizer, range(2, 5))
                    self.assert_same(resumed, model)

    def test_torch_takes_ours_and_we_take_its(self) -> None:
        model, plain = twins()
        ours, theirs = self.adamw(model), torch.optim.AdamW(plain.parameters())
        train(model, ours, range(2))
        train(plain, theirs, range(2))
        our_state, their_state = through_a_file([ours.state_dict(), theirs.state_dict()])
        torch.testing.assert_close(our_state["state"], their_state["state"], rtol=1e-3, atol=1e-7)
        ours, theirs = self.adamw(model), torch.optim.AdamW(plain.parameters())
        ours.load_state_dict(their_state)
        theirs.load_state_dict(our_state)
        train(model, ours, range(2, 4))
        train(plain, theirs, range(2, 4))
        self.assert_close(model, plain)

    def test_one_is_a_snapshot_and_an_empty_one_resets(self) -> None:
        model = make_net()
        optimizer = self.adamw(model)
        empty = optimizer.state_dict()
        self.assertEqual(empty["state"], {})
        train(model, optimizer, [0])
        snapshot = optimizer.state_dict()
        expected = through_a_file(snapshot)
        train(model, optimizer, [1])
        self.assert_equal(snapshot["state"], expected["state"])

        optimizer.load_state_dict(empty)
        fresh = copy.deepcopy(model)
        train(model, optimizer, [2])
        train(fresh, self.adamw(fresh), [2])
        self.assert_same(model, fresh)

    def test_a_wrong_one_changes_nothing(self) -> None:
        model = make_net()
        optimizer = self.adamw(model)
        train(model, optimizer, [0])
        wrong = through_a_file(optimizer.state_dict())
        train(model, optimizer, [1])
        before = through_a_file(optimizer.state_dict())
        wrong["state"][5]["exp_avg"] = torch.zeros(3)
        wrong["param_groups"][0]["lr"] = 5.0
        with self.assertRaisesRegex(ValueError, "parameter 5.*exp_avg"):
            optimizer.load_state_dict(wrong)
        with self.assertRaisesRegex(ValueError, "groups of"):
            optimizer.load_state_dict(torch.optim.AdamW(model.norm.parameters()).state_dict())
        after = optimizer.state_dict()
        self.assert_equal(after["state"], before["state"])
        self.assertEqual(after["param_groups"], before["param_groups"])


if __name__ == "__main__":
    unittest.main()
