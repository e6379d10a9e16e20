"""Interleaved micro-batches beside the plain loop, which they have to match to the bit."""

import contextlib
import contextvars
import ctypes
import functools
import io
import os
import random
import re
import signal
import threading
import time
import unittest
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import peft
import peft.helpers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import spillway
from support import OffloadTest, running_threads

hf: Any = transformers
hf.logging.set_verbosity_error()

COUNT = 4
WIDTH = 128
# For work that runs as in the plain loop. What reading ahead wastes depends on timing.
NO_READ_AHEAD: dict[str, Any] = {"thresholds": {"min_spill_size": 0, "prefetch_depth": 0}}
Work = Callable[[Any, int], Any]


def seeded(index: int) -> torch.Generator:
    return torch.Generator().manual_seed(index)


def tokens(index: int) -> Tensor:
    """The micro-batches differ in length."""
    return torch.randint(1, 64, (1, 6 - index % 3), generator=seeded(index))


def rows(index: int, count: int = 3) -> Tensor:
    return torch.randn(count, WIDTH, generator=seeded(index))


def llama(kind: str = "Llama", **options: Any) -> Any:
    usual = {"vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    usual |= {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(hf, f"{kind}Config")(use_cache=False, **usual | options)
    return hf.AutoModelForCausalLM.from_config(config)


def recomputing(model: Any, *, reentrant: bool) -> Any:
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def backward(loss: Tensor) -> float:
    torch.autograd.backward(loss / COUNT)
    return loss.item()


def predict(model: Any, index: int) -> float:
    return backward(model(input_ids=tokens(index), labels=tokens(index)).loss)


def regress(model: Any, index: int) -> float:
    return backward(model(rows(index)).square().mean())


class Block(nn.Module):
    def __init__(self, *more: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=not more), *more, nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)  # type: ignore[no-any-return]


def stack(block: Callable[[], nn.Module] = Block) -> nn.Sequential:
    return nn.Sequential(*[block() for _ in range(24)])


class Experts(nn.Module):
    """Runs only those that a row has chosen, and leaves its auxiliary loss in an attribute."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 5)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x: Tensor) -> Tensor:
        weight, chosen = self.router(x).softmax(1).max(1)
        self.auxiliary = weight.square().mean()
        for index in chosen.unique().tolist():
            own = (chosen == index).nonzero().squeeze(1)
            x = x.index_add(0, own, self.experts[index](x[own]).tanh() * weight[own, None])
        return x


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def level(inputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, 48, 3, padding=1), nn.BatchNorm2d(48), nn.SiLU())

        self.down = nn.ModuleList(level(48 if i else 3) for i in range(6))
        self.up = nn.ModuleList(level(96) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := level(x) for level in self.down]
        for level in self.up:
            x = level(torch.cat([x, skips.pop()], 1))
        return x


@dataclass
class Outcome:
    results: list[Any]
    state: dict[str, Tensor]
    stats: spillway.Stats
    moved_bytes: int  # in the last step


def moved_bytes(offload: spillway.Offload) -> int:
    offload.synchronize()
    stats = offload.stats()
    return stats.disk_read_bytes + stats.disk_written_bytes


class InterleaveTest(OffloadTest):
    def train(
        self, make: Callable[[], Any], work: Work, *, plain: bool = False, **settings: Any
    ) -> Outcome:
        count, steps = settings.pop("count", COUNT), settings.pop("steps", 3)
        offload = self.make_offload(**{"log_length": 1} | settings)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = make().train()
        offload.manage(model)
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = spillway.AdamW(trained, lr=2e-5, offload=offload)
        results = []
        for step in range(steps):
            before = moved_bytes(offload)
            batches = range(step * count, (step + 1) * count)
            if plain:
                results += [work(model, index) for index in batches]
            else:
                results += offload.interleave(lambda index: work(model, index), batches)
            offload.synchronize()
            optimizer.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
        moved = moved_bytes(offload) - before
        state = {name: each.clone() for name, each in model.state_dict().items()}
        return Outcome(results, state, offload.stats(), moved)

    def assert_as_plain(
        self, make: Callable[[], Any], work: Work, most_traffic: float = 0.75, **settings: Any
    ) -> Outcome:
        """`most_traffic` is a share of the plain loop's."""
        expected = self.train(make, work, plain=True, **settings)
        found = self.train(make, work, **settings)
        self.assert_equal(found.results, expected.results)
        self.assert_equal(found.state, expected.state)
        self.assertLess(found.moved_bytes / expected.moved_bytes, most_traffic)
        return found


