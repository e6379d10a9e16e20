"""Has torch's own clipping do without a pass over managed gradients."""

from collections.abc import Iterable
from typing import Any

import torch

from spillway import _C
from spillway._wrapping import Function, wrap_everywhere

_EUCLIDEAN = 2.0


def _get_total_norm(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    return _C.call_with_norms_from_sums(lambda: original(*args, **kwargs))


def _clip_grad_norm(  # noqa: PLR0913, PLR0917 - they are torch's
    original: Function,
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = _EUCLIDEAN,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    """On ranks it would gather every gradient, where they need only exchange one number."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_ranks and not torch.compiler.is_compiling():
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        first = next((each for each in parameters if each.requires_grad), None)
        managed = None if first is None else _C.managed(first)
        is_usual = float(norm_type) == _EUCLIDEAN and not error_if_nonfinite
        if first is not None and managed and managed.shared and is_usual:
            norm = _C.clip_grad_norm(first, parameters, float(max_norm))
            if norm is not None:
                return torch.tensor(norm, dtype=torch.float64).to(first)
    return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def install() -> None:
    wrappers: dict[str, Function] = {
        "_get_total_norm": _get_total_norm,
        "clip_grad_norm_": _clip_grad_norm,
    }
    wrap_everywhere(torch.nn.utils.clip_grad, wrappers)
