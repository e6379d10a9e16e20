"""Small Hugging Face models in folders, for the tests of frozen weights."""

import os
from pathlib import Path
from typing import Any

# bitsandbytes would ask the hub for a kernel as it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import peft
import torch
import transformers
from torch import Tensor

import spillway
from support import OffloadTest, is_offloaded

hf: Any = transformers
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

VOCABULARY = 256
TOKENS = torch.randint(VOCABULARY, (1, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": VOCABULARY, "num_attention_heads": 4, "num_key_value_heads": 4}


def llama(layers: int = 4, seed: int = 0) -> Any:
    """Each layer has a MiB."""
    torch.manual_seed(seed)
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": layers}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))


def mixtral(layers: int = 2) -> Any:
    """Each layer has 16 experts, of 256 KiB in one tensor and 128 KiB in another."""
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": layers}
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=16, **sizes))


def loss_of(model: Any, tokens: Tensor = TOKENS) -> Any:
    tokens = tokens.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


class PretrainedTest(OffloadTest):
    def saved(self, model: Any, name: str = "model", **options: Any) -> Path:
        model.save_pretrained(self.folder / name, **options)
        return self.folder / name

    @staticmethod
    def plain(path: Path, **options: Any) -> Any:
        return hf.AutoModelForCausalLM.from_pretrained(path, use_kernels=False, **options)

    def load(self, path: Path, **options: Any) -> Any:
        with self.offload.build():
            return self.plain(path, **options)

    def train_lora(self, base: Any, *, recomputes: bool = False) -> list[float]:
        """For an offloaded base, it notes what the last step read as `step_read_bytes`."""
        offloaded = is_offloaded(next(base.parameters()))
        if recomputes:
            base.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = (
            spillway.AdamW(trained, lr=1e-2, offload=self.offload)
            if offloaded
            else torch.optim.AdamW(trained, lr=1e-2)
        )
        losses = []
        for _ in range(4):
            before = self.offload.stats().disk_read_bytes
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if offloaded:
                self.step_read_bytes = self.offload.stats().disk_read_bytes - before
        self.assertLess(losses[-1], losses[0])
        return losses
