"""Supervised fine-tuning with TRL."""

from typing import Any

import datasets
import trl

from common import Job, counting, main


def train(job: Job) -> list[dict[str, Any]]:
    data = datasets.Dataset.from_list([{"text": counting(i, 8 + i % 5)} for i in range(64)])
    arguments = trl.SFTConfig(**job.arguments())
    trainer = trl.SFTTrainer(
        job.load(), arguments, train_dataset=data, processing_class=job.tokenizer()
    )
    if job.offload:
        job.offload.manage(trainer)
    trainer.train()
    return list(trainer.state.log_history)


if __name__ == "__main__":
    main(train)
