"""A loop of one's own, with accelerate. It runs under torchrun too."""

from typing import Any

import accelerate
import torch

from common import MICRO_BATCHES, Job, main


def train(job: Job) -> list[dict[str, Any]]:
    accelerator = accelerate.Accelerator(
        gradient_accumulation_steps=MICRO_BATCHES, cpu=not torch.cuda.is_available()
    )
    if job.offload:
        job.offload.manage(accelerator)
    model = job.load()
    rows: Any = job.rows()[: 2 * MICRO_BATCHES * job.steps]
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, 2)
    )
    logs = []
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                logs.append({"loss": loss.item(), "grad_norm": norm.item()})
                accelerator.print(logs[-1])
            optimizer.step()
            optimizer.zero_grad()
    return logs


if __name__ == "__main__":
    main(train)
