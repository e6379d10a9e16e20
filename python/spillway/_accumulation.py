"""Has a Hugging Face Trainer's accumulated micro-batches take turns, where that cannot show."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from spillway._interleaving import interleave
from spillway._offload import Offload
from spillway._users_code import (
    definitions_of,
    find_hazard,
    is_users,
    reason_against_turns,
    say_no_turns,
)


def models_of(trainer: Any) -> Iterator[torch.nn.Module]:
    """Those that it trains, and any reference, teacher or reward model."""
    for value in list(vars(trainer).values()):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.nn.Module) and next(each.parameters(), None) is not None:
                yield each


def _why_not_in_turns(trainer: Any) -> str | None:
    if any(map(is_users, definitions_of(trainer, "training_step"))):
        return "`training_step` is overridden"
    if getattr(trainer.args, "activation_offloading", False):
        return "`activation_offloading` is on"
    for callback in trainer.callback_handler.callbacks:
        if any(map(is_users, definitions_of(callback, "on_substep_end"))):
            return f"{type(callback).__name__} has an `on_substep_end`"
    # A loss may be a module too.
    held = [each for each in vars(trainer).values() if isinstance(each, torch.nn.Module)]
    models = {id(each): each for each in (*models_of(trainer), *held)}.values()
    modules = [module for model in models for module in model.modules()]
    return reason_against_turns(lambda: find_hazard(trainer, "training_step", modules))


class Accumulation:
    """The micro-batches of a step wait for its last one, and then all run."""

    def __init__(self, trainer: Any, offload: Offload) -> None:
        self._trainer, self._offload = trainer, offload
        self._waiting: list[Any] = []
        self._is_plain = False

    def take(self, step: Callable[[Any], torch.Tensor], model: Any, inputs: Any) -> torch.Tensor:
        """In place of `step(inputs)`, which is the Trainer's own `training_step`."""
        trainer = self._trainer
        count = trainer.current_gradient_accumulation_steps
        is_last = trainer.accelerator.sync_gradients or len(self._waiting) + 1 >= count
        if not self._waiting and (is_last or not self._may_take_turns()):
            return step(inputs)
        # A subclass may generate completions here, which it does one micro-batch after another.
        model.train()
        getattr(trainer.optimizer, "train", lambda: None)()
        self._waiting.append(trainer._prepare_inputs(inputs))
        if not is_last:
            return torch.zeros((), device=trainer.args.device)
        prepared, self._waiting = self._waiting, []
        *earlier, last = self._interleave(step, prepared)
        for loss in earlier:
            self._add_to_log(loss)
        return last

    def _may_take_turns(self) -> bool:
        """It asks in every step, since a callback may add a hook. One refusal holds for the run."""
        if self._is_plain:
            return False
        reason = _why_not_in_turns(self._trainer)
        if reason and not self._offload.config().get("quiet"):
            say_no_turns(reason)
        self._is_plain = reason is not None
        accelerator = self._trainer.accelerator
        if accelerator.num_processes > 1:
            refusals = torch.tensor(int(self._is_plain), device=accelerator.device)
            self._is_plain = bool(accelerator.reduce(refusals, "sum"))
        return not self._is_plain

    def _interleave(
        self, step: Callable[[Any], torch.Tensor], prepared: list[Any]
    ) -> list[torch.Tensor]:
        own, prepare = vars(self._trainer), self._trainer._prepare_inputs
        was_own = "_prepare_inputs" in own
        done = {id(each) for each in prepared}
        own["_prepare_inputs"] = lambda inputs: inputs if id(inputs) in done else prepare(inputs)
        try:
            return interleave(self._offload._handle, step, prepared)
        finally:
            own.update(_prepare_inputs=prepare) if was_own else own.pop("_prepare_inputs")

    def _add_to_log(self, loss: torch.Tensor) -> None:
        """As the Trainer does with what `training_step` returns."""
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        trainer._tr_loss += loss
