"""An optimizer's `state` is what torch's is."""

import copy
import pickle
import unittest
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

import spillway
from support import Net, OffloadTest, is_offloaded, make_net, train, twins


def halve_in_a_loop(optimizer: Any, _model: Net) -> None:
    for entry in optimizer.state.values():
        entry["exp_avg"].mul_(0.5)


def replace_all(optimizer: Any, _model: Net) -> None:
    optimizer.state = defaultdict(dict)


def move_to_the_cpu(optimizer: Any, _model: Net) -> None:
    for entry in optimizer.state.values():
        for name, value in entry.items():
            entry[name] = value.to("cpu", copy=True)


def hand_to_a_new_parameter(optimizer: Any, model: Net) -> None:
    old = model.norm.weight
    model.norm.weight = nn.Parameter(old.detach() * 2)
    parameters = optimizer.param_groups[0]["params"]
    parameters[[id(each) for each in parameters].index(id(old))] = model.norm.weight
    optimizer.state[model.norm.weight] = optimizer.state.pop(old)


class State(OffloadTest):
    def started(self) -> list[tuple[Net, Any]]:
        model, plain = twins()
        # A large eps keeps Adam from magnifying the rounding of tiny gradients.
        runs = [
            (model, self.adamw(model, eps=1e-6)),
            (plain, torch.optim.AdamW(plain.parameters(), eps=1e-6)),
        ]
        for each, optimizer in runs:
            self.assertEqual(len(optimizer.state), 0)
            train(each, optimizer, range(2))
        return runs

    def test_it_shows_what_torchs_does(self) -> None:
        (model, ours), (plain, theirs) = self.started()
        self.assertEqual(len(ours.state), len(theirs.state))
        for own, twin in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(
                dict(ours.state[own]), theirs.state[twin], rtol=1e-3, atol=1e-7
            )
        self.assertTrue(is_offloaded(ours.state[model.head.weight]["exp_avg"]))

    def test_edits_count_as_in_torch(self) -> None:
        edits: list[Callable[[Any, Net], object]] = [
            halve_in_a_loop,
            replace_all,
            move_to_the_cpu,
            hand_to_a_new_parameter,
            lambda optimizer, _: optimizer.state.clear(),
            lambda optimizer, model: optimizer.state.pop(model.head.weight),
            lambda optimizer, model: optimizer.state[model.head.weight]["step"].fill_(100),
        ]
        for index, edit in enumerate(edits):
            with self.subTest(index):
                runs = self.started()
                for model, optimizer in runs:
                    edit(optimizer, model)
                    train(model, optimizer, range(2, 4))
                self.assert_close(runs[0][0], runs[1][0])

    def test_a_tensor_that_is_held_follows_the_steps(self) -> None:
        held = []
        for model, optimizer in self.started():
            held.append(optimizer.state[model.norm.weight]["exp_avg"])
            train(model, optimizer, [2])
            held[-1].neg_()
            train(model, optimizer, [3])
        torch.testing.assert_close(*held, rtol=1e-3, atol=1e-7)

    def test_reading_all_of_it_keeps_few_copies(self) -> None:
        (_, optimizer), _ = self.started()
        for entry in optimizer.state.values():
            entry["exp_avg"].norm()
        stats = self.offload.stats()
        copies = stats.host.bytes_by_role["activation"] + stats.disk.bytes_by_role["activation"]
        self.assertLessEqual(copies, 6 * 64 << 10)

    def test_the_users_own_keys_are_saved(self) -> None:
        (model, optimizer), _ = self.started()
        optimizer.state[model.norm.bias]["mine"] = 3
        spillway.save_checkpoint(self.folder / "last", model, optimizer)
        loaded, given = self.adamw(model), self.adamw(model)
        spillway.load_checkpoint(self.folder / "last", model, loaded)
        given.load_state_dict(optimizer.state_dict())
        self.assertEqual([each.state[model.norm.bias]["mine"] for each in (loaded, given)], [3, 3])

    def test_distributed_checkpoint_takes_no_extra_step(self) -> None:
        (model, optimizer), _ = self.started()
        optimizer.zero_grad()
        state: Any = dcp.get_optimizer_state_dict(model, optimizer)
        self.assertEqual({float(entry["step"]) for entry in state["state"].values()}, {2})

    def test_a_copy_trains_as_the_original_does(self) -> None:
        (model, optimizer), _ = self.started()
        copies = copy.deepcopy((model, optimizer))
        train(model, optimizer, range(2, 4))
        train(*copies, range(2, 4))
        self.assert_same(copies[0], model)
        with self.assertRaisesRegex(TypeError, "state_dict"):
            pickle.dumps(optimizer)

    def test_grad_dtype_is_kept(self) -> None:
        model, plain = make_net(torch.bfloat16), make_net(torch.bfloat16)
        optimizer = self.adamw(model)
        for each in (model, plain):
            for parameter in each.parameters():
                parameter.grad_dtype = torch.float32
            for _ in range(3):
                each(torch.arange(16)).backward()
        self.assert_equal(*([p.grad for p in each.parameters()] for each in (model, plain)))
        optimizer.step()
        found = optimizer.state[model.norm.weight]["exp_avg"]
        torch.testing.assert_close(found * 10, plain.norm.weight.grad, rtol=1e-6, atol=0)

    def test_adding_a_group_looks_at_no_other(self) -> None:
        optimizer = self.adamw(nn.Linear(4, 4))
        with mock.patch.object(optimizer, "_groups", wraps=optimizer._groups) as translate:
            for _ in range(20):
                optimizer.add_param_group({"params": nn.Linear(4, 4).parameters()})
        self.assertEqual([len(each.args[0]) for each in translate.call_args_list], [1] * 20)


if __name__ == "__main__":
    unittest.main()
