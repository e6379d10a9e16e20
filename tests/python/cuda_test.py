"""What a model on a GPU does and costs. It runs over the stand-in for CUDA, and on a real GPU."""

import copy
import gc
import unittest
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import any_optimizer
import card
import spillway
from card import MIB
from support import OffloadTest, batch, is_offloaded, make_net

WIDTH = 512  # a layer has 1 MiB in fp32


def layers(count: int, width: int = WIDTH) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)])


def weight_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def loss_of(model: nn.Module) -> Tensor:
    first = next(model.parameters())
    x = torch.arange(2 * first.shape[-1], device=first.device).sin().view(2, -1).to(first.dtype)
    loss: Tensor = model(x).float().square().mean()
    return loss


def step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    forward: AbstractContextManager[Any] | None = None,
    micro_batches: int = 1,
) -> Tensor:
    optimizer.zero_grad()
    for _ in range(micro_batches):
        with forward or nullcontext():
            loss = loss_of(model)
        loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return loss.detach()


class CudaTest(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        torch.backends.cudnn.allow_tf32 = False
        # A real GPU loads its kernels on first use, which takes some of its memory.
        loss_of(layers(1).cuda()).backward()  # type: ignore[no-untyped-call]
        gc.collect()
        torch.cuda.empty_cache()
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")
        self.offload = self.roomy()

    def tearDown(self) -> None:
        del self.offload
        self.assertEqual(card.violations(), "")

    def roomy(self, **settings: Any) -> spillway.Offload:
        return spillway.Offload(spill_dirs=[self.folder], host_budget="1GiB", **settings)

    def limit_leaving(self, size_bytes: int) -> int:
        """A `device_limit` under which that much is free, beside its margin."""
        return (card.used_bytes() + size_bytes) * 32 // 31

    def warmed_up(self, model: nn.Module, **how: Any) -> spillway.AdamW:
        optimizer = self.adamw(model)
        model.cuda()
        for _ in range(3):
            step(model, optimizer, **how)
        return optimizer

    def assert_steady(self, done: dict[str, int]) -> None:
        self.assertEqual((done["freed_bytes"], done["card_waits"], done["stream_waits"]), (0, 0, 0))


class Moving(CudaTest):
    def test_a_model_stays_offloaded_wherever_it_goes_and_uses_no_link(self) -> None:
        moves: list[Callable[[nn.Module], nn.Module]] = [
            lambda model: model.to("cuda"),
            nn.Module.half,
            nn.Module.cpu,
            lambda model: model.to(torch.device("cuda", 0), torch.bfloat16, non_blocking=True),
            lambda model: model.to(torch.float32),
            lambda model: model.to(torch.ones(1)),
            nn.Module.cuda,
            nn.Module.double,
        ]
        with self.offload.build():
            model = make_net().requires_grad_(False)
        plain = make_net()
        for move in moves:
            with card.counting(self.offload) as done:
                self.assertIs(move(model), model)
            self.assertEqual((done["up_bytes"], done["down_bytes"]), (0, 0))
            self.assertTrue(all(map(is_offloaded, model.state_dict().values())))
            self.assertIs(model.head.weight, model.embedding.weight)
            self.assert_same(model, move(plain))

    def test_a_move_to_the_card_copies_nothing_and_takes_none_of_it(self) -> None:
        self.offload = self.make_offload(host_budget="4MiB")
        with self.offload.build():
            model = layers(16)
        self.offload.device()
        before = self.offload.stats(), card.used_bytes()
        model.to("cuda")
        self.assertEqual(self.offload.stats().disk_read_bytes, before[0].disk_read_bytes)
        self.assertEqual(card.used_bytes(), before[1])

    def test_training_goes_on_with_its_masters_state_and_gradients(self) -> None:
        def weights_after(interrupt: Callable[[nn.Module], object]) -> dict[str, Any]:
            model = layers(3, 64).bfloat16()
            optimizer = self.adamw(model, lr=1e-5)
            model.cuda()
            for _ in range(12):
                optimizer.zero_grad()
                loss_of(model).backward()  # type: ignore[no-untyped-call]
                interrupt(model)
                self.assertTrue(
                    all(
                        is_offloaded(each.grad)
                        for each in model.parameters()
                        if each.grad is not None
                    )
                )
                optimizer.step()
            return model.state_dict()

        def with_aliases(model: nn.Module) -> None:
            aliases = model.state_dict()
            model.cpu().cuda()
            self.assertTrue(all(each.is_cuda for each in aliases.values()))

        expected = weights_after(lambda _: None)
        self.assert_equal(weights_after(lambda model: model.cpu().cuda()), expected)
        self.assert_equal(weights_after(with_aliases), expected)

    def test_what_was_taken_before_a_move_stays_as_it_was(self) -> None:
        model = make_net()
        optimizer = self.adamw(model)
        self.offload.manage(model)
        taken, running_mean = model.state_dict(), model.norm.running_mean
        expected = copy.deepcopy(taken)
        model.cuda()(batch(0).cuda()).backward()
        optimizer.step()
        self.assert_equal(taken, expected)
        self.assert_equal(running_mean, expected["norm.running_mean"])

    def test_another_memory_format_and_type_keep_it_offloaded_too(self) -> None:
        model = nn.Conv2d(8, 8, 3)
        plain = copy.deepcopy(model)
        self.offload.manage(model)
        for each in (model, plain):
            move: Any = each.to
            move("cuda", memory_format=torch.channels_last).type(torch.float16)
        self.assertTrue(all(map(is_offloaded, model.parameters())))
        self.assertEqual(model.weight.stride(), plain.weight.stride())
        self.assert_same(model, plain)

    def test_a_gpu_that_does_not_exist_changes_nothing(self) -> None:
        model = layers(2)
        self.offload.manage(model)
        with self.assertRaisesRegex(ValueError, "there is no GPU 99"):
            model.cuda(99)
        self.assertTrue(all(each.is_cpu and is_offloaded(each) for each in model.parameters()))


class Traffic(CudaTest):
    def steady_step(self, model: nn.Module, steps: int = 1, **how: Any) -> dict[str, int]:
        optimizer = self.warmed_up(model, **how)
        loss_of(model)  # waits for the uploads that the last step began
        with card.counting(self.offload) as done:
            for _ in range(steps):
                step(model, optimizer, **how)
                loss_of(model)
        self.assert_steady(done)
        return done

    def test_a_weight_goes_up_once_and_its_gradient_down_from_where_it_is(self) -> None:
        for micro_batches in (1, 3):
            self.offload = self.roomy()
            model = layers(8)
            done = self.steady_step(model, micro_batches=micro_batches)
            self.assertEqual(done["up_bytes"], weight_bytes(model))
            self.assertEqual(done["down_bytes"], micro_batches * weight_bytes(model))
            self.assertLess(done["within_bytes"], MIB / 4)

    def test_casts_never_leave_the_card(self) -> None:
        model = layers(8)
        done = self.steady_step(model, forward=torch.autocast("cuda", torch.bfloat16))
        self.assertEqual(done["up_bytes"], weight_bytes(model))
        self.assertEqual(done["down_bytes"], weight_bytes(model))

    def test_casts_take_no_room_between_their_uses(self) -> None:
        model = layers(32)
        self.offload.manage(model, device="cuda")
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda"):
            loss = loss_of(model)
            self.assertLess(torch.cuda.memory_allocated() - before, MIB)
        self.assertTrue(loss.requires_grad)

    def test_a_cast_keeps_its_values_when_its_weight_changes(self) -> None:
        model = layers(3)
        plain = copy.deepcopy(model).cuda()
        optimizers = self.adamw(model, lr=0.1), torch.optim.AdamW(plain.parameters(), lr=0.1)
        for each, optimizer in zip((model.cuda(), plain), optimizers, strict=True):
            with torch.autocast("cuda"):
                loss = loss_of(each)
            each.get_parameter("1.0.weight").data.mul_(2)
            step(each, optimizer)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
        self.assert_equal(*([each.grad for each in side.parameters()] for side in (model, plain)))

    def test_tiles_stay_like_whole_weights(self) -> None:
        self.offload = self.roomy(tile_size="128KiB")
        model = layers(4)
        done = self.steady_step(model)
        self.assertEqual(done["up_bytes"], weight_bytes(model))
        self.assertEqual(done["down_bytes"], weight_bytes(model))
        self.assertLess(done["within_bytes"], MIB / 4)

    def test_tiles_that_do_not_fit_are_fetched_ahead(self) -> None:
        self.offload = self.roomy(device_budget="2MiB")
        model = layers(2, 2 * WIDTH)
        # A tile is late if a copy still holds its room, which varies from step to step.
        done = self.steady_step(model, steps=8)
        self.assertGreater(done["up_bytes"], 8 * 1.5 * weight_bytes(model))
        self.assertLess(done["late_bytes"], done["up_bytes"] / 10)

    def test_torch_clips_and_unscales_without_the_link(self) -> None:
        for foreach in (True, False):
            model = layers(4)
            plain = copy.deepcopy(model).cuda()
            optimizers = (
                self.adamw(model, eps=1e-5),
                torch.optim.AdamW(plain.parameters(), eps=1e-5),
            )
            norms = []
            for each, optimizer in zip((model.cuda(), plain), optimizers, strict=True):
                scaler = torch.amp.GradScaler(init_scale=2.0**127, backoff_factor=2.0**-120)
                for factor in (1e3, 1):  # the first overflows
                    optimizer.zero_grad()
                    scaler.scale(loss_of(each) * factor * 1e3).backward()  # type: ignore[no-untyped-call]
                    with card.counting(self.offload) as done:
                        scaler.unscale_(optimizer)
                        norms.append(
                            nn.utils.clip_grad_norm_(each.parameters(), 0.1, foreach=foreach)
                        )
                    if factor == 1:
                        self.assertLess(done["up_bytes"] + done["down_bytes"], 1024)
                    scaler.step(optimizer)
                    scaler.update()
                self.assertEqual(scaler.get_scale(), 2.0**7)
            torch.testing.assert_close(norms[1], norms[3], rtol=1e-5, atol=0)
            self.assert_close(model, plain)

    def test_a_gradient_that_someone_else_has_is_taken_as_it_is_then(self) -> None:
        model = layers(1)
        optimizer = self.adamw(model)
        weight: Any = model.cuda().get_parameter("0.0.weight")
        seen: list[Tensor] = []
        weight.register_hook(lambda gradient: seen.append(gradient.detach()))
        expected = torch.zeros(WIDTH, WIDTH, device="cuda")
        for _ in range(20):
            loss_of(model).backward()  # type: ignore[no-untyped-call]
            expected += seen[-1]
            seen[-1].fill_(torch.nan)
        self.assert_equal(weight.grad, expected)
        optimizer.step()

    def test_without_a_budget_little_is_pinned(self) -> None:
        self.offload = spillway.Offload(spill_dirs=[self.folder], threads=2)
        self.warmed_up(layers(8))
        self.assertLess(self.offload.stats().pinned_bytes, 256 * MIB)


class Frozen(CudaTest):
    def test_weights_from_a_file_go_up_in_their_small_form_and_are_never_written(self) -> None:
        torch.manual_seed(0)
        plain = {str(i): torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8) for i in range(24)}
        safetensors.torch.save_file(plain, self.folder / "int8.safetensors")
        offload = self.make_offload(host_budget="4MiB", device_budget="2MiB")
        with offload.build():
            weights = safetensors.torch.load_file(self.folder / "int8.safetensors", "cuda")

        def gradient(matrices: dict[str, Tensor]) -> Tensor:
            x = first = torch.ones(2, WIDTH, device=matrices["0"].device, requires_grad=True)
            for name in plain:
                x = (x @ matrices[name].to(x.dtype) / 200).tanh()
            return torch.autograd.grad(x.sum(), first)[0].cpu()

        gradient(weights)
        with card.counting(offload) as done:
            found = gradient(weights)
        torch.testing.assert_close(found, gradient(plain), rtol=1e-3, atol=1e-6)
        self.assertLessEqual(done["weights_up_bytes"], 2 * 24 * WIDTH * WIDTH)
        self.assertEqual(offload.stats().disk_written_bytes, 0)

    def test_only_chosen_experts_go_up_and_they_train(self) -> None:
        offload = self.roomy(device_budget="8MiB")
        torch.manual_seed(0)
        plain = nn.ParameterList([torch.randn(16, WIDTH, WIDTH) / 32])
        model = copy.deepcopy(plain)
        offload.manage(model, device="cuda")
        for chosen in ([1, 1, 5], [9, 12, 12]):
            found: list[tuple[Tensor, ...]] = []
            with card.counting(offload) as done:
                for experts in (model[0], plain[0]):
                    x = torch.ones(3, WIDTH, device=experts.device, requires_grad=True)
                    counts = torch.bincount(torch.tensor(chosen), minlength=16)
                    y = torch._grouped_mm(x, experts, counts.cumsum(0).int().to(x.device))
                    found.append(torch.autograd.grad(y.square().sum(), [x, experts]))
            self.assertEqual(done["weights_up_bytes"], 2 * MIB)
            for own, expected in zip(*found, strict=True):
                torch.testing.assert_close(own.cpu().clone(), expected, rtol=1e-3, atol=1e-3)


