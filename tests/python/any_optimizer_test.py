"""Optimizers that run their own code on managed parameters, beside their plain selves."""

import copy
import functools
import io
import pickle
import unittest
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

import bitsandbytes
import torch
import torchao.optim
from torch import Tensor, nn

import spillway
from any_optimizer import FORMS, arrays_of, backward, make_optimizer, make_stack, run
from support import OffloadTest, is_offloaded, make_net, train

MIB = 1 << 20


def total_bytes(tensors: Any) -> int:
    return sum(each.nbytes for each in tensors)


def torchs_fused_sgd_works(dtype: torch.dtype) -> bool:
    """That of torch 2.11 leaves 16-bit weights on the CPU as they are."""
    weights = nn.Parameter(torch.ones(64, dtype=dtype))
    weights.grad = torch.ones_like(weights)
    torch.optim.SGD([weights], lr=1.0, fused=True).step()
    return not weights.any()


class OwnCode(OffloadTest):
    def pair(self, name: str, dtype: torch.dtype = torch.float32, **shape: int) -> list[Any]:
        """A managed model and its optimizer, and then the plain ones."""
        model, plain = make_stack(dtype, **shape), make_stack(dtype, **shape)
        self.offload.manage(model)
        return [model, make_optimizer(name, model), plain, make_optimizer(name, plain)]

    def traffic(self, work: Callable[[], object]) -> tuple[int, int]:
        before = self.offload.stats()
        work()
        after = self.offload.stats()
        return (
            after.disk_read_bytes - before.disk_read_bytes,
            after.disk_written_bytes - before.disk_written_bytes,
        )

    def test_each_gives_its_own_bits_with_its_state_in_the_store(self) -> None:
        for name in FORMS:
            for dtype in (torch.float32, torch.bfloat16):
                with self.subTest(name, dtype=dtype):
                    if name == "SGD fused" and not torchs_fused_sgd_works(dtype):
                        self.skipTest("this torch's own kernel gives no result to compare with")
                    model, optimizer, plain, reference = self.pair(name, dtype, layers=6)
                    run(model, optimizer, range(3))
                    run(plain, reference, range(3))
                    self.assert_same(model, plain)
                    self.assert_equal(
                        optimizer.state_dict()["state"], reference.state_dict()["state"]
                    )
                    gradients = [each.grad for each in model.parameters() if each.requires_grad]
                    self.assertTrue(all(map(is_offloaded, gradients + arrays_of(optimizer))))
        self.assertGreater(self.offload.stats().disk_read_bytes, 0)
        self.assertLessEqual(self.offload.stats().host.peak_bytes, 2 * MIB)

    def test_each_byte_of_state_is_read_and_written_once(self) -> None:
        # These look at all parameters before they go on with any.
        for name in FORMS.keys() - {"Prodigy", "Adafactor foreach", "Rprop foreach"}:
            with self.subTest(name):
                self.offload = self.make_offload(host_budget="4MiB", thresholds={})
                model, optimizer, _, _ = self.pair(name, layers=24)
                run(model, optimizer, range(3))
                read, written = self.traffic(lambda: run(model, optimizer, range(2)))  # noqa: B023
                weights, state = total_bytes(model.parameters()), total_bytes(arrays_of(optimizer))
                # The weights are read for both passes and the step, and the gradients once.
                self.assertLessEqual(read / 2, 4 * weights + state)
                rewritten = weights if "ScheduleFree" in name else 0  # it works in its gradients
                self.assertLessEqual(written / 2, 1.02 * (2 * weights + state + rewritten))

    def test_gradients_that_the_step_has_used_make_room_and_weights_do_not(self) -> None:
        size = total_bytes(make_stack(layers=32).parameters())
        self.offload = self.make_offload(host_budget=size * 3 // 2, thresholds={})
        model, optimizer, _, _ = self.pair("Adafactor", layers=32)
        run(model, optimizer, range(3))
        before = self.offload.stats().disk.traffic_by_role["parameter"].bytes_in
        _, written = self.traffic(lambda: run(model, optimizer, range(2)))
        self.assertGreater(written, size)
        self.assertEqual(self.offload.stats().disk.traffic_by_role["parameter"].bytes_in, before)

    def test_it_reads_ahead(self) -> None:
        self.offload = self.make_offload(host_budget="6MiB", thresholds={})
        model, optimizer, _, _ = self.pair("RMSprop foreach", layers=32)
        run(model, optimizer, range(3))
        before = self.offload.stats()
        read, _ = self.traffic(lambda: run(model, optimizer, range(2)))
        late = self.offload.stats().demand_read_bytes - before.demand_read_bytes
        self.assertLess(late, 0.1 * read)

    def test_no_form_holds_its_temporaries_for_the_whole_model(self) -> None:
        self.offload = self.make_offload(host_budget="8MiB", chunk_size="256KiB")
        for name in ("Adam foreach", "Adafactor foreach", "Adagrad", "SGD foreach", "Prodigy"):
            with self.subTest(name):
                with self.offload.build():
                    model = make_stack(width=512, layers=96)
                backward(model, 0)
                with self.assert_adds_less_memory(48 * MIB):
                    run(model, make_optimizer(name, model), range(1))

    def test_a_matrix_beyond_the_budget_goes_by_tiles_in_one_pass(self) -> None:
        for name in ("Adam", "AdamW foreach", "AdamW fused", "RMSprop", "SGD", "Adadelta foreach"):
            with self.subTest(name):
                model, optimizer, plain, reference = self.pair(name, width=1024, layers=1)
                for step in range(3):
                    torch.manual_seed(step)
                    for own, other in zip(model.parameters(), plain.parameters(), strict=True):
                        other.grad = torch.randn(other.shape)
                        own.grad = None
                        torch.autograd.backward(own * 1, other.grad)
                    read, _ = self.traffic(optimizer.step)
                    reference.step()
                self.assert_same(model, plain)
                state = total_bytes(arrays_of(optimizer))
                self.assertLess(read, 1.1 * (state + 2 * total_bytes(model.parameters())))

    def test_a_rule_that_needs_such_a_matrix_whole_is_refused_by_name(self) -> None:
        class Whitening(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.sub_(torch.linalg.qr(parameter.grad).Q)

        model = make_stack(width=1024, layers=1)
        self.offload.manage(model)
        backward(model, 0)
        with self.assertRaisesRegex(
            torch.OutOfMemoryError, r"linalg_qr.*0.0.weight.grad.*host_budget"
        ):
            Whitening([model[0][0].weight], {}).step()
        self.assert_same(model, make_stack(width=1024, layers=1))

    def test_lbfgs_runs_its_closure_outside_the_step(self) -> None:
        self.offload = self.make_offload(host_budget="8MiB")
        model, plain = make_stack(layers=3), make_stack(layers=3)
        self.offload.manage(model)
        kept = []
        for each in (plain, model):
            optimizer = torch.optim.LBFGS(each.parameters(), max_iter=4)

            def closure() -> Tensor:
                each.zero_grad()  # noqa: B023
                kept.append(torch.ones(4096))
                return backward(each, 0)  # noqa: B023

            for _ in range(2):
                optimizer.step(closure)  # type: ignore[no-untyped-call]
        self.assert_same(model, plain)
        history = next(iter(optimizer.state.values()))["old_dirs"]
        self.assertEqual({is_offloaded(each) for each in history}, {True})
        self.assertEqual({is_offloaded(each) for each in kept}, {False})

    def test_what_is_put_off_is_never_observable(self) -> None:
        offload = self.offload

        class Looking(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure: Any = None) -> Any:
                seen = []
                count = torch.tensor(1.0)
                for each in self.param_groups[0]["params"]:
                    half = each.grad * 0.5
                    each.sub_(half * count)
                    count += 1
                    seen.append(each.flatten()[:2].tolist())
                    each.mul_(0.9)
                    with offload.lease(each):
                        seen.append(each.flatten()[:2].tolist())
                    each.t().add_(half.t())
                    seen.append((each + 1).numpy().sum())
                    each.data = each - half
                    each.add_(1)
                raise KeyError(seen)

        found = []
        model, plain = make_stack(layers=2), make_stack(layers=2)
        offload.manage(model)
        for each in (model, plain):
            backward(each, 0)
            with self.assertRaises(KeyError) as raised:
                Looking(each.parameters(), {}).step()
            found.append(raised.exception.args)
        self.assertEqual(*found)
        self.assert_same(model, plain)
        self.assertTrue(all(map(is_offloaded, model.parameters())))
        self.assertFalse(is_offloaded(torch.zeros_like(model[0][0].weight)))

    def test_it_may_use_other_threads_and_keep_a_generators_state(self) -> None:
        class Pooled(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure: Any = None) -> Any:
                parameters = self.param_groups[0]["params"]
                entry = self.state[parameters[0]]
                torch.set_rng_state(entry.get("random", torch.manual_seed(0).get_state()))
                for use in (executor.map, pool.map, map_by_queue):
                    torch._foreach_mul_(parameters, torch.rand(()).item())
                    updates = [(each, each.grad * 0.5) for each in parameters]
                    list(use(lambda pair: pair[0].data.sub_(pair[1]), updates))
                entry["random"] = torch.get_rng_state()

        def serve() -> None:
            for call in iter(calls.get, None):
                results.put(call())

        def map_by_queue(function: Any, items: list[Any]) -> list[Any]:
            """It wakes a thread that is running already, with no call of `threading`."""
            for item in items:
                calls.put(functools.partial(function, item))
            return [results.get(timeout=60) for _ in items]

        calls: SimpleQueue[Any] = SimpleQueue()
        results: SimpleQueue[Any] = SimpleQueue()
        executor = self.enterContext(ThreadPoolExecutor(3))
        executor.submit(serve)
        self.addCleanup(calls.put, None)
        pool = self.enterContext(ThreadPool(2))
        model, plain = make_stack(layers=2), make_stack(layers=2)
        self.offload.manage(model)
        for each in (model, plain):
            run(each, Pooled(each.parameters(), {}), range(3))
        self.assert_same(model, plain)

    def test_what_other_threads_have_used_still_goes_into_the_store(self) -> None:
        class Pooled(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                updates = [
                    each.grad * 2 for each in self.param_groups[0]["params"] if each.dim() > 1
                ]
                with ThreadPoolExecutor(2) as executor:
                    return len(updates), executor.submit(count_ordinary, updates).result()

        def count_ordinary(updates: list[Tensor]) -> int:
            for each in updates:
                each.sum()
            return sum(not is_offloaded(each) for each in updates)

        model = make_stack(layers=32)
        self.offload.manage(model)
        backward(model, 0)
        made, ordinary = Pooled(model.parameters(), {}).step()
        self.assertGreaterEqual(made, 32)
        self.assertLessEqual(ordinary, 9)

    def test_steps_that_it_would_wait_for_on_other_threads_are_refused(self) -> None:
        def attempt(place: str) -> None:
            def wait_for_inner() -> None:
                with ThreadPoolExecutor(2) as executor:
                    steps.extend(executor.submit(each.step) for each in inner)

            class Outer(torch.optim.Optimizer):
                def step(self, closure: Any = None) -> Any:
                    if place == "another offload's closure":
                        return torch.optim.RMSprop(other.parameters()).step(wait_for_inner)
                    with (
                        offload.lease(next(model.parameters()))
                        if place == "lease"
                        else nullcontext()
                    ):
                        return closure() if place == "closure" else wait_for_inner()

            model, offload, steps = make_stack(layers=2), self.make_offload(), list[Future[Any]]()
            offload.manage(model)
            self.make_offload().manage(other := make_stack(layers=1))
            inner = torch.optim.RMSprop(model.parameters()), self.adamw(model, offload=offload)
            Outer(model.parameters(), {}).step(wait_for_inner)
            for optimizer, step in zip(inner, steps, strict=True):
                with self.assertRaisesRegex(RuntimeError, "cannot have other threads take steps"):
                    step.result()
                optimizer.step()

        # Each refusal takes a while, so they wait side by side.
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(attempt, ("step", "closure", "lease", "another offload's closure")))

    def test_a_lease_may_outlast_the_step_that_has_taken_it(self) -> None:
        class Leasing(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                leases.close()
                made = torch.zeros(4096)
                leases.enter_context(offload.lease(made))
                return made, made.data_ptr()

        model, offload = make_stack(layers=2), self.offload
        offload.manage(model)
        optimizer = Leasing(model.parameters(), {})
        with ExitStack() as leases:
            for _ in range(3):
                made, address = optimizer.step()
                self.assertEqual(made.data_ptr(), address)
        self.assertTrue(torch.autograd.is_multithreading_enabled())

    def test_new_state_that_it_leases_still_goes_into_the_store(self) -> None:
        def fill(tensor: Tensor) -> None:
            with offload.lease(tensor):
                tensor.fill_(1)

        class Leasing(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                made = [torch.zeros(4096), torch.zeros(4096)]
                fill(made[0])
                with ThreadPoolExecutor(1) as executor:
                    executor.submit(fill, made[1]).result()
                    halved = self.param_groups[0]["params"][0].grad / 2
                    return made, executor.submit(pickle.dumps, halved).result()

        model, offload = make_stack(layers=2), self.offload
        offload.manage(model)
        backward(model, 0)
        made, pickled = Leasing(model.parameters(), {}).step()
        self.assertTrue(all(map(is_offloaded, made)))
        self.assert_equal(made, [torch.ones(4096)] * 2)
        gradient: Any = next(model.parameters()).grad
        self.assert_equal(pickle.loads(pickled), gradient / 2)

    def test_a_pointer_that_it_takes_stays_valid(self) -> None:
        class Pointing(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                copies = [each.grad * 2 for each in self.param_groups[0]["params"]]
                own = [torch.ones(4096), torch.ones(4096)]
                pointers = [own[0].data_ptr(), own[1].untyped_storage().data_ptr()]
                return copies, own, pointers, [each.clone() for each in copies]

        model = make_stack()
        self.offload.manage(model)
        backward(model, 0)
        copies, own, pointers, _ = Pointing(model.parameters(), {}).step()
        self.assertEqual([each.data_ptr() for each in own], pointers)
        self.assertTrue(is_offloaded(copies[0]))

    def test_it_may_keep_a_sparse_tensor_and_pickle_a_temporary(self) -> None:
        class Sparse(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure: Any = None) -> Any:
                for each in self.param_groups[0]["params"]:
                    if last := self.state[each]:
                        each.view(-1).sub_(last["largest"].to_dense(), alpha=0.1)
                    halved = pickle.loads(pickle.dumps(each.grad / 2)).flatten()
                    values, places = halved.topk(min(600, each.numel()))
                    self.state[each]["largest"] = torch.sparse_coo_tensor(
                        places[None], values * 2, halved.shape, check_invariants=True
                    )

        model, plain = make_stack(layers=2), make_stack(layers=2)
        self.offload.manage(model)
        for each in (model, plain):
            run(each, Sparse(each.parameters(), {}), range(3))
        self.assert_same(model, plain)

    def test_quantized_state_goes_into_the_store_and_comes_back(self) -> None:
        for make in (bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW8bit):
            with self.subTest(make.__module__), torch.compiler.set_stance("force_eager"):
                model, plain = make_stack(layers=6), make_stack(layers=6)
                self.offload = self.make_offload(host_budget="4MiB")
                self.offload.manage(model)
                for each in (model, plain):
                    run(each, optimizer := make(each.parameters()), range(2))
                    torch.save(optimizer.state_dict(), self.folder / "state.pt")
                    optimizer = make(each.parameters())
                    optimizer.load_state_dict(torch.load(self.folder / "state.pt"))
                    run(each, optimizer, range(2, 4))
                    stats = self.offload.stats()
                    stored = [
                        tier.bytes_by_role["optimizer_state"] for tier in (stats.host, stats.disk)
                    ]
                    self.assertTrue(
                        each is plain or sum(stored) >= total_bytes(model.parameters()) / 2.1
                    )
                self.assert_same(model, plain)

    def test_other_dtypes_and_unused_parameters(self) -> None:
        for dtype in (torch.float64, torch.float16):
            model, optimizer, plain, reference = self.pair("SGD foreach", dtype, layers=3)
            for each, own in ((model, optimizer), (plain, reference)):
                run(each[:2], own, range(2))
                run(each, own, range(2))
            self.assert_same(model, plain)
            self.assertTrue(is_offloaded(model[0][0].weight.grad))

    def test_muon_beside_the_fused_adamw_under_one_clip(self) -> None:
        model, plain = make_stack(), make_stack()
        self.offload.manage(model)
        norms: list[list[float]] = []
        for each in (model, plain):
            muon = torch.optim.Muon([p for p in each.parameters() if p.dim() > 1], ns_steps=1)
            adamw = torch.optim.AdamW([p for p in each.parameters() if p.dim() == 1])
            if each is model:
                self.offload.manage(adamw)
            norms.append([])
            for step in range(4):
                each.zero_grad()
                backward(each, step)
                norms[-1].append(nn.utils.clip_grad_norm_(each.parameters(), 0.01).item())
                muon.step()  # type: ignore[no-untyped-call]
                adamw.step()
        self.assertGreater(min(norms[1]), 0.01)
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
        self.assert_close(model, plain)

    def test_clipping_moves_nothing_and_a_clipped_gradient_is_not_written_again(self) -> None:
        model, optimizer, plain, reference = self.pair("RMSprop", layers=24)

        def steps(*, clips: bool) -> None:
            for step in range(3):
                optimizer.zero_grad()
                backward(model, step)
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                optimizer.step()

        for each, own in ((model, optimizer), (plain, reference)):
            backward(each, 0)
            torch._foreach_mul_([p.grad for p in each.parameters()], 0.3)
            own.step()
        self.assert_same(model, plain)
        self.assert_equal(model[0][0].weight.grad, plain[0][0].weight.grad)
        steps(clips=False)
        usual = sum(self.traffic(lambda: steps(clips=False)))
        self.assertLess(sum(self.traffic(lambda: steps(clips=True))), 1.03 * usual)

    def test_a_checkpoint_resumes_to_the_bit(self) -> None:
        for name in ("Muon", "NAdam foreach", "Adafactor", "AdamWScheduleFree foreach", "Prodigy"):
            with self.subTest(name):
                model, optimizer, plain, reference = self.pair(name, torch.bfloat16, layers=4)
                run(model, optimizer, range(2))
                saving = spillway.save_checkpoint(self.folder / "c", model, optimizer, wait=False)
                run(model, optimizer, range(7, 8))
                saving.wait()
                model, optimizer, _, _ = self.pair(name, torch.bfloat16, layers=4)
                spillway.load_checkpoint(self.folder / "c", model, optimizer)
                self.assertTrue(all(map(is_offloaded, arrays_of(optimizer))))
                run(model, optimizer, range(2, 4))
                run(plain, reference, range(4))
                self.assert_same(model, plain)

    def test_a_checkpoint_of_other_groups_changes_nothing(self) -> None:
        model, optimizer, _, _ = self.pair("RMSprop", layers=2)
        spillway.save_checkpoint(self.folder / "c", model, optimizer)
        run(model, optimizer, range(1))
        before = copy.deepcopy(model)
        with self.assertRaisesRegex(RuntimeError, r"groups of \[4\] parameters, not of \[2\]"):
            spillway.load_checkpoint(
                self.folder / "c", model, torch.optim.RMSprop(model[0].parameters())
            )
        self.assert_same(model, before)

    def test_a_checkpoint_of_another_kind_changes_nothing(self) -> None:
        model, optimizer, _, _ = self.pair("RMSprop", layers=2)
        run(model, optimizer, range(1))
        spillway.save_checkpoint(self.folder / "c", model, optimizer)
        run(model, optimizer, range(1))
        before = copy.deepcopy(model)
        for other in (torch.optim.NAdam(model.parameters()), self.adamw(model)):
            with self.assertRaisesRegex(RuntimeError, f"not of a {type(other).__name__}"):
                spillway.load_checkpoint(self.folder / "c", model, other)
            self.assert_same(model, before)
            self.assertEqual(len(other.state), 0)

    def test_a_state_dict_goes_to_and_from_the_plain_optimizer(self) -> None:
        model, optimizer, plain, reference = self.pair("Adamax foreach", layers=4)
        run(model, optimizer, range(1))
        run(plain, reference, range(1))
        stream = io.BytesIO()
        torch.save(optimizer.state_dict(), stream)
        torch.save(reference.state_dict(), self.folder / "plain.pt")
        optimizer, reference = (make_optimizer("Adamax foreach", each) for each in (model, plain))
        optimizer.load_state_dict(torch.load(self.folder / "plain.pt", mmap=True))
        reference.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
        self.assertEqual({is_offloaded(each) for each in arrays_of(optimizer)}, {True})
        run(model, optimizer, range(1, 3))
        run(plain, reference, range(1, 3))
        self.assert_same(model, plain)

    def test_the_plan_and_the_report_count_the_state(self) -> None:
        model, optimizer, plain, reference = self.pair("RAdam foreach", layers=24)
        for each in (model, plain):
            backward(each, 9)

        def step() -> None:
            backward(model, 0)
            optimizer.step()
            optimizer.zero_grad()

        plan = self.offload.plan(step)
        self.assertEqual(len(optimizer.state), 0)
        step()
        backward(plain, 0)
        reference.step()
        self.assert_same(model, plain)
        state = total_bytes(arrays_of(optimizer))
        self.assertGreater(plan.disk.bytes_by_role["optimizer_state"], 0.8 * state)
        report = self.offload.memory_report()
        counted = (
            report.host.bytes_by_role["optimizer_state"]
            + report.disk.bytes_by_role["optimizer_state"]
        )
        self.assertGreaterEqual(counted, state)
        step()
        planned = plan.disk_read_bytes + plan.disk_written_bytes
        self.assertAlmostEqual(planned / sum(self.traffic(step)), 1, delta=0.15)


class Managing(OffloadTest):
    def test_torchs_own_become_the_fused_ones_in_place(self) -> None:
        cases: list[tuple[Any, Any, dict[str, Any]]] = [
            (torch.optim.AdamW, spillway.AdamW, {"fused": True}),
            (torch.optim.Adam, spillway.Adam, {"amsgrad": True, "weight_decay": 0.1}),
            (torch.optim.SGD, spillway.SGD, {"momentum": 0.9}),
        ]
        for plain_kind, fused_kind, options in cases:
            with self.subTest(plain_kind.__name__):
                models, calls = [make_net(torch.bfloat16) for _ in range(2)], []
                managed = plain_kind(models[0].parameters(), lr=1e-3, **options)
                fused = fused_kind(models[1].parameters(), lr=1e-3, offload=self.offload, **options)
                schedulers = [
                    torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (managed, fused)
                ]
                managed.register_step_post_hook(lambda *_: calls.append(1))  # noqa: B023
                self.offload.manage(managed)
                self.offload.manage(managed)
                self.assertIsInstance(managed, plain_kind)
                self.assertIsInstance(managed, fused_kind)
                for step in range(3):
                    for model, scheduler in zip(models, schedulers, strict=True):
                        train(model, scheduler.optimizer, [step])
                        scheduler.step()
                self.assert_same(*models)
                self.assert_equal(managed.state_dict()["state"], fused.state_dict()["state"])
                self.assertEqual(len(calls), 3)

    def test_the_state_so_far_comes_along(self) -> None:
        model, plain = make_net(), make_net()
        optimizer, reference = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
        train(model, optimizer, range(2))
        spillway.save_checkpoint(self.folder / "c", model, optimizer)
        self.offload.manage(optimizer)
        train(plain, reference, range(4))
        for _ in range(2):
            train(model, optimizer, range(2, 4))
            self.assert_close(model, plain)
            spillway.load_checkpoint(self.folder / "c", model, optimizer)

    def test_a_grad_scaler_still_unscales(self) -> None:
        model, plain = make_stack(layers=2), make_stack(layers=2)
        for each in (model, plain):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1, fused=True)
            if each is model:
                self.offload.manage(optimizer)
            scaler = torch.amp.GradScaler("cpu")
            torch.autograd.backward(scaler.scale(each(torch.ones(256)).sum()))
            scaler.step(optimizer)
        self.assert_close(model, plain)

    def test_any_other_keeps_its_code_and_is_taken_in(self) -> None:
        for make in (torch.optim.RMSprop, lambda given: torch.optim.AdamW(given, maximize=True)):
            model, plain = make_stack(layers=3), make_stack(layers=3)
            optimizer, reference = make(model.parameters()), make(plain.parameters())
            run(model, optimizer, range(1))
            self.offload.manage(optimizer)
            self.assertTrue(all(map(is_offloaded, [*model.parameters(), *arrays_of(optimizer)])))
            run(model, optimizer, range(1, 3))
            run(plain, reference, range(3))
            self.assert_same(model, plain)

    def test_a_refusal_leaves_the_optimizer_as_it_was(self) -> None:
        model, plain = make_stack(), make_stack()
        optimizer, reference = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
        run(model, optimizer, range(1))
        with self.assertRaisesRegex(torch.OutOfMemoryError, "disk_budget"):
            self.make_offload(disk_budget="1MiB").manage(optimizer)
        self.assertIs(type(optimizer), torch.optim.AdamW)
        run(model, optimizer, range(1, 2))
        run(plain, reference, range(2))
        self.assert_same(model, plain)
        self.offload.manage(optimizer)
        with self.assertRaisesRegex(ValueError, "another Offload"):
            self.make_offload().manage(optimizer)


if __name__ == "__main__":
    unittest.main()
