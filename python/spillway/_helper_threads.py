"""What an optimizer's own step needs when it gives work to other threads.

The step's arithmetic is put off on its own thread, so that has to run before another thread looks.
"""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.pool import Pool
from typing import Any

import torch

from spillway import _C
from spillway._wrapping import Function, Replacements, wrapping

# A `queue.Queue`, an event and a semaphore all wake other threads through a condition.
_HAND_OVER = (
    (threading.Thread, "start"),
    (threading.Condition, "notify"),
    (ThreadPoolExecutor, "submit"),
    (threading.Barrier, "wait"),
    *((Pool, name) for name in ("apply_async", "_map_async", "imap", "imap_unordered")),
)


@dataclass
class _Step:
    parameters: list[torch.Tensor]
    has_helpers: bool = False


# By the thread that is within it.
_steps: dict[int, _Step] = {}


def _hand_over(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (step := _steps.get(threading.get_ident())) is None:
        return original(*args, **kwargs)
    step.has_helpers = True
    with _C.pause():
        return original(*args, **kwargs)


@Replacements
def _watching_threads() -> Iterator[tuple[object, str, object]]:
    for owner, name in _HAND_OVER:
        yield owner, name, wrapping(getattr(owner, name), _hand_over)


def _offloads_of(parameters: Iterable[torch.Tensor]) -> set[int]:
    return {found.offload for found in map(_C.managed, parameters) if found}


def refuse_if_helper(parameters: list[torch.Tensor]) -> None:
    """Steps take turns, so this one would wait for a step that may be waiting for it."""
    for thread, step in _steps.copy().items():
        is_waited_for = step.has_helpers and thread != threading.get_ident()
        if is_waited_for and _offloads_of(step.parameters) & _offloads_of(parameters):
            raise RuntimeError(
                "spillway: an optimizer's step cannot have other threads take steps, since the "
                "steps of one Offload take turns; call the inner optimizers one after another"
            )


@contextmanager
def with_helpers(parameters: list[torch.Tensor]) -> Iterator[None]:
    """For the length of a step, which may be within another."""
    refuse_if_helper(parameters)
    thread = threading.get_ident()
    with ExitStack() as stack:
        if thread not in _steps:
            _steps[thread] = _Step(parameters)
            stack.callback(_steps.pop, thread)
        with _watching_threads:
            yield
