"""Gives offloaded tensors their pointers for the length of a call to a kernel that needs them.

Those are the graphs that Inductor has compiled, Triton's kernels, and the functions of extensions.
"""

import importlib.machinery
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from spillway import _C
from spillway._wrapping import Function, when_imported, wrap, wrap_everywhere

# The documentation that pybind11 gives a function begins with its signature.
_TAKES_TENSORS = re.compile(r"(torch\.|at::)Tensor")


def _offloaded(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if _C.is_tagged(value):
                yield value
        elif type(value) in {list, tuple}:
            yield from _offloaded(value)  # type: ignore[arg-type]


def _run_graph(original: Function, graph: Any, inputs: list[Any]) -> Any:
    read = list(_offloaded(inputs))
    if not read:
        return original(graph, inputs)
    try:
        lease = _C.lease(read, list(_offloaded(inputs[i] for i in graph.mutated_input_idxs)))
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            "spillway: a compiled graph holds all its weights while it runs, and this one has too "
            "many. Compile the model's blocks in place of the whole, as in `for layer in layers: "
            f"layer.compile()`, or raise the budget. {str(error).removeprefix('spillway: ')}"
        ) from None
    with lease:
        return original(graph, inputs)


def _run_kernel(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [] if torch.compiler.is_compiling() else list(_offloaded((*args, *kwargs.values())))
    if not tensors:
        return original(*args, **kwargs)
    with _C.scratch_lease(tensors):
        return original(*args, **kwargs)


def _wrap_extension(module: types.ModuleType) -> None:
    if module.__name__.partition(".")[0] in {"torch", "spillway"}:
        return
    functions = {}
    for name, value in list(vars(module).items()):
        if type(value) is types.BuiltinFunctionType and _TAKES_TENSORS.search(value.__doc__ or ""):
            functions[name] = _run_kernel
        elif type(value) is types.ModuleType and value.__name__ == f"{module.__name__}.{name}":
            _wrap_extension(value)
    if functions:
        wrap_everywhere(module, functions)


def _load_extension(original: Function, loader: object, module: types.ModuleType) -> None:
    original(loader, module)
    _wrap_extension(module)


def install() -> None:
    """It imports none of those."""
    when_imported(
        "torch._inductor.output_code",
        lambda module: wrap(module.CompiledFxGraph, "__call__", _run_graph),
    )
    when_imported("triton.runtime.jit", lambda module: wrap(module.JITFunction, "run", _run_kernel))
    when_imported(
        "triton.runtime.interpreter",
        lambda module: wrap(module.InterpretedFunction, "run", _run_kernel),
    )
    loader = importlib.machinery.ExtensionFileLoader
    wrap(loader, "exec_module", _load_extension)
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and isinstance(vars(module).get("__loader__"), loader):
            _wrap_extension(module)
