"""Reinforcement learning with TRL. The offloaded model generates its own completions."""

from typing import Any

import datasets
import trl

from common import Job, counting, main


def sevens(completions: list[str], **_: object) -> list[float]:
    return [float(each.count("7")) for each in completions]


def train(job: Job) -> list[dict[str, Any]]:
    data = datasets.Dataset.from_list([{"prompt": counting(i, 4)} for i in range(64)])
    arguments = trl.GRPOConfig(
        num_generations=4, max_completion_length=4, beta=0.04, **job.arguments()
    )
    model, tokenizer = job.load(), job.tokenizer()
    with job.building():  # the trainer loads the reference model
        trainer = trl.GRPOTrainer(model, sevens, arguments, data, processing_class=tokenizer)
    if job.offload:
        job.offload.manage(trainer)
    trainer.train()
    return list(trainer.state.log_history)


if __name__ == "__main__":
    main(train)
