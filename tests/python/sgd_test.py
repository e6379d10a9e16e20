"""spillway.SGD beside torch's."""

import copy
import unittest
from typing import Any

import torch

import spillway
from support import OffloadTest, is_offloaded, make_net, train, twins, values_in

MOMENTUM: dict[str, Any] = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}


class Sgd(OffloadTest):
    def test_each_form_matches_torch(self) -> None:
        options: dict[str, Any]
        for options in ({"lr": 0.1}, MOMENTUM | {"dampening": 0.3}, MOMENTUM | {"nesterov": True}):
            with self.subTest(options=options):
                model, plain = twins()
                ours = spillway.SGD(model.parameters(), offload=self.offload, **options)
                train(model, ours, range(4))
                train(plain, torch.optim.SGD(plain.parameters(), **options), range(4))
                self.assert_close(model, plain)
                self.assertTrue(is_offloaded(model.head.weight))
        self.assertGreater(self.offload.stats().disk_read_bytes, 0)

    def test_momentum_may_start_and_stop_during_a_run(self) -> None:
        model, plain = twins()
        ours = spillway.SGD(model.parameters(), lr=0.05, dampening=0.5, offload=self.offload)
        theirs = torch.optim.SGD(plain.parameters(), lr=0.05, dampening=0.5)
        for step, momentum in enumerate([0, 0.9, 0.9, 0, 0.5]):
            for net, optimizer in ((model, ours), (plain, theirs)):
                optimizer.param_groups[0]["momentum"] = momentum
                train(net, optimizer, [step])
        self.assert_close(model, plain)

    def test_its_state_dict_goes_to_torch_and_back(self) -> None:
        model, plain = twins()
        ours = spillway.SGD(model.parameters(), offload=self.offload, **MOMENTUM)
        theirs = torch.optim.SGD(plain.parameters(), **MOMENTUM)
        train(model, ours, range(2))
        train(plain, theirs, range(2))
        own, other = copy.deepcopy(ours.state_dict()), copy.deepcopy(theirs.state_dict())
        torch.testing.assert_close(own["state"], other["state"], rtol=1e-4, atol=1e-6)
        ours = spillway.SGD(model.parameters(), offload=self.offload)
        theirs = torch.optim.SGD(plain.parameters())
        ours.load_state_dict(other)
        theirs.load_state_dict(own)
        train(model, ours, range(2, 4))
        train(plain, theirs, range(2, 4))
        self.assert_close(model, plain)

    def test_a_checkpoint_resumes_to_the_bit(self) -> None:
        for state in ("exact", "compact"):
            with self.subTest(state):
                model, resumed = make_net(torch.bfloat16), make_net(torch.bfloat16, seed=1)
                tight = self.make_offload(state=state, host_budget="1280KiB")
                optimizer = spillway.SGD(model.parameters(), offload=tight, **MOMENTUM)
                train(model, optimizer, range(3))
                spillway.save_checkpoint(self.folder / state, model, optimizer)
                roomy = self.make_offload(state=state, host_budget="32MiB")
                other = spillway.SGD(resumed.parameters(), offload=roomy)
                spillway.load_checkpoint(self.folder / state, resumed, other)
                self.assertEqual(
                    train(resumed, other, range(3, 6)), train(model, optimizer, range(3, 6))
                )
                self.assert_same(resumed, model)

    def test_a_checkpoint_of_another_rule_is_refused(self) -> None:
        model, other = twins()
        adamw = self.adamw(model)
        train(model, adamw, [0])
        spillway.save_checkpoint(self.folder / "adam", model, adamw)
        sgd = spillway.SGD(other.parameters(), offload=self.offload, **MOMENTUM)
        with self.assertRaisesRegex((RuntimeError, ValueError), "Adam|SGD"):
            spillway.load_checkpoint(self.folder / "adam", other, sgd)
        self.assert_same(other, make_net())

    def test_16_bit_weights_follow_a_master_where_they_would_never_move_alone(self) -> None:
        for dtype in (torch.bfloat16, torch.float16):
            weight = torch.nn.Parameter(torch.ones(30_000, dtype=dtype))
            optimizer = spillway.SGD([weight], lr=2**-13, offload=self.offload)
            for _ in range(64):
                optimizer.zero_grad()
                weight.sum().backward()  # type: ignore[no-untyped-call]
                optimizer.step()
            self.assertEqual(values_in(weight), {1 - 2**-7})

    def test_bad_options_are_named(self) -> None:
        for options, name in (({"momentum": -1}, "momentum"), ({"nesterov": True}, "nesterov")):
            with self.assertRaisesRegex(ValueError, name):
                spillway.SGD(make_net().parameters(), offload=self.offload, **options)


if __name__ == "__main__":
    unittest.main()
