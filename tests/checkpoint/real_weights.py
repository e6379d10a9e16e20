"""Checks that published weights pass through Spillway as the safetensors package reads them.

Usage: real_weights.py COPY_WEIGHTS_PROGRAM. It downloads 1.3 GB, so CTest does not run it.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import torch
from safetensors.torch import load_file

MODELS = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "microsoft/resnet-50",
)


def bits(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, bytes]:
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def check(program: Path, model: str) -> None:
    path = huggingface_hub.hf_hub_download(model, "model.safetensors")
    expected = load_file(path)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        subprocess.run([program, path, folder], check=True)
        for form, dtype in (("same", torch.float32), ("bf16", torch.bfloat16)):
            shards = Path(folder, form).glob("*.safetensors")
            copied = {name: value for shard in shards for name, value in load_file(shard).items()}
            if copied.keys() != expected.keys():
                sys.exit(f"{model}: the names differ: {copied.keys() ^ expected.keys()}")
            for name, value in expected.items():
                wanted = value.to(dtype) if value.dtype == torch.float32 else value
                if bits(copied[name]) != bits(wanted):
                    sys.exit(f"{model}: {name} differs as {form}")
    print(f"{model}: all {len(expected)} tensors agree, as stored and as bf16")


if __name__ == "__main__":
    for each in MODELS:
        check(Path(sys.argv[1]), each)
