"""Training recipes as people write them for one GPU, each with Spillway and with its peers."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import spillway

hf: Any = transformers
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

RECIPES = ("trainer", "lora", "lstm")
# Bare loops of many micro-batches with recomputation. In the second they take turns.
LONG_RECIPES = ("accumulate", "interleave")
PRECISIONS = ("fp32", "bf16", "autocast")
SYSTEMS = ("spillway", "resident", "fsdp")
MICRO_BATCHES = 2
MANY_MICRO_BATCHES = 16
MAX_NORM = 1.0
LR = 3e-5
AfterStep = Callable[[float], None]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    vocabulary: int
    rows: int  # in a micro-batch
    length: int


# The two large ones are shaped like Llama 3.2. All three tie the head to the embedding.
SHAPES = {
    "small": Shape(12, 512, 1408, 8, 4, 10_000, rows=1, length=8),
    "1b": Shape(16, 2048, 8192, 32, 8, 128_256, rows=3, length=1024),
    "3b": Shape(28, 3072, 8192, 24, 8, 128_256, rows=2, length=1024),
}


@dataclass(frozen=True)
class Job:
    recipe: str
    precision: str
    system: str
    size: str
    steps: int
    folder: Path

    @property
    def shape(self) -> Shape:
        return SHAPES[self.size]

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def micro_batches(self) -> int:
        return MANY_MICRO_BATCHES if self.recipe in LONG_RECIPES else MICRO_BATCHES

    def tokens(self) -> Tensor:
        """Every step has these rows, so their order does not matter and the loss falls quickly."""
        size = (self.micro_batches * self.shape.rows, self.shape.length)
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self.shape.vocabulary, size, generator=generator)


class MasterAdamW(torch.optim.Optimizer):
    """torch's fused AdamW on fp32 masters of 16-bit weights, which is what Spillway computes."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        self.weights = list(parameters)
        super().__init__(self.weights, {"lr": lr})
        self.masters = [each.detach().float() for each in self.weights]
        self.adamw = torch.optim.AdamW(self.masters, lr=lr, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        self.adamw.step()
        self.adamw.zero_grad()
        torch._foreach_copy_(self.weights, self.masters)


class Recurrent(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(
            nn.LSTM(shape.width, shape.width, batch_first=True)
            for _ in range(shape.layers * 3 // 2)
        )
        self.head = nn.Linear(shape.width, shape.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)[0]
        logits = self.head(x).float().flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens.roll(-1, 1).flatten())


def pretrained(job: Job) -> Path:
    """A folder with random weights, which is made once for all jobs of a size."""
    path, shape = job.folder / f"llama-{job.size}", job.shape
    if not path.exists():
        config = hf.LlamaConfig(
            num_hidden_layers=shape.layers,
            hidden_size=shape.width,
            intermediate_size=shape.inner_width,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            vocab_size=shape.vocabulary,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device("cpu" if job.size == "small" else "cuda"):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def make_model(job: Job, building: AbstractContextManager[Any]) -> Any:
    # FSDP keeps the masters as its own weights, and casts them on their way to the card.
    dtype = torch.float32 if job.system == "fsdp" else job.dtype
    torch.manual_seed(0)
    if job.recipe == "lstm":
        with building:
            return Recurrent(job.shape).to(dtype)
    path = pretrained(job)
    with building:
        # Otherwise transformers downloads kernels, which needs the network.
        model = hf.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, use_kernels=False)
    if job.recipe in LONG_RECIPES:
        model.gradient_checkpointing_enable()
    if job.recipe != "lora":
        return model
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def shard(job: Job, model: Any) -> None:
    store = torch._C._distributed_c10d.HashStore()
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    policy = MixedPrecisionPolicy(param_dtype=job.dtype if job.precision == "bf16" else None)
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(), mp_policy=policy)


def run_trainer(job: Job, model: Any, optimizer: torch.optim.Optimizer, after: AfterStep) -> None:
    class Report(transformers.TrainerCallback):
        def on_log(self, *_: Any, **given: Any) -> None:
            if "loss" in given["logs"]:
                after(given["logs"]["loss"])

    arguments = hf.TrainingArguments(
        job.folder / "trainer",
        max_steps=job.steps,
        per_device_train_batch_size=job.shape.rows,
        gradient_accumulation_steps=job.micro_batches,
        max_grad_norm=MAX_NORM,
        bf16=job.precision == "autocast",
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in job.tokens()]
    trainer = hf.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.remove_callback(hf.PrinterCallback)
    trainer.add_callback(Report())
    trainer.train()


def run_loop(job: Job, model: Any, optimizer: torch.optim.Optimizer, after: AfterStep) -> None:
    def work(rows: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=job.precision == "autocast"):
            loss = model(rows) if job.recipe == "lstm" else model(rows, labels=rows).loss
        share: Tensor = loss / job.micro_batches
        torch.autograd.backward(share)
        return share.detach()

    batches = job.tokens().cuda().chunk(job.micro_batches)
    model.train()
    for _ in range(job.steps):
        if job.recipe == "interleave" and isinstance(optimizer, spillway.AdamW):
            shares = optimizer.offload.interleave(work, batches)
        else:
            shares = [work(rows) for rows in batches]
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        after(torch.stack(shares).sum().item())


def train(job: Job, offload: spillway.Offload | None, after: AfterStep) -> Any:
    """Returns the model. Nothing tells Spillway of the GPU but the recipe's own `to`."""
    model = make_model(job, offload.build() if offload else nullcontext())
    if job.system == "fsdp":
        shard(job, model)
    elif job.recipe != "trainer" or not offload:
        model.to("cuda")
    trained = [each for each in model.parameters() if each.requires_grad]
    lr = LR * (100 if job.recipe == "lora" else 1)
    optimizer: torch.optim.Optimizer
    if offload:
        optimizer = spillway.AdamW(trained, lr=lr, offload=offload)
    elif trained[0].dtype == torch.bfloat16:
        optimizer = MasterAdamW(trained, lr)
    else:
        optimizer = torch.optim.AdamW(trained, lr=lr, fused=True)
    uses_trainer = job.recipe == "trainer" and job.system != "fsdp"
    (run_trainer if uses_trainer else run_loop)(job, model, optimizer, after)
    return model
