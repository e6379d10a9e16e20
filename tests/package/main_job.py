"""With torch alone, an installed package has to train beyond its budget, save and resume.

Its argument is the kind of device that it has to find.
"""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import spillway


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> None:
    for step in steps:
        rows = torch.randn(4, 256, generator=torch.Generator().manual_seed(step))
        model(rows.to(next(model.parameters()))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder: Path, device: str) -> None:
    offload = spillway.Offload(host_budget="2MiB", spill_dirs=folder)
    if offload.device().type != device:
        sys.exit(f"it runs on {offload.device()}")
    model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(16)]).to(device)
    plain = copy.deepcopy(model)
    optimizer, reference = (
        torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (model, plain)
    )
    offload.manage(optimizer)
    train(model, optimizer, range(2))
    spillway.save_checkpoint(folder / "saved", model, optimizer)
    train(model, optimizer, range(7, 9))
    spillway.load_checkpoint(folder / "saved", model, optimizer)
    train(model, optimizer, range(2, 4))
    train(plain, reference, range(4))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    if offload.stats().disk_read_bytes == 0:
        sys.exit("nothing was read from the drive")
    command = Path(spillway.__file__).parents[1] / "bin/spillway"
    subprocess.run([sys.executable, command, "checkpoint", "inspect", folder / "saved"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        main(Path(scratch), sys.argv[1])
