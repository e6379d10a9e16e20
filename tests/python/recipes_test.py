"""The examples of frameworks beside their plain selves, on the CPU or on a card."""

import importlib
import io
import json
import os
import shutil
import sys
import unittest
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import card

# The stand-in cannot run Triton's kernels, and TRL has other ways without them.
if card.IS_STAND_IN:
    sys.modules["triton"] = None  # type: ignore[assignment]

import accelerate
import datasets
import peft
import safetensors.torch
import torch
import trl
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO

import common
import spillway
import spillway.lightning
import with_lightning
from common import Job, hf
from ranks_test import RanksTest
from support import OffloadTest, is_offloaded

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
datasets.disable_progress_bars()

Logs = list[dict[str, Any]]
# With activations that spill, the size of a group would depend on the machine's speeds.
SETTINGS: dict[str, Any] = {
    "host_budget": "4MiB",
    "device_budget": "2MiB",
    "thresholds": {},
    "spill_activations": False,
}


def figures(logs: Logs) -> Logs:
    """Without those that are times."""
    timed = ("time", "per_second")
    return [
        {k: v for k, v in each.items() if not any(word in k for word in timed)} for each in logs
    ]


class RecipeTest(OffloadTest):
    def setUp(self) -> None:
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.offload = self.make_offload(**SETTINGS)
        common.make_toy_model(self.folder / "model")

    def job(self, offload: spillway.Offload | None, steps: int = 3) -> Job:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return Job(
            self.folder / "model", self.folder / ("own" if offload else "plain"), offload, steps
        )

    def assert_like(self, found: Logs, expected: Logs) -> None:
        self.assertGreater(len(expected), 1)
        torch.testing.assert_close(figures(found), figures(expected), rtol=2e-3, atol=2e-5)


class Examples(RecipeTest):
    def check(self, name: str, *, interleaves: bool) -> None:
        train = importlib.import_module(name).train
        self.assert_like(train(self.job(self.offload)), train(self.job(None)))
        stats = self.offload.stats()
        self.assertEqual(stats.steps, 3)
        self.assertGreater(stats.disk.traffic_by_role["optimizer_state"].bytes_in, 0)
        self.assertEqual(stats.group_size > 1, interleaves)
        self.assertEqual(stats.uploaded_bytes > 0, torch.cuda.is_available())

    def test_trainer(self) -> None:
        self.check("with_trainer", interleaves=True)

    def test_sft(self) -> None:
        self.check("with_sft", interleaves=True)

    def test_dpo(self) -> None:
        self.check("with_dpo", interleaves=True)

    def test_grpo(self) -> None:
        self.check("with_grpo", interleaves=True)

    def test_accelerate(self) -> None:
        self.check("with_accelerate", interleaves=False)

    def test_lightning(self) -> None:
        self.check("with_lightning", interleaves=False)


