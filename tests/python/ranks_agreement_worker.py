"""One of two ranks. Each gets what it would under DDP, or both get an error that says why."""

import os
import unittest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import spillway
from support import OffloadTest, is_offloaded, values_in

RANK = int(os.environ.get("RANK", "0"))


class Collectives(OffloadTest):
    def test_a_call_holds_its_tensors_until_its_work_is_done(self) -> None:
        calls: dict[str, tuple[Any, float]] = {
            "receive": (lambda x: dist.isend(x, 0) if RANK else dist.irecv(x, 1), 11),
            "sum": (lambda x: dist.all_reduce(x, async_op=True), 21),
            "broadcast": (lambda x: dist.broadcast(x, 1, async_op=True), 11),
        }
        for name, (start, expected) in calls.items():
            with self.subTest(name):
                target = torch.full((64, 1024), 10.0 + RANK)
                others = [torch.ones(64, 1024) for _ in range(16)]
                self.offload.manage([target, *others])
                if RANK == 0:
                    work = start(target)
                for other in others:
                    other.add_(0)
                dist.barrier(self.other_group)
                (start(target) if RANK else work).wait()
                self.assertEqual(list(map(values_in, others)), [{1}] * len(others))
                self.assertEqual(values_in(target), {expected})

    def setUp(self) -> None:
        super().setUp()
        self.other_group: Any = dist.new_group()

    def test_ddp_is_refused_with_the_way_out(self) -> None:
        layer = nn.Linear(64, 64)
        self.adamw(layer)
        with self.assertRaisesRegex(ValueError, "DistributedDataParallel.*process_group"):
            DistributedDataParallel(layer)
        wrapped = DistributedDataParallel(nn.Linear(64, 64))
        with self.assertRaisesRegex(ValueError, "DistributedDataParallel.*process_group"):
            self.adamw(wrapped)


class Sharing(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        self.offload = self.make_offload(process_group=dist.group.WORLD, host_budget="8MiB")

    def test_parameters_in_another_order_are_named(self) -> None:
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(2))
        listed = list(layers.parameters())[:: -1 if RANK else 1]
        with self.assertRaisesRegex(RuntimeError, r"rank 0 .* 0\.weight.* rank 1 .* 1\.weight"):
            spillway.AdamW(listed, offload=self.offload)

    def test_bare_tensors_in_another_order_are_refused(self) -> None:
        tensors = [torch.full((64,), value, requires_grad=True) for value in (1.0, 2.0)]
        with self.assertRaisesRegex(RuntimeError, "different orders"):
            spillway.AdamW(tensors[:: -1 if RANK else 1], offload=self.offload)
        self.assertEqual([each[0].item() for each in tensors], [1, 2])

    def test_a_write_that_depends_on_the_batch_is_an_error(self) -> None:
        table = nn.Embedding(64, 64, max_norm=0.5)
        self.offload.manage(table)
        with self.assertRaisesRegex(RuntimeError, "wrote different values to weight"):
            table(torch.tensor([RANK]))

    def test_buffers_start_with_the_first_ranks_values(self) -> None:
        def make(seed: int) -> nn.Module:
            torch.manual_seed(seed)
            layer = nn.Linear(256, 256)
            layer.register_buffer("mask", torch.randn(3) > 0)
            layer.register_buffer("features", torch.randn(4, 5).t())
            layer.register_buffer("order", torch.randperm(200_000))
            layer.register_buffer("own", torch.full((RANK + 1,), RANK), persistent=False)
            return layer

        with self.offload.build():
            built = make(RANK)
        self.offload.manage(managed := make(RANK))
        self.adamw(stepped := make(RANK))
        self.offload.manage(stepped)
        for layer in (built, managed, stepped):
            self.assert_same(layer, make(0))
            self.assertEqual(values_in(layer.get_buffer("own")), {RANK})
            layer.get_buffer("features").fill_(RANK)
            layer.adapter = nn.Linear(2, 2)
            self.offload.manage(layer)
            self.assertEqual(values_in(layer.get_buffer("features")), {RANK})

    def test_one_rank_alone_may_have_a_buffer(self) -> None:
        layer = nn.Linear(64, 64)
        layer.register_buffer("own", torch.ones(3) if RANK else None)
        self.offload.manage(layer)
        self.assertEqual([values_in(each) for each in layer.buffers()], [{1}] * RANK)

    def test_only_a_modules_tensors_are_shared(self) -> None:
        with self.offload.build():
            layer = nn.Linear(256, 256)
            nn.init.constant_(layer.weight, RANK + 1)
            data = torch.full((256, 256), RANK + 1.0)
        self.assertTrue(is_offloaded(layer.weight))
        self.assertEqual((layer.weight.mean().item(), data.mean().item()), (1, RANK + 1))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    unittest.main()
