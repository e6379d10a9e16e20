"""Fills the tensors of a dict in place, so that whoever else has them sees what was loaded."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from spillway import _C
from spillway._modules import is_dense, place_of


def _is_in_use(value: object) -> bool:
    """Whether replacing it would leave a model with the old values."""
    if isinstance(value, torch.nn.Parameter):
        return True
    return isinstance(value, torch.Tensor) and _C.managed(value) is not None


def tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each, seen)


class Filling:
    """Making one changes nothing of `current`, and raises if that cannot take what was saved."""

    def __init__(self, part: str, current: dict[Any, Any], saved: dict[Any, Any]) -> None:
        self._part = part
        self._seen: set[int] = set()
        # Each tensor that stays, with the values that it gets.
        self._by_place: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}
        self._current = current
        self._saved = self._merged(current, saved, part)

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(self._by_place.values())

    def finish(self) -> None:
        with torch.no_grad():
            for target, values in self.pairs():
                target.copy_(values)
        self._current.clear()
        self._current.update(self._saved)

    def _merged(self, current: Any, saved: Any, where: str) -> Any:
        """What was saved, with the tensors that stay in place of their values."""
        if isinstance(current, torch.Tensor) and self._can_fill(current, saved):
            return current
        if isinstance(current, dict) and isinstance(saved, dict) and self._is_new(saved):
            for key, value in current.items():
                merged = self._merged(value, saved.get(key), f"{where}[{key!r}]")
                if key in saved:
                    saved[key] = merged
        elif (
            type(saved) in {list, tuple}
            and isinstance(current, list | tuple)
            and (len(saved) == len(current) and self._is_new(saved))
        ):
            pairs = enumerate(zip(current, saved, strict=True))
            return type(saved)(self._merged(*pair, f"{where}[{i}]") for i, pair in pairs)
        elif any(map(_is_in_use, tensors_in(current, set(self._seen)))):
            raise RuntimeError(
                f"spillway: cannot load the checkpoint: part {self._part!r} differs: {where} holds "
                "a parameter that the checkpoint lacks or has in another shape, or that has no "
                "memory"
            )
        return saved

    def _is_new(self, container: object) -> bool:
        is_new = id(container) not in self._seen
        self._seen.add(id(container))
        return is_new

    def _can_fill(self, current: torch.Tensor, saved: Any) -> bool:
        if not (is_dense(current) and is_dense(saved)) or current.shape != saved.shape:
            return False
        if current.is_meta or current.grad_fn is not None or current.is_inference():
            return False
        if not _is_in_use(current) and (current.dtype != saved.dtype or 0 in current.stride()):
            return False
        # One placeholder may stand for several values.
        _, values = self._by_place.setdefault(place_of(current), (current, saved))
        return _is_in_use(current) or place_of(values) == place_of(saved)
