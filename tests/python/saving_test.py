"""Saving and loading mean what `state_dict` and `load_state_dict` mean, and harm no other file."""

import argparse
import collections
import copy
import dataclasses
import enum
import os
import pickle
import threading
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

import spillway
from support import OffloadTest, is_offloaded, make_net, train, values_in


class Transposed(nn.Linear):
    """Stores its weight under another name, and in another form."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "kernel"] = self.weight.detach().t().contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any) -> None:
        self.weight.data.copy_(state_dict.pop(prefix + "kernel").t())


def unusual_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(
        checkpoint_wrapper(nn.Linear(64, 64)),
        Transposed(64, 32, bias=False),
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
    )


class Phase(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass
class Progress:
    phase: Phase
    folder: Path


class RunsCode:
    def __reduce__(self) -> tuple[Any, ...]:
        return os.getpid, ()


class OtherFiles(OffloadTest):
    def test_a_link_is_replaced_and_what_it_led_to_stays(self) -> None:
        model = make_net().blocks
        self.offload.manage(model)
        cached, link = self.folder / "blob", self.folder / "model.safetensors"
        for save in (
            lambda: safetensors.torch.save_file(model.state_dict(), link),
            lambda: spillway.save_safetensors(link, model),
            lambda: spillway.save_safetensors(self.folder, model),
        ):
            cached.write_text("cached")
            link.unlink(missing_ok=True)
            link.symlink_to(cached)
            save()
            self.assertEqual(cached.read_text(), "cached")
            self.assert_equal(safetensors.torch.load_file(link), model.state_dict())

    def test_an_export_into_a_checkpoint_is_refused(self) -> None:
        model = make_net()
        path = self.folder / "last"
        spillway.save_checkpoint(path, model, self.adamw(model))
        for target in (path, path / "model.safetensors"):
            with self.assertRaisesRegex(RuntimeError, "belongs to the checkpoint"):
                spillway.save_safetensors(target, model)
        self.assertEqual(spillway.newest_checkpoint(self.folder), path)

    def test_pruning_keeps_the_last_whole_checkpoint(self) -> None:
        for name in "abc":
            spillway.save_checkpoint(self.folder / name, make_net())
        file = self.folder / "c/model.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + b"rot!")
        spillway.keep_last_checkpoints(self.folder, 1)
        self.assertEqual(sorted(each.name for each in self.folder.iterdir()), ["b", "c"])

    def test_a_tilde_means_home(self) -> None:
        self.enterContext(mock.patch.dict(os.environ, HOME=str(self.folder)))
        (self.folder / "config.json").write_text('{"host_budget": "8MiB"}')
        model = make_net()
        spillway.Offload("~/config.json", spill_dirs="~", trace="~/trace.json").manage(model)
        for name in "ab":
            spillway.save_checkpoint(f"~/run/{name}", model)
        spillway.keep_last_checkpoints("~/run", 1)
        self.assertEqual(spillway.newest_checkpoint("~/run"), self.folder / "run/b")
        spillway.load_checkpoint("~/run/b", model)
        spillway.save_safetensors("~/w.safetensors", model)
        spillway.load_safetensors("~/w.safetensors", model)
        self.assertEqual(list(self.folder.glob("run/*")), [self.folder / "run/b"])
        self.assertTrue((self.folder / "w.safetensors").exists())

    def test_a_save_beside_steps_is_of_one_step(self) -> None:
        parameters = nn.ParameterList(torch.zeros(64, 1024) for _ in range(8))
        optimizer = self.adamw(parameters)
        stop = threading.Event()

        def keep_training() -> None:
            for parameter in parameters:
                parameter.grad = torch.ones(64, 1024)
            while not stop.is_set():
                optimizer.step()

        trainer = threading.Thread(target=keep_training)
        trainer.start()
        self.addCleanup(trainer.join)
        self.addCleanup(stop.set)
        seen: set[float] = set()
        different_steps = 4
        while len(seen) < different_steps:
            spillway.save_checkpoint(self.folder / "last", parameters, optimizer)
            saved = safetensors.torch.load_file(self.folder / "last/model.safetensors")
            (value,) = values_in(torch.stack(list(saved.values())))
            seen.add(value)


class StateDicts(OffloadTest):
    def test_hooks_and_overrides_are_followed(self) -> None:
        model = unusual_model(0)
        expected = copy.deepcopy(model.state_dict())
        self.offload.manage(model)
        spillway.save_safetensors(self.folder / "w.safetensors", model)
        spillway.save_checkpoint(self.folder / "last", model)
        self.assert_equal(safetensors.torch.load_file(self.folder / "w.safetensors"), expected)
        for load, name in (
            (spillway.load_safetensors, "w.safetensors"),
            (spillway.load_checkpoint, "last"),
        ):
            other = unusual_model(1)
            self.offload.manage(other)
            self.assertEqual(load(self.folder / name, other), spillway.LoadReport([], []))
            self.assert_equal(other.state_dict(), expected)
            self.assertTrue(all(map(is_offloaded, other.parameters())))

    def test_such_a_model_resumes_with_its_masters(self) -> None:
        def advance(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
            for _ in range(4):
                optimizer.zero_grad()
                model(torch.ones(2, 64, dtype=torch.bfloat16)).sum().backward()
                optimizer.step()

        model, resumed = (unusual_model(seed).bfloat16() for seed in (0, 1))
        optimizer, other = self.adamw(model, lr=5e-5), self.adamw(resumed)
        advance(model, optimizer)
        spillway.save_checkpoint(self.folder / "last", model, optimizer)
        spillway.load_checkpoint(self.folder / "last", resumed, other)
        advance(model, optimizer)
        advance(resumed, other)
        self.assert_same(resumed, model)

    def test_a_file_that_does_not_fit_such_a_model_changes_nothing(self) -> None:
        state = unusual_model(1).state_dict()
        del state["0.bias"]
        safetensors.torch.save_file(state, self.folder / "w.safetensors")
        model = unusual_model(0)
        self.offload.manage(model)
        with self.assertRaisesRegex(RuntimeError, "bias"):
            spillway.load_safetensors(self.folder / "w.safetensors", model)
        self.assert_same(model, unusual_model(0))

    def test_a_tensor_subclass_goes_through_a_checkpoint(self) -> None:
        def make(value: float) -> Any:
            layer = nn.Linear(8, 8)
            pair: Any = TwoTensor
            layer.register_buffer("pair", pair(torch.full((4,), value), torch.ones(4)))
            return layer

        model, other = make(3.0), make(4.0)
        self.enterContext(torch.serialization.safe_globals([TwoTensor]))
        self.offload.manage(model)
        spillway.save_checkpoint(self.folder / "last", model)
        spillway.load_checkpoint(self.folder / "last", other)
        self.assert_equal((other.pair.a, other.weight), (model.pair.a, model.weight))
        with self.assertRaisesRegex(TypeError, "pair is a TwoTensor"):
            spillway.save_safetensors(self.folder / "w.safetensors", model)

    def test_a_module_on_meta_is_filled(self) -> None:
        model = make_net()
        spillway.save_safetensors(self.folder / "w.safetensors", model)
        spillway.save_checkpoint(self.folder / "last", model)
        for load, name in (
            (spillway.load_safetensors, "w.safetensors"),
            (spillway.load_checkpoint, "last"),
        ):
            with torch.device("meta"):
                other = make_net()
            load(self.folder / name, other)
            self.assert_same(other, model)
            self.assertIs(other.head.weight, other.embedding.weight)

    def test_any_memory_format_loads_into_any_other(self) -> None:
        def start(memory_format: torch.memory_format) -> Any:
            convolution: Any = nn.Conv2d(8, 16, 3).bfloat16()
            return convolution.to(memory_format=memory_format), self.adamw(convolution)

        formats = torch.channels_last, torch.contiguous_format
        for saved, loaded in (formats, formats[::-1]):
            model, optimizer = start(saved)
            model.weight.grad = torch.randn_like(model.weight)
            optimizer.step()
            spillway.save_checkpoint(self.folder / "last", model, optimizer)
            other, other_optimizer = start(loaded)
            spillway.load_checkpoint(self.folder / "last", other, other_optimizer)
            self.assert_same(other, model)
            self.assert_equal(
                other_optimizer.state_dict()["state"], optimizer.state_dict()["state"]
            )
            plain = nn.Conv2d(8, 16, 3).bfloat16()
            report = spillway.load_checkpoint(self.folder / "last", plain)
            self.assert_same(plain, model)
            self.assertEqual(report.unused, ["optimizer"])

    def test_a_state_keeps_its_order_when_its_frozen_weight_has_another(self) -> None:
        model: Any = nn.Conv2d(8, 16, 3)
        optimizer = self.adamw(model)
        model.weight.grad = torch.randn_like(model.weight)
        optimizer.step()
        optimizer.zero_grad()
        expected = optimizer.state[model.weight]["exp_avg"].clone()
        model.requires_grad_(False).to(memory_format=torch.channels_last)
        spillway.save_checkpoint(self.folder / "last", model, optimizer)
        for parts in ({"model": model}, {}):
            spillway.load_checkpoint(self.folder / "last", optimizer=optimizer, **parts)
            self.assert_equal(optimizer.state[model.weight]["exp_avg"], expected)

    def test_every_dtype_of_safetensors_works(self) -> None:
        names = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint16"
        names += " uint32 uint64 complex64 float4_e2m1fn_x2"

        def make(value: int) -> nn.Module:
            module = nn.Module()
            for name in names.split():
                dtype = getattr(torch, name)
                module.register_buffer("of_" + name, torch.full((4, 64), value).byte().view(dtype))
            self.offload.manage(module)
            return module

        def bytes_of(module: nn.Module) -> list[Tensor]:
            return [each.view(torch.uint8) for each in module.buffers()]

        spillway.save_safetensors(self.folder / "w.safetensors", make(3))
        spillway.save_checkpoint(self.folder / "last", make(3))
        for load, name in (
            (spillway.load_safetensors, "w.safetensors"),
            (spillway.load_checkpoint, "last"),
        ):
            other = make(4)
            load(self.folder / name, other)
            self.assert_equal(bytes_of(other), bytes_of(make(3)))


class Parts(OffloadTest):
    def test_a_dict_of_parameters_is_filled_in_place(self) -> None:
        model, other = make_net(), make_net(seed=1)
        self.offload.manage(model)
        self.offload.manage(other)
        spillway.save_checkpoint(self.folder / "last", weights=dict(model.named_parameters()))
        spillway.load_checkpoint(self.folder / "last", weights=dict(other.named_parameters()))
        self.assert_same(other, model)
        with self.assertRaisesRegex(RuntimeError, r"weights\['extra'\]"):
            spillway.load_checkpoint(self.folder / "last", weights={"extra": other.norm.bias})

    def test_composed_schedulers_resume(self) -> None:
        def start() -> dict[str, Any]:
            model = make_net()
            optimizer = self.adamw(model)
            parts: list[Any] = [
                lr_scheduler.ExponentialLR(optimizer, 0.9),
                lr_scheduler.MultiStepLR(optimizer, [3]),
            ]
            return {
                "model": model,
                "optimizer": optimizer,
                "lr": lr_scheduler.ChainedScheduler(parts),
            }

        def advance(run: dict[str, Any]) -> float:
            for _ in range(2):
                train(run["model"], run["optimizer"], [0])
                run["lr"].step()
            return float(run["optimizer"].param_groups[0]["lr"])

        run, resumed = start(), start()
        advance(run)
        spillway.save_checkpoint(self.folder / "last", **run)
        spillway.load_checkpoint(self.folder / "last", **resumed)
        self.assertAlmostEqual(advance(resumed), 1e-3 * 0.9**4 * 0.1, places=12)

    def test_what_scripts_keep_comes_back(self) -> None:
        values = {
            "arguments": argparse.Namespace(lr=0.1),
            "progress": Progress(Phase.WARM_UP, self.folder),
            "recent": collections.deque([1.5], maxlen=3),
            "counts": collections.defaultdict(int, a=1),
            "best": np.float32(0.25),
            "seen": {1, 2},
        }
        generator = np.random.default_rng(1)
        spillway.save_checkpoint(
            self.folder / "last", values=values | {"array": np.eye(2)}, generator=generator
        )
        loaded: dict[str, Any] = {}
        other = np.random.default_rng(2)
        spillway.load_checkpoint(self.folder / "last", values=loaded, generator=other)
        self.assertEqual(loaded.pop("array").tolist(), [[1, 0], [0, 1]])
        self.assertEqual(loaded, values)
        self.assertEqual(other.random(), generator.random())

    def test_loading_runs_no_code(self) -> None:
        with self.assertRaisesRegex(TypeError, "runs no code"):
            spillway.save_checkpoint(self.folder / "last", values={"a": RunsCode()})
        torch.save({"a": RunsCode()}, self.folder / "made.pt")
        forged = {"values-python": bytearray((self.folder / "made.pt").read_bytes())}
        spillway.save_checkpoint(self.folder / "last", None, None, wait=True, **forged)
        with self.assertRaises(pickle.UnpicklingError):
            spillway.load_checkpoint(self.folder / "last", values={})


if __name__ == "__main__":
    unittest.main()
