"""Fused experts, which go by expert and by tile."""

import itertools
import unittest
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pretrained import TOKENS, PretrainedTest, loss_of, mixtral
from support import is_offloaded

EXPERTS, WIDTH = 16, 128
EXPERT_BYTES = 4 * WIDTH * WIDTH
CHOSEN = torch.tensor([2, 2, 2, 7, 15, 15])


def grouped(x: Tensor, experts: Tensor, chosen: Tensor) -> Tensor:
    offsets = torch.bincount(chosen, minlength=EXPERTS).cumsum(0).int()
    return torch._grouped_mm(x, experts.mT, offsets)


def batched(x: Tensor, experts: Tensor, chosen: Tensor) -> Tensor:
    return experts[chosen].bmm(x.unsqueeze(-1)).squeeze(-1)


def selected(x: Tensor, experts: Tensor, chosen: Tensor) -> Tensor:
    return (x.unsqueeze(1) @ experts.index_select(0, chosen)).squeeze(1)


def one_by_one(x: Tensor, experts: Tensor, chosen: Tensor) -> Tensor:
    each = chosen.unique()  # type: ignore[no-untyped-call]
    return torch.cat([nn.functional.linear(x[chosen == e], experts[e]) for e in each])


FORMS: list[Callable[[Tensor, Tensor, Tensor], Tensor]] = [grouped, batched, selected, one_by_one]


def make_experts(dtype: torch.dtype = torch.float32) -> nn.Parameter:
    generator = torch.Generator().manual_seed(0)
    return nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH, generator=generator).to(dtype) / 8)


class Operations(PretrainedTest):
    def test_each_form_gives_the_plain_result_and_gradients(self) -> None:
        budgets: dict[str, dict[str, Any]] = {
            "whole": {"host_budget": "4MiB"},
            "by expert": {"host_budget": "768KiB"},
            "by tile": {"host_budget": "512KiB", "tile_size": "8KiB"},
        }
        dtypes = (torch.float32, torch.bfloat16)
        for form, budget, dtype, trained in itertools.product(
            FORMS, budgets, dtypes, (True, False)
        ):
            with self.subTest(form=form.__name__, budget=budget, dtype=dtype, trained=trained):
                found = []
                for offload in (self.make_offload(chunk_size="8KiB", **budgets[budget]), None):
                    experts = make_experts(dtype).requires_grad_(trained)
                    if offload:
                        offload.manage(experts)
                    x = torch.arange(6 * WIDTH).sin().view(6, -1).to(dtype).requires_grad_()
                    y = form(x, experts, CHOSEN)
                    y.square().sum().backward()
                    found.append(
                        (y, x.grad, None if experts.grad is None else experts.grad.clone())
                    )
                loose = 0.05 if dtype == torch.bfloat16 else 1e-4
                tolerance = loose if budget == "by tile" or dtype == torch.bfloat16 else 0
                torch.testing.assert_close(*found, rtol=tolerance, atol=10 * tolerance)

    def test_second_derivatives_and_transforms_work(self) -> None:
        for form in FORMS[1:]:
            found = []
            for managed in (True, False):
                experts = make_experts()
                if managed:
                    self.make_offload(host_budget="8MiB").manage(experts)
                x = torch.ones(6, WIDTH, requires_grad=True)
                first = torch.autograd.grad(
                    form(x, experts, CHOSEN).sin().sum(), x, None, True, True
                )
                found.append(torch.autograd.grad(first[0].square().sum(), experts))
            torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)

    def test_a_hook_may_copy_what_backward_saves(self) -> None:
        for form in FORMS:
            found = []
            for managed in (True, False):
                experts = make_experts()
                if managed:
                    self.offload.manage(experts)
                x = torch.ones(6, WIDTH, requires_grad=True)
                with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
                    y = form(x, experts, CHOSEN)
                found.append(torch.autograd.grad(y.square().sum(), [x, experts]))
            self.assert_equal(*found)

    def test_wrong_choices_are_named(self) -> None:
        experts = make_experts()
        self.offload.manage(experts)
        with self.assertRaisesRegex(IndexError, "16 is out of range"):
            experts[torch.tensor([1, EXPERTS])]
        with self.assertRaisesRegex(RuntimeError, "offsets"):
            torch._grouped_mm(torch.ones(4, WIDTH), experts, torch.arange(EXPERTS).int())

    def routed_layers(self, budget_experts: int) -> list[Tensor]:
        """Four frozen tensors of experts, none of which has been read."""
        import safetensors.torch  # noqa: PLC0415 - the Offload wraps it first

        file = self.folder / "experts.safetensors"
        safetensors.torch.save_file({str(i): make_experts().data for i in range(4)}, file)
        budget = budget_experts * EXPERT_BYTES
        self.offload = self.make_offload(host_budget=budget, chunk_size="8KiB")
        with self.offload.build():
            return list(safetensors.torch.load_file(file).values())

    def test_only_chosen_experts_are_ever_read(self) -> None:
        for form, budget in itertools.product(FORMS, (6, 100)):
            with self.subTest(form=form.__name__, budget=budget):
                layers = self.routed_layers(budget)
                for first in range(5):
                    before = self.offload.stats().disk_read_bytes
                    x = torch.ones(2, WIDTH)
                    for experts in layers:
                        x = form(x, experts, torch.tensor([first, first + 8]))
                    read = self.offload.stats().disk_read_bytes - before
                    self.assertEqual(read, 2 * len(layers) * EXPERT_BYTES)

    def test_those_that_are_chosen_most_often_stay(self) -> None:
        layers = self.routed_layers(16)
        generator = torch.Generator().manual_seed(0)
        read_bytes = []
        for _ in range(80):
            # Two experts get half of the tokens each, and the other choice is any of the rest.
            rare = torch.randint(2, EXPERTS, (), generator=generator)
            chosen = torch.stack([torch.randint(2, (), generator=generator), rare])
            before = self.offload.stats().disk_read_bytes
            for experts in layers:
                grouped(torch.ones(2, WIDTH), experts, chosen)
            read_bytes.append(self.offload.stats().disk_read_bytes - before)
        self.assertLess(sum(read_bytes[-50:]) / 50, len(layers) * EXPERT_BYTES)