class Models(InterleaveTest):
    def test_sixteen_cost_about_the_traffic_of_one(self) -> None:
        def make() -> Any:
            return recomputing(llama(), reentrant=False)

        one = self.train(make, predict, plain=True, count=1)
        many = self.assert_as_plain(make, predict, 0.25, count=16)
        self.assertEqual(many.stats.group_size, 16)
        self.assertLess(many.moved_bytes / one.moved_bytes, 1.25)

    def test_a_decoder_as_it_is_recomputed_tied_and_adapted(self) -> None:
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        for name, make in {
            "as it is": llama,
            "reentrant": lambda: recomputing(llama(), reentrant=True),
            "tied in bf16": lambda: llama(
                tie_word_embeddings=True, num_hidden_layers=12
            ).bfloat16(),
            "lora": lambda: peft.get_peft_model(llama(num_hidden_layers=12), lora),
        }.items():
            with self.subTest(name):
                self.assert_as_plain(make, predict)

    def test_an_encoder_and_a_decoder(self) -> None:
        config = hf.T5Config(
            vocab_size=64, d_model=WIDTH, d_kv=32, d_ff=2 * WIDTH, num_layers=3, num_heads=4
        )
        config.update({"dropout_rate": 0.0, "decoder_start_token_id": 0, "use_cache": False})
        self.assert_as_plain(lambda: hf.T5ForConditionalGeneration(config), predict)

    def test_a_vision_transformer(self) -> None:
        sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
        config = hf.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=8, **sizes)

        def classify(model: Any, index: int) -> float:
            image = torch.randn(1, 3, 8, 8, generator=seeded(index))
            return backward(model(image, labels=torch.tensor([index % 2])).loss)

        self.assert_as_plain(lambda: hf.ViTForImageClassification(config), classify)

    def test_a_unet_with_batch_norm_and_noise_that_is_drawn_beforehand(self) -> None:
        def denoise(model: Any, _: int) -> float:
            return backward(model(torch.randn(2, 3, 3, 3) * random.random()).square().mean())

        self.assert_as_plain(UNet, denoise)

    def test_experts_that_only_some_micro_batches_use(self) -> None:
        def work(model: Any, index: int) -> float:
            loss = model(rows(index)).square().mean()
            return backward(loss + sum(layer.auxiliary for layer in model))

        self.assert_as_plain(lambda: nn.Sequential(*[Experts() for _ in range(10)]), work, 0.9)

    def test_fused_experts_with_their_routers_loss(self) -> None:
        options = {"num_local_experts": 3, "intermediate_size": 64, "output_router_logits": True}
        self.assert_as_plain(lambda: llama("Mixtral", **options), predict)

    def test_layers_that_some_micro_batches_leave_out(self) -> None:
        def work(model: Any, index: int) -> float:
            x = rows(index)
            for place, layer in enumerate(model):
                x = x if (place + index) % 5 == 0 else layer(x)
            return backward(x.square().mean())

        self.assert_as_plain(stack, work, 0.9)

    def test_tiles(self) -> None:
        def make() -> Any:
            return llama(vocab_size=640, tie_word_embeddings=True)

        self.assert_as_plain(make, predict, tile_size="256KiB")

    def test_autocast_and_loss_scaling(self) -> None:
        def work(model: Any, index: int) -> float:
            with torch.autocast("cpu", torch.bfloat16):
                x = model(model[0](rows(index)))  # two uses share a cast
            return backward(x.float().square().mean() * 1024)

        self.assert_as_plain(stack, work)

    def test_the_update_works_ahead_under_the_interleaved_backward_pass(self) -> None:
        def work(model: Any, index: int) -> float:
            return backward(model(rows(index).bfloat16()).float().square().mean())

        settings = {"log_length": 4, "update_ahead": True, "steps": 6, "host_budget": "1400KiB"}
        found = self.assert_as_plain(lambda: stack().bfloat16(), work, 2, **settings)
        self.assertEqual(found.stats.group_size, COUNT)
        self.assertGreater(found.stats.ahead_elements, 0)


