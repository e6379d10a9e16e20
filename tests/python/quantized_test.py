"""Weights of bitsandbytes and torchao, and in FP8, beside the same without Spillway."""

import copy
import functools
import unittest
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

import spillway
from pretrained import TOKENS, PretrainedTest, hf, llama, loss_of
from support import is_offloaded


def quantizations() -> dict[str, Any]:
    from torchao import quantization as ao  # noqa: PLC0415 - it takes seconds

    nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return {
        "fp4": hf.BitsAndBytesConfig(load_in_4bit=True),
        "nf4": hf.BitsAndBytesConfig(load_in_4bit=True, **nested),
        "int8": hf.BitsAndBytesConfig(load_in_8bit=True),
        "torchao int8": hf.TorchAoConfig(ao.Int8WeightOnlyConfig()),
        "torchao fp8": hf.TorchAoConfig(ao.Float8WeightOnlyConfig()),
    }


def packed_parts(model: Any) -> list[Tensor]:
    weights = [layer.mlp.up_proj.weight for layer in model.model.layers]
    return [getattr(each, "qdata", each) for each in weights]


class Fp8Linear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(256, 256).to(torch.float8_e4m3fn), False)
        self.scale = nn.Buffer(torch.rand(256, 1) / 16)
        self.large: list[weakref.ref[Any]] = []

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype) * self.scale
        self.large.append(weakref.ref(weight.untyped_storage()))
        return nn.functional.linear(x, weight).tanh()


