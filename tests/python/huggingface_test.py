"""transformers and peft, on tiny models that need no download."""

import copy
import unittest
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import spillway
from support import OffloadTest, is_offloaded

hf: Any = transformers
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

TOKENS = torch.randint(3, 64, (16, 12), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS[:2], "labels": TOKENS[:2]}
IMAGES = {
    "pixel_values": torch.linspace(-1, 1, 6144).view(2, 3, 32, 32).sin(),
    "labels": torch.arange(2),
}
SMALL = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS: dict[str, tuple[Any, Any, Any]] = {
    "gpt2": (hf.AutoModelForCausalLM, SMALL | {"bos_token_id": 0, "eos_token_id": 1}, TEXT),
    "llama": (hf.AutoModelForCausalLM, SMALL | {"intermediate_size": 128}, TEXT),
    "bert": (hf.AutoModelForMaskedLM, SMALL | {"intermediate_size": 128}, TEXT),
    "t5": (hf.AutoModelForSeq2SeqLM, SMALL | T5, TEXT),
    "resnet": (
        hf.AutoModelForImageClassification,
        {"depths": [1, 1], "hidden_sizes": [32, 64]},
        IMAGES,
    ),
}


def losses(model: Any, optimizer: torch.optim.Optimizer, inputs: Any = TEXT) -> list[float]:
    torch.manual_seed(1)
    model.train()
    found = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


class HuggingFace(OffloadTest):
    def pretrained(self, kind: str = "gpt2") -> Path:
        auto, settings, _ = MODELS[kind]
        torch.manual_seed(0)
        model = auto.from_config(hf.AutoConfig.for_model(kind, **settings))
        model.save_pretrained(self.folder / kind)
        return self.folder / kind

    def load(self, kind: str = "gpt2", **options: Any) -> tuple[Any, Any]:
        """One in the store, and one in RAM."""
        auto, path = MODELS[kind][0], self.pretrained(kind)
        with self.offload.build():
            model = auto.from_pretrained(path, **options)
        self.assertTrue(all(map(is_offloaded, model.state_dict().values())))
        return model, auto.from_pretrained(path, **options)

    def test_each_loads_trains_and_saves(self) -> None:
        for kind, (auto, _, inputs) in MODELS.items():
            with self.subTest(kind):
                model, plain = self.load(kind)
                self.assert_same(model, plain)
                torch.testing.assert_close(
                    losses(model, self.adamw(model), inputs),
                    losses(plain, torch.optim.AdamW(plain.parameters()), inputs),
                    rtol=1e-4,
                    atol=0,
                )
                for shard_size in ("5GB", "100KB"):
                    path = self.folder / f"{kind}-{shard_size}"
                    model.save_pretrained(path, max_shard_size=shard_size)
                    self.assert_same(auto.from_pretrained(path), model)
        self.assertGreater(self.offload.stats().disk_read_bytes, 0)

    def test_a_model_is_converted_as_it_loads_and_can_grow(self) -> None:
        model, plain = self.load(dtype=torch.bfloat16)
        for each in (model, plain):
            torch.manual_seed(0)
            each.resize_token_embeddings(80)
        self.assert_same(model, plain)

    def test_the_dtype_of_a_build_gives_what_that_of_from_pretrained_does(self) -> None:
        for kind, (auto, _, _) in MODELS.items():
            for dtype in (torch.bfloat16, torch.float16):
                with self.subTest(kind, dtype=dtype):
                    path = self.pretrained(kind)
                    with self.offload.build(dtype=dtype):
                        model = auto.from_pretrained(path)
                    plain = auto.from_pretrained(path, dtype=dtype)
                    self.assert_same(model, plain)
                    self.assert_equal(dict(model.named_buffers()), dict(plain.named_buffers()))

    def test_a_new_head_gets_its_initial_values_from_a_build_that_puts_them_off(self) -> None:
        path = self.pretrained("bert")
        with self.offload.build(initialize=False):
            model = hf.AutoModelForSequenceClassification.from_pretrained(path, num_labels=64)
        self.assertAlmostEqual(model.classifier.weight.std().item(), 0.02, delta=2e-3)

    def test_tiled_weights_take_new_tokens_and_an_adapter(self) -> None:
        self.offload = self.make_offload(tile_size="8KiB")
        merged = []
        for base in self.load("llama"):
            torch.manual_seed(0)
            base.resize_token_embeddings(80, mean_resizing=False)
            config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
            adapted: Any = peft.get_peft_model(base, config)
            merged.append(adapted.merge_and_unload())
        self.assert_close(*merged)
        self.assertTrue(all(map(is_offloaded, merged[0].parameters())))

    def test_one_that_was_loaded_as_usual_moves_into_the_store(self) -> None:
        path = self.pretrained("resnet")
        model, plain = (hf.AutoModelForImageClassification.from_pretrained(path) for _ in range(2))
        self.adamw(model)
        self.assertTrue(all(map(is_offloaded, model.parameters())))
        self.offload.manage(model)
        self.assertTrue(all(map(is_offloaded, model.buffers())))
        self.assert_same(model, plain)

    def test_generate(self) -> None:
        for kind in ("gpt2", "t5"):
            model, plain = self.load(kind)
            options = {"max_new_tokens": 6, "num_beams": 2, "pad_token_id": 0}
            self.assert_equal(*(each.generate(TOKENS[:2], **options) for each in (model, plain)))

    def test_lora_trains_saves_and_merges(self) -> None:
        def adapt(base: Any) -> Any:
            torch.manual_seed(0)
            return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

        model, plain = map(adapt, self.load("llama"))
        torch.testing.assert_close(
            losses(model, self.adamw(model)),
            losses(plain, torch.optim.AdamW(plain.parameters())),
            rtol=1e-4,
            atol=0,
        )
        model.save_pretrained(self.folder / "adapter")
        loaded: Any = peft.PeftModel.from_pretrained(self.load("llama")[1], self.folder / "adapter")
        self.assert_same(model.merge_and_unload(), loaded.merge_and_unload())

    def trainer(self, model: Any, optimizer: torch.optim.Optimizer, name: str) -> Any:
        arguments = hf.TrainingArguments(
            self.folder / name,
            max_steps=4,
            save_steps=2,
            warmup_steps=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        return hf.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))

    def test_the_trainer_matches_torch(self) -> None:
        model, plain = self.load()
        found = self.trainer(model, self.adamw(model), "ours").train()
        expected = self.trainer(plain, torch.optim.AdamW(plain.parameters()), "theirs").train()
        self.assertAlmostEqual(found.training_loss, expected.training_loss, places=4)

    def test_the_trainer_resumes_bit_identically(self) -> None:
        for dtype in (torch.float32, torch.bfloat16):
            with self.subTest(dtype):
                model, untrained = self.load(dtype=dtype)
                self.trainer(model, self.adamw(model), "straight").train()
                self.assertFalse(torch.equal(model.lm_head.weight, untrained.lm_head.weight))
                resumed = copy.deepcopy(untrained)
                optimizer = spillway.AdamW(resumed.parameters(), offload=self.make_offload())
                trainer = self.trainer(resumed, optimizer, "resumed")
                trainer.train(resume_from_checkpoint=str(self.folder / "straight/checkpoint-2"))
                self.assert_same(resumed, model)


if __name__ == "__main__":
    unittest.main()
