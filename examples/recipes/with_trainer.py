"""Hugging Face's Trainer. It runs under torchrun too."""

from typing import Any

from common import Job, hf, main


def train(job: Job) -> list[dict[str, Any]]:
    arguments = hf.TrainingArguments(**job.arguments())
    trainer = hf.Trainer(job.load(), arguments, train_dataset=job.rows())
    if job.offload:
        job.offload.manage(trainer)
    trainer.train()
    return list(trainer.state.log_history)


if __name__ == "__main__":
    main(train)