class Quantized(PretrainedTest):
    def setUp(self) -> None:
        super().setUp()
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "spillway")
        self.path = self.saved(llama())

    def make_offload(self, **settings: Any) -> spillway.Offload:
        return super().make_offload(**{"host_budget": "1MiB", "chunk_size": "16KiB"} | settings)

    def test_quantized_while_loading_or_before(self) -> None:
        for name, config in quantizations().items():
            options = {"quantization_config": config, "device_map": "cpu"}
            stored = self.saved(self.plain(self.path, **options), name)
            expected = self.train_lora(self.plain(stored, device_map="cpu"))
            for when in ("loading", "before"):
                with self.subTest(name, when=when):
                    self.offload = self.make_offload()
                    loads = when == "loading"
                    model = self.load(self.path, **options) if loads else self.load(stored)
                    self.assertTrue(all(map(is_offloaded, packed_parts(model))))
                    if not loads:
                        self.assertEqual(self.offload.stats().disk_written_bytes, 0)
                    torch.testing.assert_close(self.train_lora(model), expected)

    def test_a_model_in_memory_is_taken_in_and_then_generates_moves_and_saves(self) -> None:
        for name, config in quantizations().items():
            with self.subTest(name):
                options = {"quantization_config": config, "device_map": "cpu"}
                model, plain = self.plain(self.path, **options), self.plain(self.path, **options)
                for each in (model, plain):
                    loss_of(each.train())
                self.offload = self.make_offload()
                self.offload.manage(model)
                nn.Module.to(model, "cpu")
                self.assertTrue(all(map(is_offloaded, packed_parts(model))))
                self.assert_equal(loss_of(model), loss_of(plain))
                again = self.plain(self.saved(model, name)).train()
                self.assert_equal(loss_of(again), loss_of(plain))
                spillway.save_checkpoint(self.folder / "run", model)
                with torch.no_grad():
                    for part in packed_parts(model):
                        part.view(torch.uint8).zero_()
                spillway.load_checkpoint(self.folder / "run", model)
                self.assertTrue(all(map(is_offloaded, packed_parts(model))))
                found = [each.eval().generate(TOKENS, max_new_tokens=3) for each in (model, plain)]
                self.assert_equal(*found)

    def test_scales_are_offloaded_too(self) -> None:
        import bitsandbytes  # noqa: PLC0415 - only once the hub is turned off

        bnb: Any = bitsandbytes
        with self.offload.build():
            options = {"compress_statistics": False}
            layers: Any = nn.Sequential(*[bnb.nn.Linear4bit(256, 512, **options) for _ in range(3)])
        layers.to("cpu")
        for layer in layers:
            self.assertEqual(layer.weight.dtype, torch.uint8)
            self.assertTrue(is_offloaded(layer.weight))
            self.assertTrue(is_offloaded(layer.weight.quant_state.absmax))

    def test_a_file_of_other_quantized_weights_brings_its_scales_or_is_refused(self) -> None:
        other = self.saved(llama(seed=1), "other")
        for name in ("fp4", "int8", "nf4"):
            options = {"quantization_config": quantizations()[name], "device_map": "cpu"}
            model, expected = self.load(self.path, **options), self.plain(other, **options)
            stored = self.saved(expected, name)
            if name == "nf4":
                expected = self.plain(self.path, **options)
                with self.assertRaisesRegex(RuntimeError, "quantized from other values"):
                    spillway.load_safetensors(stored, model)
            else:
                spillway.load_safetensors(stored, model)
            self.assert_equal(loss_of(model.train()), loss_of(expected.train()))

    def test_a_file_in_another_code_is_refused(self) -> None:
        nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        stored = self.saved(self.plain(self.path, quantization_config=nf4), "nf4")
        model = self.load(self.path, quantization_config=quantizations()["fp4"])
        with self.assertRaisesRegex(RuntimeError, "in another way"):
            spillway.load_safetensors(stored, model)

    def test_backward_dequantizes_again_so_that_no_large_form_is_kept(self) -> None:
        plain: Any = nn.Sequential(*[Fp8Linear() for _ in range(4)])
        model = copy.deepcopy(plain)
        self.offload.manage(model)
        for casts in (False, True):
            gradients = []
            for each in (model, plain):
                x = torch.ones(3, 256, requires_grad=True)
                with torch.autocast("cpu", enabled=casts):
                    loss = each(x).sum()
                kept = sum(layer.large[-1]() is not None for layer in each)
                self.assertEqual(kept, 4 if each is plain and not casts else 0)
                gradients.append(torch.autograd.grad(loss, x))
            self.assert_equal(*gradients)

        loss = model(torch.ones(3, 256, requires_grad=True)).sum()
        model[1].scale.mul_(2)
        with self.assertRaisesRegex(RuntimeError, r"1\.scale has been written since the forward"):
            loss.backward()

    def managed_and_plain_layer(self) -> tuple[Fp8Linear, Fp8Linear]:
        plain = Fp8Linear()
        layer = copy.deepcopy(plain)
        self.offload.manage(layer)
        return layer, plain

    def test_a_dequantized_weight_that_may_have_changed_is_saved_as_it_is(self) -> None:
        def written(_: Fp8Linear, weight: Tensor) -> Tensor:
            weight.data[5].mul_(3)
            return weight

        def trained(layer: Fp8Linear, weight: Tensor) -> Tensor:
            parameter = nn.Parameter(weight * 2)
            parameter.grad = torch.ones_like(weight)
            offloaded = is_offloaded(layer.weight)
            kind = functools.partial(spillway.SGD, offload=self.offload)
            (kind if offloaded else torch.optim.SGD)([parameter], lr=1.0).step()
            return parameter

        def outdated(layer: Fp8Linear, weight: Tensor) -> Tensor:
            layer.weight.data.view(torch.uint8).zero_()
            return weight

        def lent(_: Fp8Linear, weight: Tensor) -> Tensor:
            weight.numpy()[3] = 7
            return weight

        def by_another_thread(_: Fp8Linear, weight: Tensor) -> Tensor:
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(weight.mul_, 2).result()

        for change in (written, trained, outdated, lent, by_another_thread):
            gradients = []
            for each in self.managed_and_plain_layer():
                x = torch.ones(3, 256, requires_grad=True)
                weight = change(each, each.weight.float())
                gradients.append(torch.autograd.grad((x @ weight).sum(), x))
            self.assert_equal(*gradients)

    def test_backward_sees_a_write_through_data_to_a_dequantized_weight(self) -> None:
        gradients = []
        for each in self.managed_and_plain_layer():
            x = torch.ones(3, 256, requires_grad=True)
            weight = each.weight.float()
            loss = (x @ weight @ (weight * 2) @ weight.t()).sum()
            weight.data[5].mul_(3)
            del weight
            gradients.append(torch.autograd.grad(loss, x))
        self.assert_equal(*gradients)

    def test_a_recipe_keeps_no_weight_alive(self) -> None:
        layer = Fp8Linear()
        self.offload.manage(layer)
        weight = layer.weight.float()
        del layer
        self.assertEqual(self.offload.stats().host.used_bytes, 0)
        self.assertEqual(weight.shape, (256, 256))


if __name__ == "__main__":
    unittest.main()
