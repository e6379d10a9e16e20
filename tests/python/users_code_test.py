"""Which of a user's code is taken to be safe when micro-batches take turns."""

import sys
import tempfile
import unittest
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import accelerate

from spillway._users_code import find_hazard

# Each case is the body of `forward`, with what the reason has to say, or None if it is safe.
MODULE = """
import collections, contextlib, dataclasses, functools, threading
from unittest import mock
import torch
from torch import nn

TABLE, LAST, LOCK, LOCAL = {{}}, None, threading.Lock(), threading.local()

def remember(value, kept=[]):
    kept.append(value)

def enter(table, value):
    table[0] = value

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add

count = counter()

@contextlib.contextmanager
def noted(value):
    global LAST
    LAST = value
    yield

def logged(function):
    @functools.wraps(function)
    def call(*args):
        TABLE.update(args=args)
        return function(*args)
    return call

relu = logged(nn.functional.relu)

class Meter:
    def __call__(self, value):
        self.last = value

@dataclasses.dataclass
class Pair:
    first: object

@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 2.0

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = 2
        return x * 2

class Keeps(Twice):
    @staticmethod
    def backward(ctx, gradient):
        TABLE["gradient"] = gradient

teacher = nn.Sequential(nn.Tanh())
teacher[0].register_forward_hook(lambda *given: TABLE.update(seen=given))
scripted = torch.jit.script(nn.Tanh())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList()
        self.layers.append(nn.Linear(2, 2))
        self.register_buffer("mask", torch.ones(2))
        self.cache, self.recent, self.meter = {{}}, collections.deque(), Meter()
        self.options, self.steps, self.rows = Options(), [abs, remember], iter([])

    def helper(self, x):
        self.kept = x

    @property
    def table(self):
        return TABLE

    @torch.no_grad()
    def forward(self, x, inputs):
        {body}
"""
CASES = {
    "return sum(layer(x) for layer in self.layers) * self.mask * self.options.scale": None,
    "labels = inputs.pop('labels'); x += labels * self.mask": None,
    "return inputs.pop('labels'), self.cache[0], scripted(x)": None,
    "found = []; found.append(x); x[0] = 0; x.relu_()": None,
    "return Pair(Twice.apply(x)), self.cache.get(0), TABLE[0], super().forward(x)": None,
    "total = 0; [total := total + each for each in x]": None,
    "self.cache['x'] = x": "Net.forward changes a container, which may be `cache`",
    "alias = self.recent; alias.appendleft(x)": "`recent`",
    "alias = getattr(self, 'recent'); alias += [x]": "`recent`",
    "enter(self.cache, x)": "enter changes a container, which may be `cache`",
    "self.table[0] = x": "`TABLE`",
    "self.mask.copy_(x)": "changes a tensor, which may be `mask`",
    "inputs = self.recent; inputs.append(x)": "`recent`",
    "getattr(self.recent, 'append')(x)": "`recent`",
    "next(self.rows)": "`rows`",
    "if x.sum() > 1e9: self.helper(x)": "Net.helper assigns `kept`",
    "self.meter(x)": "Meter.__call__ assigns `last`",
    "self.layers[0].note = x": "assigns `note`",
    "setattr(self, 'note', x)": "through `setattr`",
    "remember(x)": "remember changes a container",
    "[step(x) for step in self.steps]": "remember changes a container",
    "count()": "assigns `count`",
    "with noted(x): pass": "noted assigns `LAST`",
    "relu(x)": "`TABLE`",
    "Keeps.apply(x)": "Keeps.backward changes a container",
    "teacher(x)": "`TABLE`",
    "self.register_buffer('last', x)": "through `register_buffer`",
    "with LOCK: pass": "the lock `LOCK`",
    "return getattr(LOCAL, 'scale', 1)": "the thread-local `LOCAL`",
    "with mock.patch('os.sep'): pass": "patch something with `mock`",
    "return inputs.sync_gradients": "reads `sync_gradients`",
}


def hazard_of(model: Any) -> str | None:
    return find_hazard(model, "forward", list(model.modules()))


def load(body: str) -> dict[str, Any]:
    variables: dict[str, Any] = {"__name__": __name__}
    exec(MODULE.format(body=body), variables)
    return variables


class UsersCode(unittest.TestCase):
    def test_it_finds_each_way_to_keep_a_value_and_lets_the_rest_pass(self) -> None:
        for body, expected in CASES.items():
            with self.subTest(body):
                found = hazard_of(load(body)["Net"]())
                if expected is None:
                    self.assertIsNone(found)
                else:
                    self.assertIn(expected, found or "")

    def test_it_finds_what_a_library_calls(self) -> None:
        variables = load("pass")
        layer = variables["nn"].Conv1d(1, 1, 1)
        self.assertIsNone(hazard_of(layer))
        layer._conv_forward = variables["Meter"]().__call__
        self.assertIn("assigns `last`", hazard_of(layer) or "")
        layer._conv_forward = accelerate.utils.convert_outputs_to_fp32(variables["remember"])
        self.assertIn("remember changes", hazard_of(layer) or "")
        with mock.patch("torch.nn.functional.relu", variables["relu"]):
            self.assertIn("`TABLE`", hazard_of(variables["nn"].ReLU()) or "")

    def test_it_reads_a_module_of_the_users_that_has_the_name_of_a_library(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for installed in ("einops-1.0.dist-info", "rich.egg-info", "my_kernels-1.0.dist-info"):
            (folder / installed).mkdir()
        for name in ("kernels", "datasets", "code", "einops", "rich"):
            module, is_read = ModuleType(name), name not in {"einops", "rich"}
            if name == "datasets":
                module.__path__ = [str(folder / name)]
            else:
                module.__file__ = str(folder / f"{name}.py")
            exec(MODULE.format(body="remember(x)"), vars(module))
            vars(module)["keep"] = module.remember
            caller = load("other.keep(x)")
            caller["other"] = module
            with self.subTest(name), mock.patch.dict(sys.modules, {name: module}):
                self.assertEqual(hazard_of(module.Net()) is not None, is_read)
                self.assertEqual(hazard_of(caller["Net"]()) is not None, is_read)


if __name__ == "__main__":
    unittest.main()
