"""PyTorch's own catalogue of operations, on managed tensors beside plain ones.

OPINFO_SAMPLES sets how many of each operation's samples are tried, and OPINFO_NAME picks one.
"""

import faulthandler
import itertools
import os
import unittest
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from support import OffloadTest, is_offloaded

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", "20"))
# Their values are whatever the memory held.
UNINITIALIZED = ("empty", "new_empty")
# In plain torch 2.11 this solver of lstsq rounds differently from one call to the next.
GELSY_REPEATS = torch.__version__ >= "2.14"


def copied(value: Any, place: Callable[[Tensor], None]) -> Any:
    """A tensor gets a copy of its whole storage, so that strides and offsets stay."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
        return value
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).clone()
    place(whole)
    view = whole.as_strided(value.size(), value.stride(), value.storage_offset()).detach()
    return view.requires_grad_(value.requires_grad)


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)]


def outcome(function: Any, sample: Any, place: Callable[[Tensor], None], backward: bool) -> Any:
    """The results, the arguments afterwards, and the gradients."""
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = arguments = pytree.tree_map(lambda each: copied(each, place), given)
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(first, *args, **kwargs))
    inputs = [each for each in tensors_in(arguments) if each.requires_grad]
    outputs = [each for each in tensors_in(results) if each.requires_grad]
    gradients: Any = ()
    if backward and inputs and outputs:
        seeds = [torch.ones_like(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return results, tensors_in(arguments), gradients


class OpInfo(OffloadTest):
    def compare(self, op: Any, function: Any, dtype: torch.dtype, backward: bool) -> int:
        """Returns how many samples ran on an offloaded tensor."""
        count = 0
        samples = op.sample_inputs("cpu", dtype, requires_grad=backward)
        for sample in itertools.islice(samples, SAMPLES):
            try:
                expected = outcome(function, sample, lambda _: None, backward)
            except (RuntimeError, TypeError, ValueError):
                continue  # PyTorch refuses it, as when a result cannot be in place
            given = tensors_in((sample.input, sample.args, sample.kwargs))
            if any(new.numel() > old.numel() for new, old in zip(expected[1], given, strict=True)):
                with self.assertRaisesRegex(RuntimeError, "cannot grow in place"):
                    outcome(function, sample, self.offload.manage, backward)
                continue
            found = outcome(function, sample, self.offload.manage, backward)
            count += any(each.layout == torch.strided and is_offloaded(each) for each in found[1])
            if sample.kwargs.get("driver") == "gelsy" and not GELSY_REPEATS:
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
            elif not op.name.startswith(UNINITIALIZED):
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        return count

    def test_every_operation_gives_the_same_bits(self) -> None:
        faulthandler.enable()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.offload = self.make_offload(host_budget="64MiB")
        ops: list[Any] = [op for op in op_db if os.environ.get("OPINFO_NAME", op.name) == op.name]
        ops = [op for op in ops if not op.name.startswith("jiterator")]  # only for CUDA
        covered = set()
        for op in ops:
            dtypes = op.supported_dtypes("cpu")
            for dtype in [each for each in (torch.float32, torch.int64) if each in dtypes][:1]:
                with self.subTest(op.full_name):
                    # Some take other paths when no gradient is wanted.
                    if self.compare(op, op, dtype, backward=False):
                        covered.add(op.full_name)
                    if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
                        self.compare(op, op, dtype, backward=True)
                    if op.inplace_variant is not None:
                        self.compare(op, op.inplace_variant, dtype, backward=False)
        print(f"{len(covered)} of {len(ops)} operations ran on offloaded tensors")
        self.assertGreater(len(covered), 0.85 * len(ops))


if __name__ == "__main__":
    unittest.main()