class Randomness(InterleaveTest):
    def test_dropout_is_the_same_for_any_budget_and_with_recomputation(self) -> None:
        def make() -> nn.Module:
            return nn.Sequential(nn.Dropout(0.2), *stack(lambda: Block(nn.Dropout(0.2))))

        def work(model: Any, _: int) -> float:
            return backward(model(rows(0)).square().mean() * (1 + random.random()))

        def recomputed(model: Any, _: int) -> float:
            x = checkpoint(model[:13], rows(0), use_reentrant=False)
            x = checkpoint(model[13:], x, use_reentrant=True)
            return backward(x.square().mean() * (1 + random.random()))

        tight = self.train(make, work)
        roomy = self.train(make, work, host_budget="64MiB")
        self.assertEqual((tight.stats.group_size, roomy.stats.group_size), (COUNT, 1))
        self.assertEqual(len(set(tight.results)), len(tight.results))
        for other in (roomy, self.train(make, recomputed)):
            self.assertEqual(other.results, tight.results)
            self.assert_equal(other.state, tight.state)

    def test_each_micro_batch_and_each_call_draws_other_numbers(self) -> None:
        def work(model: Any, index: int) -> list[float]:
            regress(model, index)
            return [torch.rand(()).item(), random.random(), np.random.rand()]

        drawn = [number for each in self.train(stack, work).results for number in each]
        self.assertEqual(len(set(drawn)), len(drawn))

    def test_work_that_sets_a_seed_gets_the_plain_loops_numbers(self) -> None:
        def work(model: Any, index: int) -> float:
            torch.manual_seed(100 + index)
            return regress(model, index)

        self.assert_as_plain(lambda: stack(lambda: Block(nn.Dropout(0.2))), work)


