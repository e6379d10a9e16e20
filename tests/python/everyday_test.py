"""What Python programs do with a model, done with one that is offloaded."""

import copy
import ctypes
import io
import pickle
import unittest
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

from support import OffloadTest, batch, is_offloaded, make_net, train, twins


class Everyday(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        self.model = make_net()
        self.optimizer = self.adamw(self.model)
        train(self.model, self.optimizer, range(2))
        self.plain = make_net(seed=1)
        self.plain.load_state_dict(self.model.state_dict())
        self.weight, self.expected = self.model.head.weight, self.plain.head.weight
        self.assertTrue(is_offloaded(self.weight))

    def test_printing_and_reading_values(self) -> None:
        readers: list[Callable[[Any], object]] = [
            repr,
            lambda w: str(w[3, :4]),
            lambda w: f"{w[1, 2]:.3f}",
            lambda w: w.t().tolist(),
            lambda w: w[1, 2].item(),
            lambda w: (float(w.detach()[0, 0]), int(w[0, 0]), bool(w[0, 0])),
            lambda w: [row.sum().item() for row in w],
            lambda w: w.new(2, 3).shape,
            lambda w: w.new_tensor([1, 2]).tolist(),
            lambda w: w.detach().cpu().numpy().tolist(),
            lambda w: np.asarray(w.detach().t()).tolist(),
            lambda w: torch.stack([w[0, 0], w[1, 1]]).tolist(),
            lambda w: (w.type(), w.is_pinned(), w.is_shared(), w.nbytes),
        ]
        for index, read in enumerate(readers):
            with self.subTest(index):
                self.assertEqual(read(self.weight), read(self.expected))

    def test_an_array_refuses_writes_that_would_be_lost(self) -> None:
        with self.assertRaisesRegex(ValueError, "read-only"):
            self.weight.detach().numpy()[0] = 1
        with self.assertRaisesRegex(RuntimeError, "requires grad"):
            self.weight.numpy()
        self.expected.detach().numpy()[0] = 1
        self.assertEqual(self.expected[0, 0], 1)

    def test_raw_access_names_the_lease(self) -> None:
        weight = self.weight.detach()
        calls: list[Callable[[], object]] = [
            weight.data_ptr,
            weight.untyped_storage().data_ptr,
            weight.share_memory_,
            lambda: weight.apply_(abs),
            lambda: torch.tensor([weight[0, 0], weight[1, 1]]),
        ]
        for index, call in enumerate(calls):
            with self.subTest(index), self.assertRaisesRegex(RuntimeError, "lease"):
                call()
        self.assert_same(self.model, self.plain)
        with self.offload.lease(weight):
            ctypes.c_float.from_address(weight.data_ptr()).value = 7
        train(self.model, self.adamw(self.plain), [0])
        self.assertEqual(self.weight[0, 0], 7)

    def test_torch_save_and_pickle(self) -> None:
        for zipped in (True, False):
            path = self.folder / "model.pt"
            torch.save(self.model.state_dict(), path, _use_new_zipfile_serialization=zipped)
            loaded = torch.load(path)
            self.assert_equal(loaded, self.plain.state_dict())
            self.assertEqual(
                loaded["head.weight"].data_ptr(), loaded["embedding.weight"].data_ptr()
            )
        stream = io.BytesIO()
        torch.save(self.model, stream)
        self.assert_same(torch.load(io.BytesIO(stream.getvalue()), weights_only=False), self.plain)
        self.assert_same(pickle.loads(pickle.dumps(self.model)), self.plain)

    def test_nothing_can_read_from_an_address_that_a_saver_compares(self) -> None:
        weight = self.weight

        class ReadsWhileSaved:
            def __reduce__(self) -> Any:
                return bytes, (ctypes.string_at(weight.data_ptr(), 4),)

        with self.assertRaises(ctypes.ArgumentError):
            torch.save(ReadsWhileSaved(), io.BytesIO())
        with self.assertRaisesRegex(RuntimeError, "lease"):
            weight.data_ptr()

    def test_the_safetensors_package(self) -> None:
        path = str(self.folder / "model.safetensors")
        blocks, expected = self.model.blocks.state_dict(), self.plain.blocks.state_dict()
        for metadata in (None, {"mine": "kept"}):
            safetensors.torch.save_file(blocks, path, metadata)
            self.assert_equal(safetensors.torch.load_file(path), expected)
        with safetensors.safe_open(path, "pt") as file:
            self.assertEqual(file.metadata(), {"mine": "kept"})
        self.assert_equal(safetensors.torch.load(safetensors.torch.save(blocks)), expected)
        safetensors.torch.save_model(self.model, path)
        other = make_net(seed=2)
        self.offload.manage(other)
        safetensors.torch.load_model(other, path)
        self.assert_same(other, self.plain)

    def test_copies_are_independent(self) -> None:
        model = copy.deepcopy(self.model)
        state = copy.deepcopy(self.model.state_dict())
        train(self.model, self.optimizer, [2])
        self.assert_same(model, self.plain)
        self.assert_equal(state, self.plain.state_dict())
        self.assertIs(model.head.weight, model.embedding.weight)

    def test_initializers_give_the_same_values(self) -> None:
        names = "trunc_normal_ orthogonal_ kaiming_uniform_ xavier_normal_ eye_ zeros_ uniform_"
        for name in names.split():
            with self.subTest(name):
                for weight in (self.weight, self.expected):
                    torch.manual_seed(3)
                    getattr(nn.init, name)(weight)
                self.assert_equal(self.weight, self.expected)

    def test_a_converted_model_trains_on(self) -> None:
        self.model.to(torch.bfloat16).to(torch.float32)
        losses = train(self.model, self.optimizer, [0] * 3)
        self.assertLess(losses[-1], losses[0])
        self.assertTrue(is_offloaded(self.model.head.weight))

    def test_activation_checkpoints(self) -> None:
        for reentrant in (True, False):
            for model in (self.model, self.plain):
                model.zero_grad()
                x = model.embedding(batch(0))
                run: Any = checkpoint_sequential
                run(model.blocks, 4, x, use_reentrant=reentrant).sum().backward()
            self.assert_equal(
                [each.grad for each in self.model.parameters()],
                [each.grad for each in self.plain.parameters()],
            )

    def test_hooks_see_gradients(self) -> None:
        seen: list[Any] = []
        for model in (self.model, self.plain):
            model.zero_grad()
            weight: Any = model.head.weight
            weight.register_hook(lambda gradient: gradient * 2)
            weight.register_post_accumulate_grad_hook(lambda done: seen.append(done.grad.clone()))
            model(batch(0)).backward()
        self.assertEqual(len(seen), 2)
        self.assert_equal(*seen)

    def test_inference_mode_and_functional_transforms(self) -> None:
        def gradients(model: nn.Module) -> Any:
            def loss(parameters: dict[str, Tensor]) -> Any:
                return torch.func.functional_call(model, parameters, batch(0))

            return torch.func.grad(loss)(dict(model.named_parameters()))

        self.model.eval()
        self.plain.eval()
        with torch.inference_mode():
            self.assert_equal(self.model(batch(0)), self.plain(batch(0)))
        self.assert_equal(gradients(self.model), gradients(self.plain))
        x = torch.ones(3, self.weight.size(1))
        self.assert_equal(torch.vmap(self.model.head)(x), torch.vmap(self.plain.head)(x))

    def test_data_loader_workers(self) -> None:
        data = TensorDataset(torch.cat([batch(step) for step in range(3)]))
        model, other = twins()
        optimizer = self.adamw(model)
        for _epoch in range(2):
            for (tokens,) in DataLoader(data, batch_size=16, num_workers=2):
                optimizer.zero_grad()
                model(tokens).backward()
                optimizer.step()
        train(other, self.adamw(other), [0, 1, 2] * 2)
        self.assert_same(model, other)

    def test_a_worker_that_uses_a_weight_gets_an_error(self) -> None:
        loader: Any = DataLoader(
            TensorDataset(batch(0)), num_workers=1, collate_fn=lambda _: self.weight.sum().item()
        )
        with self.assertRaisesRegex(RuntimeError, "fork"):
            next(iter(loader))

    def test_compiled_code_is_right(self) -> None:
        x = torch.ones(2, self.weight.size(1))
        block, plain = self.model.blocks[0], self.plain.blocks[0]
        expected = torch.compile(plain, backend="eager", fullgraph=True)(x)
        expected.sum().backward()
        for backend in ("eager", "aot_eager"):
            block.zero_grad()
            found = torch.compile(block, backend=backend, fullgraph=True)(x)
            found.sum().backward()
            self.assert_equal(found, expected)
            self.assert_equal(next(block.parameters()).grad, next(plain.parameters()).grad)


if __name__ == "__main__":
    unittest.main()
