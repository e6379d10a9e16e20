"""A weight beyond the budget takes what a smaller one does."""

import copy
import unittest
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from support import OffloadTest

ROWS, COLUMNS = 1536, 512  # one and a half times the budget
ROW_NUMBERS = torch.tensor([3, 700, 3, 1535])


def ones(*sizes: int) -> Tensor:
    return torch.linspace(-1, 1, sizes[-1]).expand(sizes).contiguous()


def with_hook(weight: Tensor) -> Tensor:
    view: Any = weight.t()
    view.register_hook(lambda gradient: gradient * 3)
    return torch.as_tensor(ones(2, COLUMNS) @ view)


def in_place_and_recorded(weight: Tensor) -> Tensor:
    return (weight * 2).add_(1).relu_()


def second_derivative(weight: Tensor) -> Tensor:
    x = ones(2, COLUMNS).requires_grad_()
    return torch.autograd.grad(functional.linear(x, weight).square().sum(), x, create_graph=True)[0]


READS: list[Callable[[Tensor], Tensor]] = [
    with_hook,
    in_place_and_recorded,
    second_derivative,
    lambda w: w.t().contiguous(),
    lambda w: w + w.t().contiguous().t(),
    lambda w: torch.cat([w, ones(3, COLUMNS)]),
    lambda w: torch.stack([w, w]),
    lambda w: w @ ones(COLUMNS),
    lambda w: w.t() @ w,
    lambda w: torch.bmm(ones(3, 2, 512), w.view(3, 512, 512)),
    lambda w: w[ROW_NUMBERS],
    lambda w: w[5:1500] * 2,
    lambda w: functional.embedding(ROW_NUMBERS, w, padding_idx=700, scale_grad_by_freq=True),
    lambda w: functional.embedding_bag(ROW_NUMBERS.view(2, 2), w),
]
WRITES: list[Callable[[Tensor], object]] = [
    lambda w: w.addmm_(ones(ROWS, 4), ones(4, COLUMNS), alpha=0.5),
    lambda w: w.add_((ones(COLUMNS, 4) @ ones(4, ROWS)).t()),
    lambda w: w.addr_(ones(ROWS), ones(COLUMNS)),
    lambda w: torch.mul(w, 2, out=w),
    lambda w: torch.mm(ones(2, ROWS), w, out=torch.empty(0)),
    lambda w: torch.sum(w, 0, out=torch.empty(COLUMNS)),
    lambda w: w.index_fill_(0, ROW_NUMBERS, 7),
    lambda w: w.index_put_((w > 0,), torch.tensor(7.0)),
    lambda w: w.index_add_(0, ROW_NUMBERS, ones(4, COLUMNS)),
    lambda w: w.__setitem__(ROW_NUMBERS[1:], ones(COLUMNS)),
    lambda w: w[1:].copy_(w[:-1].clone()),
    lambda w: functional.embedding(ROW_NUMBERS, w, max_norm=0.5),
]


class Tiling(OffloadTest):
    def pair(self) -> tuple[Tensor, Tensor]:
        plain = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0)) / 20
        weight = plain.clone()
        self.offload.manage(weight)
        with self.assertRaises(torch.OutOfMemoryError), self.offload.lease(weight):
            pass
        return weight, plain

    def assert_near(self, found: Any, expected: Any) -> None:
        largest = expected.abs().max().item()
        found = torch.empty(found.shape).copy_(found.detach())
        torch.testing.assert_close(found, expected.detach(), rtol=0, atol=2e-5 * largest)

    def test_results_and_gradients_are_the_plain_ones(self) -> None:
        for index, read in enumerate(READS):
            with self.subTest(index):
                weights = [each.requires_grad_() for each in self.pair()]
                results: list[Any] = [read(each) for each in weights]
                self.assert_near(*results)
                for result in results:
                    result.square().sum().backward()
                self.assert_near(*(each.grad for each in weights))

    def test_so_are_the_forms_that_write(self) -> None:
        for index, write in enumerate(WRITES):
            with self.subTest(index):
                weights = self.pair()
                results = [write(each) for each in weights]
                self.assert_near(*weights)
                if results[1] is not None:
                    self.assert_near(*results)

    def test_a_write_that_cannot_go_by_tiles_is_refused(self) -> None:
        cube = ones(ROWS, COLUMNS).view(3, 512, 512)
        weight = cube.clone()
        self.offload.manage(weight)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "index_put"):
            weight[torch.tensor([0, 2]), :, torch.tensor([1, 5])] = 3
        self.assert_equal(weight.clone(), cube)

    def test_an_encoder_layer_evaluates(self) -> None:
        plain = nn.TransformerEncoderLayer(512, 4, 1536, batch_first=True).eval()
        layer = copy.deepcopy(plain)
        self.offload.manage(layer)
        with torch.no_grad():
            self.assert_near(layer(ones(1, 3, 512)), plain(ones(1, 3, 512)))


if __name__ == "__main__":
    unittest.main()