class Models(PretrainedTest):
    def setUp(self) -> None:
        super().setUp()
        self.offload = self.make_offload(host_budget="3MiB")
        self.path = self.saved(mixtral())

    def test_training_in_each_implementation(self) -> None:
        for implementation in ("grouped_mm", "batched_mm", "eager"):
            with self.subTest(implementation):
                options = {"experts_implementation": implementation}
                model, plain = self.load(self.path, **options), self.plain(self.path, **options)
                optimizers = self.adamw(model), torch.optim.AdamW(plain.parameters())
                losses: list[list[float]] = [[], []]
                for _, i in itertools.product(range(3), range(2)):
                    loss = loss_of((model, plain)[i])
                    loss.backward()
                    optimizers[i].step()
                    optimizers[i].zero_grad()
                    losses[i].append(loss.item())
                torch.testing.assert_close(*losses, rtol=1e-4, atol=0)

    def test_fusing_them_at_the_load_moves_no_byte(self) -> None:
        model, plain = self.load(self.path), self.plain(self.path)
        self.assertEqual(self.offload.stats().disk_read_bytes, 0)
        options: dict[str, Any] = {"max_new_tokens": 4, "do_sample": False}
        self.assert_equal(model.generate(TOKENS, **options), plain.generate(TOKENS, **options))
        torch.testing.assert_close(self.train_lora(model), self.train_lora(plain))
        self.assertLess(self.offload.stats().disk.traffic_by_role["parameter"].bytes_in, 2**20)

    def test_saving_takes_them_apart_within_the_store(self) -> None:
        self.offload = self.make_offload(host_budget="16MiB")
        path = self.saved(mixtral(layers=4), "deep")
        for trained in (False, True):
            model, plain = self.load(path), self.plain(path)
            with torch.no_grad():
                for each in [*model.parameters(), *plain.parameters()] * trained:
                    each.mul_(2)
                fused = [layer.mlp.experts.gate_up_proj for layer in model.model.layers]
                halves = [half.contiguous() for each in fused for half in each.chunk(2, dim=1)]
            self.assertEqual([is_offloaded(each) for each in halves], [False] + 7 * [True])
            del halves
            self.assert_same(self.plain(self.saved(model, "out")), plain)


if __name__ == "__main__":
    unittest.main()
