"""A managed parameter stays managed and keeps its masters, whatever is done to it."""

import copy
import ctypes
import unittest
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import spillway
from support import OffloadTest, is_offloaded, make_net, train, values_in

# A step is far smaller than the distance between two 16-bit values, so only masters add them up.
SMALL_STEPS: dict[str, Any] = {"lr": 2e-5}


def assign_clones(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def swap_by_copying(model: nn.Module) -> None:
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: torch.ones_like(each) for name, each in own.items()})
    model.load_state_dict(own)


def swap_by_assigning(model: nn.Module) -> None:
    for parameter in model.parameters():
        own, parameter.data = parameter.data, torch.ones_like(parameter)
        parameter.sum()
        parameter.data = own


def pass_through_a_vector(model: nn.Module) -> None:
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector, model.parameters())


def convert_and_back(model: Any) -> None:
    dtype = model.head.weight.dtype
    model.float().to(dtype)


class Masters(OffloadTest):
    def trained(self, dtype: torch.dtype, between: Callable[[nn.Module], object]) -> nn.Module:
        model = make_net(dtype)
        optimizer = self.adamw(model, offload=self.make_offload(host_budget="8MiB"), **SMALL_STEPS)
        for step in range(6):
            between(model)
            train(model, optimizer, [step])
        return model

    def test_a_weight_that_has_its_value_again_keeps_its_master(self) -> None:
        ways = assign_clones, swap_by_copying, swap_by_assigning, pass_through_a_vector
        for dtype in (torch.bfloat16, torch.float16):
            expected = self.trained(dtype, lambda _: None)
            for way in (*ways, convert_and_back):
                with self.subTest(dtype=dtype, way=way.__name__):
                    found = self.trained(dtype, way)
                    self.assert_same(found, expected)
                    self.assertTrue(all(map(is_offloaded, found.parameters())))

    def test_the_order_of_loading_does_not_matter(self) -> None:
        model = make_net(torch.bfloat16)
        optimizer = self.adamw(model, **SMALL_STEPS)
        train(model, optimizer, range(3))
        spillway.save_checkpoint(self.folder / "last", model, optimizer)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, range(3, 6))

        early = make_net(torch.bfloat16, seed=1)
        spillway.load_checkpoint(self.folder / "last", early)
        optimizer = self.adamw(early)
        spillway.load_checkpoint(self.folder / "last", optimizer=optimizer)
        train(early, optimizer, range(3, 6))
        self.assert_same(early, model)

        late = make_net(torch.bfloat16, seed=1)
        optimizer = self.adamw(late)
        optimizer.load_state_dict(state)
        late.load_state_dict(weights)
        train(late, optimizer, range(3, 6))
        self.assert_same(late, model)


class Assignment(OffloadTest):
    def test_converting_keeps_a_model_within_the_budget(self) -> None:
        model, plain = make_net(), make_net()
        self.offload.manage(model)
        ways: list[Any] = [nn.Module.half, nn.Module.double, lambda each: each.type(torch.bfloat16)]
        for convert in ways:
            self.assert_same(convert(model), convert(plain))
            self.assertTrue(all(map(is_offloaded, model.parameters())))

    def test_a_parameter_that_takes_a_managed_ones_place_is_managed(self) -> None:
        layer = nn.Linear(64, 64)
        self.offload.manage(layer)
        layer.weight = nn.Parameter(torch.ones(64, 64))
        self.assertTrue(is_offloaded(layer.weight))
        layer.load_state_dict({"weight": torch.eye(64), "bias": torch.ones(64)}, assign=True)
        self.assert_equal(layer(torch.ones(64)), torch.full((64,), 2.0))
        self.assertTrue(is_offloaded(layer.weight))

    def test_a_table_that_grows_trains_on(self) -> None:
        def run(kind: Any, **options: Any) -> Tensor:
            torch.manual_seed(0)
            table: Any = nn.Embedding(50, 64)
            optimizer = kind(table.parameters(), **options)
            for rows in (50, 60):
                table.weight.data = torch.cat([table.weight.data, torch.ones(rows - 50, 64)])
                optimizer.zero_grad()
                optimizer.state.clear()
                table(torch.arange(rows)).square().sum().backward()
                optimizer.step()
            return torch.as_tensor(table.weight)

        found = run(spillway.AdamW, offload=self.offload)
        torch.testing.assert_close(found, run(torch.optim.AdamW))
        self.assertTrue(is_offloaded(found))

    def test_moments_of_another_shape_are_refused_by_name(self) -> None:
        table: Any = nn.Embedding(50, 64)
        optimizer = self.adamw(table)
        table.weight.sum().backward()
        optimizer.step()
        table.weight.data = torch.ones(60, 64)
        table.weight.grad = torch.ones(60, 64)
        with self.assertRaisesRegex(RuntimeError, r"\[50, 64\].*\[60, 64\].*erase its entry"):
            optimizer.step()
        self.assert_equal(table.weight.detach(), torch.ones(60, 64))

    def test_a_weight_that_cannot_grow_in_place_keeps_its_sizes(self) -> None:
        layer = nn.Linear(64, 64).requires_grad_(requires_grad=False)
        before, larger = layer.weight.clone(), torch.ones(100, 64)
        self.offload.manage(layer)
        weight: Tensor = layer.weight
        for grow in (
            lambda: weight.resize_(100, 64),
            lambda: weight.resize_as_(larger),
            lambda: torch.add(larger, 1, out=weight),
            lambda: torch.cat([larger], out=weight),
            lambda: torch.mm(larger, before, out=weight),
        ):
            with (
                warnings.catch_warnings(action="ignore"),
                self.assertRaisesRegex(RuntimeError, r"cannot resize weight to \[100, 64\]"),
            ):
                grow()  # type: ignore[no-untyped-call]
            self.assert_equal(weight.detach(), before)


class Pointers(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        self.target, *self.others = (torch.full((64, 1024), float(i)) for i in range(1, 20))
        self.offload.manage([self.target, *self.others])

    def crowd_out_the_target(self) -> None:
        for value, other in enumerate(self.others, 2):
            self.assertEqual(values_in(other.add_(0)), {value})

    def test_an_overwrite_that_stops_short_shows_no_other_tensors_bytes(self) -> None:
        self.crowd_out_the_target()
        with self.assertRaises(KeyError), self.offload.lease(self.target, "overwrite"):
            ctypes.c_float.from_address(self.target.data_ptr()).value = 99
            raise KeyError
        self.assertLessEqual(values_in(self.target), {0, 1, 99})

    def test_dlpack_shares_memory_for_as_long_as_it_is_used(self) -> None:
        with self.offload.lease(self.target):
            array = np.from_dlpack(self.target)
        shared = torch.utils.dlpack.from_dlpack(self.target)
        self.crowd_out_the_target()
        self.target[0] = 50
        shared[1] = 60
        self.assertEqual(array[:3, 0].tolist(), [50, 60, 1])
        del array, shared
        self.assertTrue(is_offloaded(self.target))
        self.crowd_out_the_target()
        self.assertEqual(self.target[:3, 0].tolist(), [50, 60, 1])


if __name__ == "__main__":
    unittest.main()
