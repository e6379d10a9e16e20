"""Writes a Llama of any size to a folder, in little time and memory. Its layers are all alike."""

import argparse
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

hf: Any = transformers

# The layers, the width, the inner width and the vocabulary.
SHAPES = {
    "small": (8, 256, 1024, 256),
    "1b": (20, 2048, 5632, 32_000),
    "7b": (34, 4096, 11_008, 32_000),
}


def write_tokenizer(folder: Path) -> None:
    """It has a token for each byte."""
    parts: Any = tokenizers
    alphabet = sorted(parts.pre_tokenizers.ByteLevel.alphabet())
    own = parts.Tokenizer(parts.models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    own.pre_tokenizer = parts.pre_tokenizers.ByteLevel()
    hf.PreTrainedTokenizerFast(tokenizer_object=own).save_pretrained(folder)


def write_llama(folder: Path, size: str, *, quantized: bool) -> None:
    layers, width, inner_width, vocabulary = SHAPES[size]
    config = hf.LlamaConfig(
        num_hidden_layers=1,
        hidden_size=width,
        intermediate_size=inner_width,
        num_attention_heads=width // 128,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if quantized:
        model.save_pretrained(folder)
        four_bits = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        model = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)
        (folder / "model.safetensors").unlink()
    model.config.num_hidden_layers = layers
    model.config.save_pretrained(folder)
    write_tokenizer(folder)

    first = "model.layers.0."
    tensors = {name: each.cpu() for name, each in model.state_dict().items()}
    layer = {name: tensors.pop(name) for name in list(tensors) if name.startswith(first)}
    shards = [tensors] + [
        {name.replace(first, f"model.layers.{i}."): each for name, each in layer.items()}
        for i in range(layers)
    ]
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SHAPES, default="1b")
    parser.add_argument("--quantized", action="store_true", help="in 4 bits, by bitsandbytes")
    args = parser.parse_args()
    write_llama(args.folder, args.size, quantized=args.quantized)
    print("{}")
