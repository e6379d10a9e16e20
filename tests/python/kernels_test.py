"""Compiled graphs, Triton's kernels and extensions on offloaded weights, with no lease by hand."""

import copy
import importlib.util
import os
import unittest
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl
from torch import Tensor, nn

import spillway
from support import OffloadTest, is_offloaded, values_in

WIDTH = 256


def backward(model: Any, step: int) -> float:
    rows = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step)).to(DEVICE)
    loss = model(rows).square().mean()
    loss.backward()
    return float(loss.item())


class Kernels(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        self.offload = self.make_offload(device_budget="1536KiB")

    def assert_trains_alike(self, model: nn.Module, plain: nn.Module) -> None:
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
        self.offload.manage(optimizers[0])
        for step in range(3):
            self.assertAlmostEqual(backward(model, step), backward(plain, step), places=5)
            self.assertTrue(all(is_offloaded(each.grad) for each in model.parameters()))  # type: ignore[arg-type]
            for each in optimizers:
                each.step()
                each.zero_grad()
        self.assert_close(model, plain)


class Inductor(Kernels):
    def setUp(self) -> None:
        super().setUp()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder)
        # It would try a program for each instruction set, and then precompile its headers.
        self.enterContext(
            torch._inductor.config.patch(
                {
                    "cpp.vec_isa_ok": False,
                    "cpp_cache_precompile_headers": False,
                    "compile_threads": 1,
                }
            )
        )

    def test_compiled_blocks_train_and_a_whole_model_beyond_the_budget_is_told_to_use_them(
        self,
    ) -> None:
        model = nn.Sequential(
            *[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(8)]
        ).to(DEVICE)
        plain = copy.deepcopy(model)
        self.offload.manage(model)
        chain = torch.compile(nn.Sequential(*[next(block.children()) for block in model]))
        with (
            torch.no_grad(),
            self.assertRaisesRegex(torch.OutOfMemoryError, r"layer.compile\(\).*_budget"),
        ):
            chain(torch.ones(4, WIDTH, device=DEVICE))
        for block in model:
            block.compile()
        self.assert_trains_alike(model, plain)
        self.assertGreater(self.offload.stats().disk_read_bytes, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(result, rows, weight, width: tl.constexpr) -> None:  # type: ignore[no-untyped-def]
    columns = tl.arange(0, width)
    places = tl.program_id(0) * width + columns
    tl.store(result + places, tl.load(rows + places) * tl.load(weight + columns))


def multiply(rows: Tensor, weight: Tensor) -> Tensor:
    result = torch.empty_like(rows)
    _multiply[(len(rows),)](result, rows, weight=weight, width=WIDTH)
    return result


class TritonScale(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return multiply(rows, weight)

    @staticmethod
    def backward(context: Any, given: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = context.saved_tensors
        return multiply(given.contiguous(), weight), (given * rows).sum(0)


class Scale(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH))

    def forward(self, rows: Tensor) -> Any:
        return self.function(rows, self.weight)


def scaled_layers(function: Any) -> nn.Module:
    layers = [each for _ in range(2) for each in (nn.Linear(WIDTH, WIDTH), Scale(function))]
    return nn.Sequential(*layers).to(DEVICE)


class Triton(Kernels):
    def test_its_kernels_train_like_any_operation(self) -> None:
        model = scaled_layers(TritonScale.apply)
        self.assert_trains_alike(model, copy.deepcopy(model))

    def test_what_they_write_is_kept(self) -> None:
        weight = torch.full((1, WIDTH), 3.0, device=DEVICE)
        self.offload.manage(weight)
        _multiply[(1,)](weight, weight, weight[0], WIDTH)
        self.assertEqual((values_in(weight), is_offloaded(weight)), ({9}, True))


@unittest.skipUnless(importlib.util.find_spec("liger_kernel"), "liger_kernel is not installed")
class Liger(Kernels):
    def test_its_kernels_train_like_any_operation(self) -> None:
        if DEVICE == "cpu":
            # The interpreter has no libdevice, from which Liger takes this function.
            self.enterContext(mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x)))  # noqa: PLW0108
        norm = importlib.import_module("liger_kernel.transformers").LigerRMSNorm(WIDTH)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), norm, nn.Linear(WIDTH, WIDTH)).to(DEVICE)
        self.assert_trains_alike(model, copy.deepcopy(model))


class Extension(Kernels):
    def setUp(self) -> None:
        super().setUp()
        self.extension = importlib.import_module("extension")

    def test_its_functions_train_like_any_operation(self) -> None:
        model = scaled_layers(self.extension.scale)
        self.assert_trains_alike(model, copy.deepcopy(model))

    def test_what_they_write_is_kept(self) -> None:
        weights = [torch.ones(4) for _ in range(2)]
        self.offload.manage(weights)
        self.extension.set_first([weights[0], weights[0][3:], weights[1]], 5)
        self.assertEqual(torch.cat(weights).tolist(), [5, 1, 1, 5, 5, 1, 1, 1])
        self.assertTrue(all(map(is_offloaded, weights)))

    def test_what_they_only_read_is_never_written(self) -> None:
        model = nn.ParameterList(torch.randn(64, 1024) for _ in range(16)).requires_grad_(False)
        spillway.save_safetensors(self.folder / "weights.safetensors", model)
        self.offload.manage(model)
        spillway.load_safetensors(self.folder / "weights.safetensors", model)
        before = self.offload.stats()
        for weight in model:
            self.assert_equal(
                self.extension.scale(torch.ones(weight.shape), weight), weight.clone()
            )
        self.assertEqual(self.offload.stats().in_place_bytes, 16 * 64 * 1024 * 4)
        self.assertEqual(self.offload.stats().disk_written_bytes, before.disk_written_bytes)


if __name__ == "__main__":
    unittest.main()