class Interleaving(CudaTest):
    """The card holds a third of the weights."""

    def train(
        self, work: Callable[[nn.Module], Tensor], *, plain: bool = False, **settings: Any
    ) -> tuple[list[Tensor], Counter[str]]:
        """Returns the losses and the weights, and what the last step did."""
        offload = self.roomy(**{"device_budget": "6MiB"} | settings)
        model = layers(72, WIDTH // 2)
        offload.manage(model, device="cuda")
        optimizer = self.adamw(model, offload=offload)
        scaler = torch.amp.GradScaler("cuda")

        def scaled(_: int) -> Tensor:
            loss = work(model)
            torch.autograd.backward(scaler.scale(loss))
            return loss.detach()

        found: list[Tensor] = []
        for _ in range(3):
            with card.counting(offload) as done:
                found += map(scaled, range(4)) if plain else offload.interleave(scaled, range(4))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return found + [each.detach().cpu() for each in model.parameters()], done

    def test_weights_go_up_twice_and_gradients_down_once_with_the_plain_loops_bits(self) -> None:
        def work(model: Any) -> Tensor:
            x = torch.arange(WIDTH, device="cuda").sin().view(2, -1)
            with torch.autocast("cuda"):
                for first in range(0, len(model), 2):
                    x = x + checkpoint(model[first : first + 2], x, use_reentrant=False)
            return x.float().square().mean()

        found, done = self.train(work)
        self.assert_equal(found, self.train(work, plain=True)[0])
        size = weight_bytes(layers(72, WIDTH // 2))
        self.assertLess(done["up_bytes"], 2 * size)
        self.assertEqual(done["gradients_down_bytes"], size)
        self.assertEqual((done["freed_bytes"], done["card_waits"]), (0, 0))

    def test_a_hook_may_change_a_gradient_that_is_being_summed(self) -> None:
        hooked: set[nn.Module] = set()

        def decay(weight: Any) -> None:
            weight.grad.add_(weight.detach(), alpha=100.0)

        def work(model: Any) -> Tensor:
            if model not in hooked:
                model[9][0].weight.register_post_accumulate_grad_hook(decay)
                hooked.add(model)
            return loss_of(model)

        self.assert_equal(self.train(work)[0], self.train(work, plain=True)[0])

    def test_they_follow_the_callers_stream_and_dropout_is_the_same_for_any_budget(self) -> None:
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

        def work(model: nn.Module) -> Tensor:
            self.assertEqual(torch.cuda.current_stream(), stream)
            return loss_of(model) * torch.dropout(torch.ones(64, device="cuda"), 0.5, True).mean()

        with torch.cuda.stream(stream):
            found, done = self.train(work)
            roomy, alone = self.train(work, device_budget="64MiB", spill_activations=True)
            self.assert_equal(found, roomy)
            self.assertGreater(len({each.item() for each in found[:4]}), 1)
        self.assertLess(alone["weights_up_bytes"], done["weights_up_bytes"])
        self.assertEqual(alone["weights_up_bytes"], weight_bytes(layers(72, WIDTH // 2)))


@unittest.skipUnless(card.IS_STAND_IN, "only the stand-in counts calls")
class Calls(CudaTest):
    def test_an_operation_on_a_resident_weight_calls_the_runtime_no_more_than_plain(self) -> None:
        model = layers(8)
        plain = copy.deepcopy(model).cuda()
        self.offload.manage(model, device="cuda")
        calls = []
        for each in (plain, model):
            for _ in range(8):
                with torch.no_grad(), card.counting(self.offload) as done:
                    loss_of(each)
            calls.append(done["calls"])
        self.assertEqual(calls[1], calls[0])


class Sharing(CudaTest):
    """These also run under each of torch's allocators."""

    def test_a_cache_miss_frees_nothing_while_there_is_room(self) -> None:
        model = layers(16)
        optimizer = self.warmed_up(model)
        held = self.offload.stats().device.used_bytes
        for _ in range(3):
            torch.cuda.empty_cache()
            with card.counting(self.offload) as done:
                card.block(30 * MIB)
                self.assertGreaterEqual(self.offload.stats().device.used_bytes, held)
                step(model, optimizer)
            self.assertLessEqual(done["weights_up_bytes"], 2 * weight_bytes(model))
            self.assertEqual(done["freed_bytes"], 0)

    def test_under_a_limit_it_gives_way_by_what_is_needed_and_then_is_steady(self) -> None:
        limit = self.limit_leaving(160 * MIB)
        self.offload = self.roomy(device_limit=limit)
        model = layers(160)
        optimizer = self.warmed_up(model)
        held = self.offload.stats().device.used_bytes
        self.assertGreater(held, 100 * MIB)
        others = card.block(60 * MIB)
        self.assertLessEqual(card.used_bytes(), limit)
        self.assertGreater(self.offload.stats().device.used_bytes, held - others.nbytes - 16 * MIB)
        for _ in range(2):
            step(model, optimizer)
        with card.counting(self.offload) as done:
            step(model, optimizer)
        self.assert_steady(done)
        self.assertLessEqual(card.used_bytes(), limit)

    def test_torch_gets_all_that_spillway_holds_before_it_runs_out(self) -> None:
        model = layers(64)
        optimizer = self.warmed_up(model)
        card.block(card.free_bytes() + 32 * MIB)
        self.assertTrue(step(model, optimizer).isfinite())

    def test_a_card_that_is_too_small_names_the_way_out_and_changes_nothing(self) -> None:
        model, twin = layers(4), layers(4)
        optimizers = self.warmed_up(model), self.warmed_up(twin)
        too_many = torch.cuda.mem_get_info()[1] // (4 * WIDTH)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "card is too small.*smaller batch"):
            model(torch.zeros(1, WIDTH, device="cuda").expand(too_many, -1).contiguous())
        step(model, optimizers[0])
        step(twin, optimizers[1])
        self.assert_same(model, twin)

    def test_a_budget_that_is_too_small_does_too(self) -> None:
        self.offload = self.roomy(device_budget="1MiB")
        model = nn.Conv1d(WIDTH, WIDTH, 3)
        expected = copy.deepcopy(model).cuda()
        self.offload.manage(model, device="cuda")
        x = torch.ones(1, WIDTH, 4, device="cuda")
        with self.assertRaisesRegex(torch.OutOfMemoryError, r"set device_budget to 3\d+ KiB"):
            model(x)
        self.offload.set_budgets(device="4MiB")
        self.assert_equal(model(x), expected(x))


class Streams(CudaTest):
    def test_forward_on_a_side_stream_gives_no_warning_and_no_wait_between_streams(self) -> None:
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
                ctx.save_for_backward(x)
                return x @ weight

            @staticmethod
            def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
                return None, ctx.saved_tensors[0].T @ gradients[0]

        model = layers(4)
        optimizer = self.warmed_up(model)
        weight = model.get_parameter("0.0.weight")
        streams = []
        weight.register_post_accumulate_grad_hook(
            lambda _: streams.append(torch.cuda.current_stream())
        )  # type: ignore[no-untyped-call]
        first, second = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.stream(first):
            step(model, optimizer)
        with torch.cuda.stream(second):
            Product.apply(torch.ones(2, WIDTH, device="cuda"), weight).sum().backward()
        step(model, optimizer)
        self.assertEqual(streams, [first, second, torch.cuda.default_stream()])

    def test_a_graph_is_captured_while_spillway_is_busy(self) -> None:
        self.offload = self.roomy(device_budget="4MiB", spill_activations=True)
        model = layers(16)
        optimizer = self.warmed_up(model)
        x = torch.ones(1024, device="cuda", requires_grad=True)
        graph = torch.cuda.CUDAGraph()
        before = self.offload.stats().steps
        with torch.cuda.graph(graph):
            y = (x * 2).exp().sin()
            # An update, and the uploads that follow it, keep Spillway's threads at work meanwhile.
            with ThreadPoolExecutor(1) as beside:
                beside.submit(optimizer.step).result()
            self.offload.synchronize()
        self.assertEqual(self.offload.stats().steps, before + 1)
        x.data.fill_(0.5)
        graph.replay()
        torch.testing.assert_close(y.detach().cpu(), torch.ones(1024).exp().sin())
        self.assertTrue(step(model, optimizer).isfinite())

    def test_an_offloaded_tensor_is_refused_in_a_graph(self) -> None:
        weight = torch.ones(1024, device="cuda")
        self.offload.manage(weight)
        x = torch.ones(1024, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(2)
            with self.assertRaisesRegex(RuntimeError, "capturing a CUDA graph"):
                x.add_(weight)


class Recurrent(CudaTest):
    def train(
        self, module: nn.RNNBase, optimizer: torch.optim.Optimizer, cast: bool = False
    ) -> list[Tensor]:
        losses = []
        x = torch.arange(5 * 3 * 24, device="cuda").sin().view(5, 3, 24)
        for _ in range(3):
            module.flatten_parameters()
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=cast):
                output = module(x)[0]
            self.assertIn("Cudnn", output.grad_fn.name())
            loss = output.float().square().mean()
            loss.backward()
            losses.append(loss.detach())
            optimizer.step()
        return losses

    def test_they_run_on_cudnn_with_flat_weights_however_they_got_there(self) -> None:
        def make(kind: type[Any], **options: Any) -> Any:
            torch.manual_seed(0)
            return kind(24, 32, num_layers=2, **options)

        for kind, options, cast in (
            (nn.LSTM, {}, False),
            (nn.LSTM, {"proj_size": 16, "bidirectional": True}, False),
            (nn.LSTM, {}, True),
            (nn.GRU, {"bias": False}, False),
            (nn.RNN, {"nonlinearity": "relu"}, False),
        ):
            plain = make(kind, **options).cuda()
            expected = self.train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-5), cast)
            with self.offload.build(device="cuda"):
                built = make(kind, **options)
            moved = make(kind, **options)
            for module in (built, moved, make(kind, **options).cuda()):
                with self.subTest(kind=kind, options=options, cast=cast):
                    optimizer = self.adamw(module, eps=1e-5)
                    found = self.train(module.cuda(), optimizer, cast)
                    torch.testing.assert_close(found, expected, rtol=1e-3 if cast else 1e-5, atol=0)
                    self.assertTrue(all(map(is_offloaded, module.parameters())))

    def test_flattening_keeps_the_masters_and_a_checkpoint_resumes(self) -> None:
        def make() -> tuple[nn.LSTM, spillway.AdamW]:
            torch.manual_seed(0)
            module = nn.LSTM(24, 32).half()
            return module, self.adamw(module, lr=1e-5)

        def run(module: nn.LSTM, optimizer: spillway.AdamW) -> None:
            for _ in range(6):
                optimizer.zero_grad()
                module.cuda()(torch.ones(2, 1, 24, device="cuda").half())[0].sum().backward()
                optimizer.step()

        straight, resumed = make(), make()
        run(*straight)
        spillway.save_checkpoint(self.folder / "saved", *straight)
        spillway.load_checkpoint(self.folder / "saved", *resumed)
        run(*straight)
        run(*resumed)
        self.assert_same(resumed[0], straight[0])


class OtherOptimizers(CudaTest):
    def test_they_run_on_the_card_and_their_state_crosses_the_link_once_each_way(self) -> None:
        for name in ("Adam", "RMSprop foreach", "SGD foreach", "Adafactor", "Muon"):
            with self.subTest(name):
                offload = self.roomy(device_budget="2MiB")
                model, plain = any_optimizer.make_stack(), any_optimizer.make_stack().cuda()
                offload.manage(model, device="cuda")
                optimizers = [any_optimizer.make_optimizer(name, each) for each in (model, plain)]
                any_optimizer.run(model, optimizers[0], range(2))
                offload.synchronize()
                before = offload.stats().device.traffic_by_role["optimizer_state"]
                any_optimizer.run(model, optimizers[0], range(2, 3))
                offload.synchronize()
                after = offload.stats().device.traffic_by_role["optimizer_state"]
                any_optimizer.run(plain, optimizers[1], range(3))
                self.assert_same(model, plain)
                state = any_optimizer.arrays_of(optimizers[0])
                self.assertTrue(all(each.is_cuda and is_offloaded(each) for each in state))
                state_bytes = sum(each.nbytes for each in state)
                # Adafactor has only vectors, which it uses again after its temporaries.
                trips = 2 if name == "Adafactor" else 1
                self.assertLessEqual(after.bytes_in - before.bytes_in, trips * state_bytes)
                self.assertEqual(after.bytes_out - before.bytes_out, state_bytes)

    def test_one_resumes_there_from_a_checkpoint_with_a_clipped_gradient(self) -> None:
        model, plain = layers(3), layers(3).cuda()
        self.offload.manage(model, device="cuda")
        for each in (model, plain):
            optimizer = torch.optim.Adamax(each.parameters())
            step(each, optimizer)
            spillway.save_checkpoint(self.folder / "saved", each, optimizer)
            optimizer = torch.optim.Adamax(each.parameters())
            spillway.load_checkpoint(self.folder / "saved", each, optimizer)
            torch._foreach_mul_([parameter.grad for parameter in each.parameters()], 0.3)  # type: ignore[misc]
            optimizer.step()
        self.assert_same(model, plain)


if __name__ == "__main__":
    unittest.main()
