"""The GPU of a test, which is a real one or the preloaded stand-in for CUDA."""

import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import spillway

MIB = 2**20
_process = ctypes.CDLL(None)
IS_STAND_IN = hasattr(_process, "cuda_stand_in_counts")


def counts(offload: spillway.Offload) -> Counter[str]:
    """What has been done so far.

    The stand-in counts all that the process does. On a GPU only Spillway's own copies are known.
    """
    offload.synchronize()
    stats = offload.stats()
    found = Counter(
        up_bytes=stats.uploaded_bytes,
        down_bytes=stats.downloaded_bytes,
        late_bytes=stats.demand_uploaded_bytes,
        weights_up_bytes=stats.device.traffic_by_role["parameter"].bytes_in,
        gradients_down_bytes=stats.device.traffic_by_role["gradient"].bytes_out,
    )
    if IS_STAND_IN:
        _process.cuda_stand_in_counts.restype = ctypes.c_char_p
        dict.update(found, json.loads(_process.cuda_stand_in_counts()))
    return found


@contextmanager
def counting(offload: spillway.Offload) -> Iterator[Counter[str]]:
    """Once the block has ended, the result has what it did."""
    before = counts(offload)
    done: Counter[str] = Counter()
    yield done
    done.update(counts(offload) - before)


def violations() -> str:
    if not IS_STAND_IN:
        return ""
    _process.cuda_stand_in_violations.restype = ctypes.c_char_p
    return str(_process.cuda_stand_in_violations().decode())


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def block(size_bytes: int) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
