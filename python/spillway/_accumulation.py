"""Has the accumulated micro-batches of a Hugging Face Trainer take turns, where that cannot show.

Micro-batches that take turns would overwrite whatever a user's code keeps for one of them outside
its own variables. So they do only where no such code is in sight.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from spillway._offload import Offload

# The hooks of these keep nothing for a micro-batch, and neither do the methods of those classes.
_KNOWN_PACKAGES = {"accelerate", "peft", "spillway", "torch", "transformers"}
_KNOWN_CLASSES = {"SFTTrainer", "DPOTrainer", "GRPOTrainer"}


def models_of(trainer: Any) -> Iterator[torch.nn.Module]:
    """Those that it trains, and any reference, teacher or reward model."""
    for value in list(vars(trainer).values()):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.nn.Module) and next(each.parameters(), None) is not None:
                yield each


def _package_of(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _users_own(trainer: Any, method: str) -> list[Any]:
    """Its definitions of that method that are not the libraries'."""
    owners = [
        kind
        for kind in type(trainer).__mro__
        if _package_of(kind) not in _KNOWN_PACKAGES
        and not (_package_of(kind) == "trl" and kind.__name__ in _KNOWN_CLASSES)
    ]
    return [vars(owner)[method] for owner in (trainer, *owners) if method in vars(owner)]


def _has_users_hooks(trainer: Any) -> bool:
    tables = [torch.nn.modules.module._global_forward_hooks]
    for model in models_of(trainer):
        for module in model.modules():
            tables += [module._forward_hooks, module._forward_pre_hooks]
    return any(
        _package_of(hook) not in _KNOWN_PACKAGES for each in tables for hook in each.values()
    )


def _asks_for_its_place(loss: Any) -> bool:
    """All of them would see that the step is about to be taken."""
    code = getattr(inspect.unwrap(loss), "__code__", None)
    return code is None or "sync_gradients" in code.co_names


def _attributes_of(trainer: Any) -> dict[object, object]:
    """With the entries of those that are dicts."""
    found: dict[object, object] = dict(vars(trainer))
    for name, value in vars(trainer).items():
        if isinstance(value, dict):
            found |= {(name, key): each for key, each in value.items()}
    return found


class Accumulation:
    """The micro-batches of a step wait for its last one, and then all run."""

    def __init__(self, trainer: Any, offload: Offload) -> None:
        self._trainer, self._offload = trainer, offload
        self._waiting: list[Any] = []
        losses = _users_own(trainer, "compute_loss")
        self._is_plain = bool(
            _users_own(trainer, "training_step")
            or any(map(_asks_for_its_place, losses))
            or getattr(trainer.args, "activation_offloading", False)
        )
        # The first step then runs plainly, to show whether the loss keeps something in the trainer.
        self._is_watching = bool(losses) or callable(trainer.compute_loss_func)

    def take(self, step: Callable[[Any], torch.Tensor], model: Any, inputs: Any) -> torch.Tensor:
        """In place of `step(inputs)`, which is the Trainer's own `training_step`."""
        trainer = self._trainer
        if self._is_watching:
            return self._watch(step, inputs)
        count = trainer.current_gradient_accumulation_steps
        is_last = trainer.accelerator.sync_gradients or len(self._waiting) + 1 >= count
        if not self._waiting and (self._is_plain or is_last or _has_users_hooks(trainer)):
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

    def _watch(self, step: Callable[[Any], torch.Tensor], inputs: Any) -> torch.Tensor:
        before = _attributes_of(self._trainer)
        loss = step(inputs)
        now = _attributes_of(self._trainer)
        self._is_plain |= any(before.get(key, before) is not value for key, value in now.items())
        self._is_watching = not self._trainer.accelerator.sync_gradients
        return loss

    def _interleave(
        self, step: Callable[[Any], torch.Tensor], prepared: list[Any]
    ) -> list[torch.Tensor]:
        own, prepare = vars(self._trainer), self._trainer._prepare_inputs
        was_own = "_prepare_inputs" in own
        done = {id(each) for each in prepared}
        own["_prepare_inputs"] = lambda inputs: inputs if id(inputs) in done else prepare(inputs)
        try:
            return self._offload.interleave(step, prepared)
        finally:
            own.update(_prepare_inputs=prepare) if was_own else own.pop("_prepare_inputs")

    def _add_to_log(self, loss: torch.Tensor) -> None:
        """As the Trainer does with what `training_step` returns."""
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        trainer._tr_loss += loss
