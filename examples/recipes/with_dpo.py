"""Preference tuning with TRL. The reference model is offloaded too."""

from typing import Any

import datasets
import trl

from common import Job, counting, main


def train(job: Job) -> list[dict[str, Any]]:
    data = datasets.Dataset.from_list(
        [
            {"prompt": counting(i, 4), "chosen": counting(i + 4, 4), "rejected": counting(i + 9, 3)}
            for i in range(64)
        ]
    )
    arguments = trl.DPOConfig(**job.arguments())
    model, tokenizer = job.load(), job.tokenizer()
    with job.building():  # the trainer loads the reference model
        trainer = trl.DPOTrainer(
            model, args=arguments, train_dataset=data, processing_class=tokenizer
        )
    if job.offload:
        job.offload.manage(trainer)
    trainer.train()
    return list(trainer.state.log_history)


if __name__ == "__main__":
    main(train)