class SharedState(InterleaveTest):
    """Where the order of the plain loop shows, the micro-batches keep it."""

    def test_two_backward_passes(self) -> None:
        self.assert_as_plain(stack, lambda *given: regress(*given) + regress(given[0], 9), 1.05)

    def test_a_block_that_reentrant_recomputation_uses_twice(self) -> None:
        def work(model: Any, index: int) -> float:
            x = rows(index).requires_grad_()
            for layer in (*model[:5], model[1], *model[5:]):
                x = checkpoint(layer, x, use_reentrant=True)
            return backward(x.square().mean())

        self.assert_as_plain(stack, work, 0.9)

    def test_running_statistics_that_a_micro_batch_updates_twice(self) -> None:
        def work(model: Any, index: int) -> float:
            return backward((model(rows(index)) * model(rows(index + 1))).mean())

        self.assert_as_plain(lambda: stack(lambda: Block(nn.BatchNorm1d(WIDTH))), work, 1.05)

    def test_a_buffer_that_is_read_first_and_written_last(self) -> None:
        def make() -> nn.Module:
            model = stack()
            model.register_buffer("memory", torch.zeros(WIDTH))
            return model

        def in_place(model: Any, index: int) -> float:
            x = model(rows(index) + model.memory)
            model.memory.copy_(x[0].detach().tanh())
            return backward(x.square().mean())

        def assigned(model: Any, index: int) -> float:
            x = model(rows(index) + model.memory)
            model.memory = x[0].detach().tanh()
            return backward(x.square().mean())

        for work in (in_place, assigned):
            self.assert_as_plain(make, work, 1.05)

    def test_work_that_looks_at_a_gradient(self) -> None:
        def work(model: Any, index: int) -> float:
            regress(model, index)
            return float(model[20].layers[0].weight.grad.sum())

        self.assert_as_plain(stack, work, 1.05)

    def test_a_pass_with_the_adapters_turned_off(self) -> None:
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)

        def work(model: Any, index: int) -> float:
            with torch.no_grad(), model.disable_adapter():
                reference = model(tokens(index)).logits
            return backward((model(tokens(index)).logits - reference).square().mean())

        self.assert_as_plain(lambda: peft.get_peft_model(llama(), lora), work, 1.05)

    def test_weights_that_are_swapped_for_one_pass(self) -> None:
        def work(model: Any, index: int) -> float:
            halved = {"3.layers.0.weight": model[3].layers[0].weight.detach() / 2}
            with torch.no_grad():
                teacher = torch.func.functional_call(model, halved, rows(index))
            return backward((model(rows(index)) - teacher).square().mean())

        self.assert_as_plain(stack, work, 1.05, **NO_READ_AHEAD)

    def test_a_hook_for_one_pass(self) -> None:
        def work(model: Any, index: int) -> float:
            with model[20].register_forward_hook(lambda *given: given[2] * (index + 2)):
                return regress(model, index)

        self.assert_as_plain(stack, work, 1.05, **NO_READ_AHEAD)

    def test_adapters_that_are_scaled_for_one_pass(self) -> None:
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)

        def work(model: Any, index: int) -> float:
            with peft.helpers.rescale_adapter_scale(model, 0.5):
                return predict(model, index)

        self.assert_as_plain(
            lambda: peft.get_peft_model(llama(), lora), work, 1.05, **NO_READ_AHEAD
        )

    def test_a_choice_of_kernels_ends_with_its_block(self) -> None:
        def work(model: Any, index: int) -> float:
            with sdpa_kernel(SDPBackend.MATH):
                loss = model(input_ids=tokens(index), labels=tokens(index)).loss
            return backward(loss)

        self.assert_as_plain(llama, work)
        self.assertTrue(torch.backends.cuda.flash_sdp_enabled())  # type: ignore[no-untyped-call]

    def test_a_total_that_is_added_to_after_backward(self) -> None:
        def work(model: Any, index: int) -> float:
            loss = model(rows(index)).square().mean()
            torch.autograd.backward(loss)
            totals[model] += loss.item()
            return totals[model]

        totals: defaultdict[nn.Module, float] = defaultdict(float)
        self.assert_as_plain(stack, work)

    def test_a_part_that_is_frozen_for_one_of_two_passes(self) -> None:
        def work(model: Any, index: int) -> float:
            first = regress(model[:12], index)
            model[:12].requires_grad_(requires_grad=False)
            second = backward(model[:12](model[12:](rows(index))).square().mean())
            model[:12].requires_grad_(requires_grad=True)
            return first + second

        self.assert_as_plain(stack, work, 0.9)

    def test_a_generator_that_every_layer_draws_from(self) -> None:
        generators: defaultdict[nn.Module, torch.Generator] = defaultdict(lambda: seeded(0))

        def work(model: Any, index: int) -> float:
            x = rows(index)
            for layer in model:
                x = layer(x) + torch.rand(WIDTH, generator=generators[model])
            return backward(x.square().mean())

        self.assert_as_plain(stack, work, 1.05)

    def test_they_take_no_turns_if_a_list_a_dict_or_an_object_would_be_overwritten(self) -> None:
        outputs: list[Tensor] = []
        inputs: dict[str, Tensor] = {}
        options = SimpleNamespace()

        def make() -> nn.Module:
            model = stack()
            model[0].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
            return model

        def in_a_list(model: Any, index: int) -> float:
            outputs.clear()
            return backward(model(rows(index)).mean() + outputs[0].mean())

        def in_a_dict(model: Any, index: int) -> float:
            inputs["x"] = rows(index)
            return backward((model(inputs["x"]) - inputs["x"]).square().mean())

        def in_an_object(model: Any, index: int) -> float:
            options.scale = 1 / (index + 1)
            return backward(model(rows(index)).square().mean() * options.scale)

        for work, name in (
            (in_a_list, "outputs"),
            (in_a_dict, "inputs"),
            (in_an_object, "options"),
        ):
            with self.subTest(name), contextlib.redirect_stderr(io.StringIO()) as said:
                found = self.train(make, work, steps=2)
                self.assert_equal(found.state, self.train(make, work, plain=True, steps=2).state)
                self.assertRegex(said.getvalue(), f"one after another.*`{name}")

    def test_nor_if_they_are_seen_to_replace_something_in_code_that_cannot_be_read(self) -> None:
        kept = {"scale": 0.0}
        keep = kept.__setitem__

        def work(model: Any, index: int) -> float:
            keep("scale", 1 / (index + 1))
            return backward(model(rows(index)).square().mean() * kept["scale"])

        with contextlib.redirect_stderr(io.StringIO()) as said:
            self.assert_equal(
                self.train(stack, work).state, self.train(stack, work, plain=True).state
            )
        self.assertIn("they change `kept.scale` in code that Spillway cannot", said.getvalue())

    def test_a_result_of_a_later_one_that_a_library_has_kept_is_an_error(self) -> None:
        kept = ctypes.py_object()
        keep = functools.partial(setattr, kept, "value")

        def work(model: nn.Module, has_graph: bool, index: int) -> float:
            with torch.set_grad_enabled(has_graph):
                keep(model.get_submodule("0")(rows(index)) * 2)
            return backward((model(rows(index)) - kept.value).square().mean())

        for has_graph in (True, False):
            model, offload = stack(), self.make_offload()
            offload.manage(model)
            with self.assertRaisesRegex(
                RuntimeError, "micro-batch 1 uses a result of micro-batch 3"
            ):
                offload.interleave(functools.partial(work, model, has_graph), range(COUNT))

    def test_a_cache_that_a_later_one_has_filled_is_no_error(self) -> None:
        @functools.cache
        def mask(_model: nn.Module, size: int) -> Tensor:
            return torch.arange(WIDTH) < size

        def work(model: Any, index: int) -> float:
            return backward(
                (model(rows(index) * mask(model, index)) * mask(model, index + 1)).mean()
            )

        self.assert_as_plain(stack, work)

    def test_they_take_no_turns_if_a_variable_would_be_overwritten(self) -> None:
        total = scale = mean = 0.0

        def adds_across_the_model(model: Any, index: int) -> float:
            nonlocal total
            x = rows(index)
            total += model(x / len(x) + mean).sum().item()
            return regress(model, index)

        def keeps_for_later(model: Any, index: int) -> float:
            nonlocal scale
            scale = 1 / (index + 1)
            return backward(model(rows(index)).square().mean() * scale)

        def only_adds(model: Any, index: int) -> float:
            nonlocal total
            loss = model(rows(index)).square().mean()
            total += float(loss.detach().abs().item()) / COUNT
            return backward(loss)

        for work, name in (
            (adds_across_the_model, "total"),
            (keeps_for_later, "scale"),
            (only_adds, ""),
        ):
            outcomes, totals = [], []
            with contextlib.redirect_stderr(io.StringIO()) as said:
                for plain in (True, False):
                    total = 0.0
                    outcomes.append(self.train(stack, work, plain=plain))
                    totals.append(total)
            expected, found = outcomes
            self.assert_equal(found.state, expected.state)
            self.assertEqual(*totals)
            self.assertEqual(re.findall("assigns `(.*)`", said.getvalue()), [name] if name else [])
            self.assertEqual(found.moved_bytes < 0.75 * expected.moved_bytes, not name)


