"""What `Offload.manage` does with a Hugging Face Trainer.

It puts a class of its own between the trainer's class and `Trainer`. So whatever a subclass
overrides still runs, and comes here when it calls `super()`.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from spillway import _accelerate, _resuming
from spillway._accumulation import Accumulation, models_of
from spillway._frameworks import mapping_files
from spillway._offload import Offload

_Trainer: Any = transformers.Trainer


def _is_streamed(file: Path) -> bool:
    """The subfolder alone would not tell, since it may be left from an earlier run."""
    return file.exists() and _resuming.is_placeholder(torch.load(file, "meta", weights_only=True))


class _Managed(_Trainer):  # type: ignore[misc]
    _offload: Offload
    _accumulation: Accumulation

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._offload.manage(self.accelerator)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        with self._offload.build():
            return super().call_model_init(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._accumulation = Accumulation(self, self._offload)
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            del self._accumulation

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step = functools.partial(
            super().training_step, model, num_items_in_batch=num_items_in_batch
        )
        if "_accumulation" not in vars(self):
            return step(inputs)
        return self._accumulation.take(step, model, inputs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _resuming.save_state(_resuming.place_of(output_dir), self.optimizer)
        if self.args.should_save:
            torch.save(_resuming.PLACEHOLDER, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _is_streamed(Path(checkpoint, OPTIMIZER_NAME)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        _resuming.load_state(_resuming.place_of(checkpoint), self.optimizer)
        saved = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(saved)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._offload.build(), mapping_files():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._offload.build(), mapping_files():
            super()._load_best_model()


@functools.cache
def _managed_class(kind: Any) -> Any:
    bases = (_Managed,) if kind is _Trainer else (kind, _Managed)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def manage(offload: Offload, trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"spillway: the Trainer would copy the model to {trainer.args.n_gpu} GPUs in one "
            "process. Start it with torchrun, or name one GPU in CUDA_VISIBLE_DEVICES"
        )
    offload.manage(trainer.accelerator)
    for model in models_of(trainer):
        _accelerate.take_model(offload, trainer.accelerator, model)
    if not isinstance(trainer, _Managed):
        trainer.__class__ = _managed_class(trainer.__class__)
    trainer._offload = offload
