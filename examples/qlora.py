"""Trains LoRA adapters on a 4-bit base that need not fit in memory.

A base that is stored in 4 bits is read straight from its files. Any other is quantized as it loads.
It needs transformers, accelerate, peft and bitsandbytes.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import spillway

hf: Any = transformers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--text", type=Path, default=Path(__file__).parent / "gpt2/default_text.txt", help="UTF-8")
    add("--out", type=Path, default=Path("adapter"), help="the folder for the result")
    add("--steps", type=int, default=20, help="of training")
    add("--tokens", type=int, default=256, help="in a step")
    add("--lr", type=float, default=2e-4, help="the learning rate")
    add("--host-budget", default="1GiB", help="the memory for weights")
    add("--spill-dir", help="a folder on a fast drive")
    args = parser.parse_args()
    if args.steps < 1 or args.tokens < 2:  # noqa: PLR2004 - a token is predicted from another
        parser.error("it takes at least one step of two tokens")
    return args


def load_base(name: str, offload: spillway.Offload) -> Any:
    device = offload.device()
    # Most CPUs multiply in bf16 far more slowly than in fp32.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    config = hf.AutoConfig.from_pretrained(name)
    options = {"config": config, "dtype": dtype, "device_map": device, "use_kernels": False}
    if stored := getattr(config, "quantization_config", None):
        stored["bnb_4bit_compute_dtype"] = dtype
    else:
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    with offload.build():
        return hf.AutoModelForCausalLM.from_pretrained(name, **options)


def train(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = hf.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < args.tokens:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, and a step takes {args.tokens}")
    rows = tokens.unfold(0, args.tokens, args.tokens)
    args.out.mkdir(parents=True, exist_ok=True)

    offload = spillway.Offload(host_budget=args.host_budget, spill_dirs=args.spill_dir)
    base = load_base(args.model, offload)
    base.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).train()
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = spillway.AdamW(adapters, lr=args.lr, offload=offload)

    for step in range(args.steps):
        row = rows[step % len(rows)][None].to(base.device)
        loss = model(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

    model.save_pretrained(args.out)
    written = offload.stats().disk.traffic_by_role["parameter"].bytes_in / 2**20
    print(f"The adapters are in {args.out}. {written:.0f} MiB of weights went to the spill drive.")


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