class Calls(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        # The length of a log would follow the drive's speed, and so would a plan's traffic.
        self.offload = self.make_offload(log_length=1)
        torch.manual_seed(0)
        self.model = stack()
        self.optimizer = self.adamw(self.model)

    def gradients(self) -> list[Tensor]:
        found = [each.grad.clone() for each in self.model.parameters() if each.grad is not None]
        self.optimizer.zero_grad()
        return found

    def interleave(self, work: Callable[[int], Any], count: int = COUNT) -> list[Any]:
        return self.offload.interleave(work, range(count))

    def test_no_micro_batches_one_and_work_without_weights(self) -> None:
        self.assertEqual(self.interleave(str, 0), [])
        self.assertEqual(self.offload.interleave(str, iter("ab")), ["a", "b"])
        self.assertEqual(
            self.interleave(lambda i: regress(self.model, i), 1), [regress(self.model, 0)]
        )
        with self.assertRaisesRegex(TypeError, "pass the function first"):
            self.offload.interleave([1], str)  # type: ignore[arg-type]

    def test_without_random_layers_the_generators_stay_as_they_were(self) -> None:
        before = torch.get_rng_state(), random.getstate()
        self.interleave(lambda index: regress(self.model, index))
        self.assert_equal(torch.get_rng_state(), before[0])
        self.assertEqual(random.getstate(), before[1])

    def test_they_have_the_callers_modes_and_context(self) -> None:
        variable = contextvars.ContextVar[str]("variable")
        variable.set("the caller's")
        local = threading.local()
        local.mode = "its thread's"

        def work(index: int) -> object:
            output = self.model[0].get_submodule("layers")(self.model(rows(index)))
            return variable.get(), local.mode, output.dtype, output.requires_grad

        with (
            torch.no_grad(),
            torch.autocast("cpu", torch.float16),
            FlopCounterMode(display=False) as mode,
        ):
            found = self.interleave(work)
        self.assertEqual(found, [("the caller's", "its thread's", torch.float16, False)] * COUNT)
        self.assertEqual(mode.get_total_flops(), COUNT * 25 * 2 * 3 * WIDTH * WIDTH)

    def test_a_total_that_is_added_to_before_backward_holds_nobody_up(self) -> None:
        events: list[str] = []
        for _ in range(2):
            total = torch.zeros(())
            events.clear()

            def work(index: int, total: Tensor = total) -> None:
                loss = self.model(rows(index)).square().mean()
                total += loss.detach()
                events.append("forward")
                backward(loss)
                events.append("backward")

            self.interleave(work)
        self.assertEqual(events, ["forward"] * COUNT + ["backward"] * COUNT)
        self.assertEqual(total, sum(self.model(rows(i)).square().mean() for i in range(COUNT)))

    def test_a_stock_optimizers_gradients_keep_their_order_too(self) -> None:
        head = nn.Linear(WIDTH, WIDTH)

        def work(index: int) -> None:
            backward(self.model(head(rows(index))).square().mean())
            backward(head(rows(index)).square().mean())

        for index in range(COUNT):
            work(index)
        expected, head.weight.grad = head.weight.grad, None
        self.interleave(work)
        self.assert_equal(head.weight.grad, expected)

    def test_they_may_share_a_graph_that_was_made_before(self) -> None:
        shared = self.model[:12](rows(9))

        def work(index: int) -> None:
            loss = (self.model[12:](rows(index)) * shared).mean()
            torch.autograd.backward(loss, retain_graph=True)

        for index in range(COUNT):
            work(index)
        expected = self.gradients()
        for _ in range(2):
            self.interleave(work)
            self.assert_equal(self.gradients(), expected)

    def test_a_new_change_of_what_others_have_read_is_an_error_until_they_wait_for_it(self) -> None:
        def work(index: int, memory: Tensor, *, remembers: bool = True) -> None:
            output = self.model(rows(index) + memory)
            backward(output.square().mean())
            if remembers:
                memory.copy_(output[0].detach().tanh())

        def on_new_memory(**options: bool) -> Callable[[int], None]:
            return functools.partial(work, memory=torch.zeros(WIDTH), **options)

        list(map(on_new_memory(), range(COUNT)))
        expected = self.gradients()
        self.interleave(on_new_memory(remembers=False))
        with self.assertRaisesRegex(RuntimeError, "0 and 1 have read and changed a tensor"):
            self.interleave(on_new_memory())
        self.optimizer.zero_grad()
        for _ in range(3):
            self.interleave(on_new_memory())
            self.assert_equal(self.gradients(), expected)

    def test_large_activations_make_the_groups_smaller(self) -> None:
        sizes = []
        for count in (3, 256):
            for _ in range(2):
                self.interleave(lambda i, n=count: backward(self.model(rows(i, n)).mean()))  # type: ignore[misc]
            sizes.append(self.offload.stats().group_size)
        self.assertEqual(sizes, [COUNT, 1])

    def test_they_take_no_more_of_the_drive_than_it_has(self) -> None:
        def work(index: int) -> float:
            return backward(self.model(rows(index, 8)).mean())

        offload = self.make_offload(log_length=1)
        self.model = stack()
        optimizer = self.adamw(self.model, offload=offload)
        work(0)
        offload.set_budgets(disk=offload.stats().disk.used_bytes + 2**20)
        offload.interleave(work, range(16))
        self.assertIn(offload.stats().group_size, range(2, 8))
        optimizer.step()

    def test_a_plan_rehearses_them_and_puts_back_what_they_write(self) -> None:
        calls = torch.zeros(())

        def work(index: int) -> None:
            regress(self.model, index)
            calls.add_(1)

        def step(*, plain: bool = False) -> None:
            _ = list(map(work, range(COUNT))) if plain else self.interleave(work)
            self.optimizer.step()
            self.optimizer.zero_grad()

        plan = self.offload.plan(step)
        self.assertTrue(plan.fits)
        self.assertEqual(calls, 0)
        plain = self.offload.plan(lambda: step(plain=True))
        self.assertLess(plan.disk_read_bytes, 0.75 * plain.disk_read_bytes)

    def assert_ends_them_all(self, error: type[BaseException], fail: Callable[[], Any]) -> None:
        """`fail` is called in the third micro-batch, in the middle of each pass."""
        for index in range(COUNT):
            regress(self.model, index)
        expected = self.gradients()
        for failing in ("forward", "backward", "never"):
            ended, left = [], []

            def work(index: int) -> None:
                try:
                    x = self.model[:12](rows(index))
                    if (index, failing) == (2, "forward"):  # noqa: B023
                        fail()
                    if (index, failing) == (2, "backward"):  # noqa: B023
                        x.register_hook(lambda _: fail())
                    backward(self.model[12:](x).square().mean())
                    ended.append(index)  # noqa: B023
                finally:
                    left.append(index)  # noqa: B023

            if failing == "never":
                self.interleave(work)
                self.assert_equal(self.gradients(), expected)
                continue
            with self.assertRaises(error):
                self.interleave(work)
            self.assertEqual(sorted(left), list(range(COUNT)))
            self.assertEqual(ended, [0] if failing == "forward" else [])
            self.assertNotIn("spillway-batch", running_threads())
            # A step is refused while any weight or gradient is leased.
            self.offload.plan(self.optimizer.step)
            self.optimizer.zero_grad()

    def test_an_exception_ends_them_all(self) -> None:
        self.assert_ends_them_all(ZeroDivisionError, lambda: 1 / 0)

    def test_ctrl_c_ends_them_all(self) -> None:
        def interrupt() -> None:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(10_000):
                time.sleep(0.001)
                torch.zeros(1)

        self.assert_ends_them_all(KeyboardInterrupt, interrupt)

    def test_work_cannot_step_or_interleave(self) -> None:
        for call in (self.optimizer.step, self.optimizer.zero_grad, lambda: self.interleave(str)):
            with self.assertRaisesRegex(RuntimeError, "can only run forward and backward"):
                self.interleave(lambda _, call=call: call())  # type: ignore[misc]


if __name__ == "__main__":
    unittest.main()
