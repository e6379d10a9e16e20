"""What `Offload.manage` does with a Hugging Face Trainer.

It puts a class of its own between the trainer's class and `Trainer`. So whatever a subclass
overrides still runs, and comes here when it calls `super()`.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from spillway import _accelerate, _resuming
from spillway._frameworks import mapping_files
from spillway._offload import Offload

_Trainer: Any = transformers.Trainer
# Their `training_step` only wraps that of `Trainer`, and their losses keep nothing in attributes.
_KNOWN_PACKAGES = {"spillway", "transformers"}
_KNOWN_CLASSES = {"SFTTrainer", "DPOTrainer", "GRPOTrainer"}


def _is_known(trainer: Any, method: str) -> bool:
    owners = [kind for kind in type(trainer).__mro__ if method in vars(kind)]
    packages = [kind.__module__.partition(".")[0] for kind in owners]
    return method not in vars(trainer) and all(
        package in _KNOWN_PACKAGES or (package == "trl" and kind.__name__ in _KNOWN_CLASSES)
        for kind, package in zip(owners, packages, strict=True)
    )


def _models_of(trainer: Any) -> Iterator[torch.nn.Module]:
    """Those that it trains, and any reference, teacher or reward model."""
    for value in list(vars(trainer).values()):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.nn.Module) and next(each.parameters(), None) is not None:
                yield each


class _Accumulation:
    """The micro-batches of a step, which wait for its last one so that all can take turns."""

    def __init__(self, trainer: Any) -> None:
        self.waiting: list[Any] = []
        # None while it is not known whether the user's own loss keeps something in the trainer,
        # which micro-batches that take turns would overwrite for each other.
        self.interleaves: bool | None = True if _is_known(trainer, "compute_loss") else None
        if not _is_known(trainer, "training_step") or getattr(
            trainer.args, "activation_offloading", False
        ):
            self.interleaves = False


class _Managed(_Trainer):  # type: ignore[misc]
    _offload: Offload
    _accumulation: _Accumulation

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._offload.manage(self.accelerator)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        with self._offload.build():
            return super().call_model_init(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._accumulation = _Accumulation(self)
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            del self._accumulation

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step = functools.partial(
            super().training_step, model, num_items_in_batch=num_items_in_batch
        )
        accumulation = vars(self).get("_accumulation")
        is_last = self.accelerator.sync_gradients
        if accumulation is None or accumulation.interleaves is False:
            return step(inputs)
        if accumulation.interleaves is None:
            return self._watch(step, inputs, is_last=is_last)
        if is_last and not accumulation.waiting:
            return step(inputs)
        # A subclass may generate completions here, which it does one micro-batch after another.
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        accumulation.waiting.append(self._prepare_inputs(inputs))
        if not is_last:
            return torch.zeros((), device=self.args.device)
        prepared, accumulation.waiting = accumulation.waiting, []
        return torch.stack(self._interleave(step, prepared)).float().sum()

    def _watch(self, step: Any, inputs: Any, *, is_last: bool) -> Any:
        before = vars(self).copy()
        loss = step(inputs)
        if any(before.get(name, before) is not value for name, value in vars(self).items()):
            self._accumulation.interleaves = False
        elif is_last:
            self._accumulation.interleaves = True
        return loss

    def _interleave(self, step: Any, prepared: list[Any]) -> list[torch.Tensor]:
        own, prepare = vars(self), self._prepare_inputs
        was_own = "_prepare_inputs" in own
        done = {id(each) for each in prepared}
        own["_prepare_inputs"] = lambda inputs: inputs if id(inputs) in done else prepare(inputs)
        try:
            return self._offload.interleave(step, prepared)
        finally:
            own.update(_prepare_inputs=prepare) if was_own else own.pop("_prepare_inputs")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _resuming.save_state(_resuming.place_of(output_dir), self.optimizer)
        if self.args.should_save:
            torch.save(_resuming.PLACEHOLDER, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _resuming.place_of(checkpoint).exists():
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
    for model in _models_of(trainer):
        _accelerate.take_model(offload, trainer.accelerator, model)
    if not isinstance(trainer, _Managed):
        trainer.__class__ = _managed_class(type(trainer))
    trainer._offload = offload