class Trainers(RecipeTest):
    def trainer(self, job: Job, kind: Any = hf.Trainer, model: Any = None, **more: Any) -> Any:
        arguments = hf.TrainingArguments(**job.arguments() | more)
        data = {"train_dataset": job.rows(), "eval_dataset": job.rows()[:4]}
        trainer = kind(model or job.load(), arguments, **data)
        if job.offload:
            job.offload.manage(trainer)
        return trainer

    def logs_of(self, trainer: Any, **how: Any) -> Logs:
        trainer.train(**how)
        return list(trainer.state.log_history)

    def test_it_resumes_to_the_bit_with_masters_and_any_optimizer(self) -> None:
        common.make_toy_model(self.folder / "model", torch.bfloat16)
        for name in ("adamw_torch_fused", "adafactor"):
            with self.subTest(name):
                options = {"optim": name, "save_strategy": "steps", "save_steps": 2}
                whole = self.trainer(self.job(self.offload, 4), **options)
                logs = self.logs_of(whole)
                saved = self.folder / "own/checkpoint-2"
                resumed = self.trainer(self.job(self.make_offload(), 4), **options)
                again = self.logs_of(resumed, resume_from_checkpoint=saved)
                self.assertEqual(again[:4], logs[:4])
                self.assert_same(resumed.model, whole.model)
        with self.assertRaisesRegex(ValueError, "different number of parameter groups"):
            self.trainer(self.job(None, 4)).train(saved)

    def test_it_saves_and_resumes_within_the_budget(self) -> None:
        """The weights take 96 MiB, and Adam's moments twice that."""
        config = hf.AutoConfig.from_pretrained(self.folder / "model")
        config.intermediate_size, config.num_hidden_layers = 4096, 16
        options = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 1}
        for steps, saved in ((1, None), (2, self.folder / "own/checkpoint-1")):
            offload = self.make_offload(host_budget="16MiB", chunk_size="256KiB")
            with offload.build():
                model = hf.LlamaForCausalLM(config)
            trainer = self.trainer(self.job(offload, steps), model=model, **options)
            with self.subTest(saved), self.assert_adds_less_memory(64 * card.MIB):
                self.assertEqual(trainer.train(saved).global_step, steps)

    def test_it_resumes_what_was_saved_last_whatever_is_frozen_now(self) -> None:
        options = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 1}
        saved = self.folder / "own/checkpoint-1"
        self.trainer(self.job(self.offload, 1), **options).train()
        resumed = self.trainer(self.job(self.make_offload(), 2), **options)
        resumed.create_optimizer()
        resumed.model.lm_head.requires_grad_(False)
        self.assertEqual(resumed.train(saved).global_step, 2)
        plain = self.trainer(
            self.job(None, 2), output_dir=saved.parent, learning_rate=0.01, **options
        )
        expected = self.logs_of(plain)
        resumed = self.trainer(self.job(self.make_offload(), 2), learning_rate=0.01, **options)
        self.assert_like(self.logs_of(resumed, resume_from_checkpoint=saved)[:2], expected[:2])

    def test_it_resumes_a_plain_run_and_ends_with_the_best_model(self) -> None:
        options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1}
        options |= {"load_best_model_at_end": True, "greater_is_better": True}
        plain = self.trainer(self.job(None), **options)
        expected = self.logs_of(plain)
        trainer = self.trainer(self.job(self.offload), **options)
        found = self.logs_of(trainer, resume_from_checkpoint=self.folder / "plain/checkpoint-1")
        self.assert_like(found[:-1], expected[:-1])
        shutil.rmtree(self.folder / "plain")
        self.assert_same(trainer.model, plain.model)
        self.assertTrue(all(map(is_offloaded, trainer.model.parameters())))

    def test_a_subclass_takes_turns_only_where_that_cannot_show(self) -> None:
        base: Any = hf.Trainer

        class Weighted(base):  # type: ignore[misc]
            def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
                return model(**inputs).loss * 2

        class Remembering(base):  # type: ignore[misc]
            def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
                self.weight = inputs["labels"].float().mean()
                return model(**inputs).loss * self.weight

        class Checking(base):  # type: ignore[misc]
            def training_step(self, *args: Any, **kwargs: Any) -> Any:
                return super().training_step(*args, **kwargs).log()

        class Counting(base):  # type: ignore[misc]
            def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
                return model(**inputs).loss * (1 + self.accelerator.sync_gradients)

        class Hooked(base):  # type: ignore[misc]
            def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
                super().__init__(model, *args, **kwargs)
                self.seen = seen = [None]
                model.model.embed_tokens.register_forward_hook(lambda *all_: seen.append(all_[1]))

            def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
                return model(**inputs).loss * self.seen[-1][0].float().mean()  # type: ignore[index]

        class LateRemembering(base):  # type: ignore[misc]
            def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
                if self.state.global_step == 0:
                    return model(**inputs).loss
                kept.append(inputs["labels"].float().mean())
                return model(**inputs).loss * kept[-1]

        class Watched(base):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, callbacks=[ScalesGradient()], **kwargs)

        class ScalesGradient(hf.TrainerCallback):  # type: ignore[misc]
            def on_substep_end(self, *_: Any, model: Any, **__: Any) -> None:
                model.lm_head.weight.grad.mul_(0.5)

        kept: list[torch.Tensor] = []
        for kind in (Weighted, Remembering, Checking, Counting, Hooked, LateRemembering, Watched):
            with self.subTest(kind.__name__):
                offload = self.make_offload(**SETTINGS)
                trainer = self.trainer(self.job(offload), kind)
                self.assertIsInstance(trainer, kind)
                self.assert_like(
                    self.logs_of(trainer), self.logs_of(self.trainer(self.job(None), kind))
                )
                self.assertEqual(offload.stats().group_size > 1, kind is Weighted)

    def test_a_model_of_the_users_takes_turns_unless_it_keeps_a_value(self) -> None:
        class Own(torch.nn.Module):
            def __init__(self, inner: Any) -> None:
                super().__init__()
                self.inner, self.cache = inner, {"labels": torch.ones(1)}

            def forward(self, input_ids: Any, labels: Any) -> Any:
                return {"loss": self.inner(input_ids, labels=labels).loss * labels.float().mean()}

        class Caching(Own):
            def forward(self, input_ids: Any, labels: Any) -> Any:
                self.cache["labels"] = labels
                loss = self.inner(input_ids, labels=labels).loss
                return {"loss": loss * self.cache["labels"].float().mean()}

        for kind in (Own, Caching):
            with self.subTest(kind.__name__), redirect_stderr(io.StringIO()) as said:
                offload = self.make_offload(**SETTINGS, quiet=False)
                own, plain = (
                    self.logs_of(self.trainer(job := self.job(each), model=kind(job.load())))
                    for each in (offload, None)
                )
                self.assert_like(own, plain)
                self.assertEqual(offload.stats().group_size > 1, kind is Own)
                self.assertEqual(said.getvalue().count("may be `cache`"), kind is Caching)

    def test_its_traffic_is_that_of_a_plain_loop(self) -> None:
        def moved(offload: spillway.Offload) -> int:
            offload.synchronize()
            return offload.stats().disk_read_bytes + offload.stats().disk_written_bytes

        settings = {"host_budget": "4MiB", "log_length": 1, "thresholds": {}}
        job = self.job(offload := self.make_offload(**settings), steps=10)
        model = job.load()
        optimizer = spillway.AdamW(model.parameters(), offload=offload)
        for row in job.rows()[: job.steps]:
            model(**{name: value.repeat(2, 1) for name, value in row.items()}).loss.backward()
            self.assertGreater(optimizer.clip_grad_norm(1.0), 1)
            optimizer.step()
            optimizer.zero_grad()
        job = self.job(other := self.make_offload(**settings), steps=10)
        self.trainer(job, gradient_accumulation_steps=1).train()
        self.assertLess(moved(other), 1.05 * moved(offload))

    def test_dpo_offloads_its_reference_or_switches_its_adapters_off(self) -> None:
        row = {"prompt": " 1 2", "chosen": " 3 4", "rejected": " 9"}
        data = datasets.Dataset.from_list([row | {"prompt": f" {i}"} for i in range(32)])

        def make(job: Job, **more: Any) -> Any:
            torch.manual_seed(0)
            arguments = trl.DPOConfig(**job.arguments())
            trainer = trl.DPOTrainer(
                job.load(),
                args=arguments,
                train_dataset=data,
                processing_class=job.tokenizer(),
                **more,
            )
            if job.offload:
                job.offload.manage(trainer)
            return trainer

        self.assertTrue(all(map(is_offloaded, make(self.job(self.offload)).ref_model.parameters())))
        jobs = self.make_offload(), None
        self.assert_like(
            *(
                self.logs_of(
                    make(self.job(each), peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
                )
                for each in jobs
            )
        )

    def test_mistakes_are_named(self) -> None:
        trainer = self.trainer(self.job(self.offload, 1))
        with self.assertRaisesRegex(ValueError, "another Offload manages this"):
            self.make_offload().manage(trainer)
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(torch.optim.SGD(torch.nn.Linear(2, 2).parameters()))
        with self.assertRaisesRegex(ValueError, "call manage before prepare"):
            self.offload.manage(accelerator)


class Resuming(RecipeTest):
    def test_an_accelerator_saves_and_loads_its_state(self) -> None:
        def start() -> tuple[Any, Any, Any]:
            job = self.job(self.make_offload())
            accelerator = accelerate.Accelerator(cpu=True)
            job.offload.manage(accelerator)  # type: ignore[union-attr]
            model = hf.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.bfloat16)
            optimizer, model = accelerator.prepare(torch.optim.AdamW(model.parameters()), model)
            return accelerator, model, optimizer

        def step(accelerator: Any, model: Any, optimizer: Any) -> None:
            tokens = torch.arange(8)[None]
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()

        step(*(first := start()))
        first[0].save_state(self.folder / "state")
        step(*first)
        (second := start())[0].load_state(self.folder / "state")
        second[0].save_state(self.folder / "state")
        step(*second)
        self.assert_same(second[1], first[1])
        self.assert_equal(second[2].state_dict()["state"], first[2].state_dict()["state"])

        file = self.folder / "state/model.safetensors"
        edited = {name: each / 2 for name, each in safetensors.torch.load_file(file).items()}
        safetensors.torch.save_file(edited, file)
        second[0].load_state(self.folder / "state")
        self.assert_equal(second[1].state_dict(), edited)

    def test_lightning_reads_its_own_files(self) -> None:
        def fit(offload: spillway.Offload | None, steps: int, resumed: Any = None) -> Any:
            module = with_lightning.Module(job := self.job(offload, steps))
            rows: Any = job.rows()[:8]
            trainer = with_lightning.make_trainer(job)
            trainer.fit(module, torch.utils.data.DataLoader(rows, 2), ckpt_path=resumed)
            trainer.save_checkpoint(self.folder / f"{steps}.ckpt")
            return module

        expected: list[Any] = []
        for saver in (None, self.offload):
            fit(saver, 1)
            expected = expected or fit(None, 3, self.folder / "1.ckpt").logs
            self.assert_like(fit(self.make_offload(), 3, self.folder / "1.ckpt").logs, expected)
        self.assert_like(fit(None, 3, self.folder / "1.ckpt").logs, expected)

    def test_lightning_takes_another_way_to_save_from_its_plugins(self) -> None:
        own = AsyncCheckpointIO()
        strategy = spillway.lightning.Strategy(self.offload)
        Trainer(strategy=strategy, accelerator="cpu", plugins=[own], logger=False)
        strategy.connect(with_lightning.Module(self.job(self.offload)))
        self.assertIs(strategy.checkpoint_io, own)


class UnderTorchrun(RecipeTest, RanksTest):
    def test_ranks_share_the_model_and_log_what_ddp_does(self) -> None:
        self.torchrun(2, Path(__file__).with_name("recipes_worker.py"), self.folder)
        found = json.loads((self.folder / "logs.json").read_text())
        for name, (own, plain) in found.items():
            with self.subTest(name):
                self.assert_like(own, plain)
        self.assertEqual(len(found), 9 if "ALL_RECIPES" in os.environ else 7)


if __name__ == "__main__":
    unittest.main()
