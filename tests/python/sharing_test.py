"""What the micro-batches of `interleave` are found to overwrite for each other."""

import functools
import sys
import textwrap
import unittest
from types import ModuleType
from typing import Any
from unittest import mock

from spillway._sharing import Sharing

MODULE = """
import argparse, collections, contextlib, dataclasses, functools, heapq, threading, types
from unittest import mock
import numpy, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

state, losses, queue, stack = {{"scale": 1.0, "inner": {{}}}}, [], [1, 2], []
cache, logs, array = {{}}, collections.defaultdict(list), numpy.zeros(2)
options, fresh, tables = argparse.Namespace(scale=1.0), types.SimpleNamespace(), [{{}}, {{}}]
batches, results, sizes, total = [{{"x": 0}}, {{"x": 1}}], [None, None], [2, 2], 0.0
stream = torch.utils.data.SequentialSampler([])

class Meter:
    instances = 0
    def __init__(self):
        self.sum = self.count = self.mean = 0
    def update(self, value):
        self.last = value
        self.sum += value
        self.count += 1
        self.mean = self.sum / self.count
    def next(self):
        self.count += 1
        return self.count
    @property
    def table(self):
        return state

@dataclasses.dataclass(slots=True)
class Slots:
    table: dict

class Scope:
    def __init__(self, target):
        self.target = target
    def __enter__(self):
        self.target.scale = 2.0
    def __exit__(self, *error):
        self.target.scale = 1.0

@contextlib.contextmanager
def pushed(value):
    stack.append(value)
    yield
    stack.pop()

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.notes, self.weight = {{}}, nn.Parameter(torch.ones(1))
    def forward(self, x, extra=None):
        self.last = x
        x[0] = 0
        if extra is not None:
            extra["seen"] = x
        return x * self.weight * self.notes.get("scale", options.scale) + self.last

def put(table, value): table["scale"] = value
def add(batch, table): table["loss"] += batch.pop("x")
def get_state(): return state
def remember(value, kept=[]): kept.append(value); return kept[0]
def note(module, inputs): module.notes["scale"] = inputs

def mask(size):
    if size not in cache:
        cache[size] = torch.ones(size)
    return cache[size]

class Callback:
    def on_start(self, target, value):
        target.scale = value
    def on_end(self):
        state["scale"] = 0

class Derived(Callback):
    def on_start(self, *given):
        super().on_start(*given)

class Loop:
    def __init__(self):
        self.step = self.size = self.sum = 0
        self.lazy = None
    def train(self):
        self.step += 1
    def fire(self, event, *given):
        getattr(callback, event)(options, *given)

class Shifted(Layer):
    @torch.no_grad()
    def twice(self, x):
        state["x"] = x
        return super().forward(x) + state["x"]

class Rows:
    def __init__(self):
        self.place = 0
    def __next__(self):
        self.place += 1
        return self.place
    def run(self, model):
        state["x"] = self
        return model(self), state["x"]

def passing(function):
    def call(*args, **kwargs):
        return function(*args, **kwargs)
    return call

def known(size):
    if size in cache:
        return cache[size]
    cache[size] = size
    return size

loop, callback, wrapped_put = Loop(), Derived(), passing(put)
shifted, loader, lock = Shifted(), Rows(), threading.Lock()
the_loop = functools.cache(Loop)
meters, rows, generator = [Meter(), Meter()], iter(range(9)), numpy.random.default_rng(0)
meter, slots, model, hooked = Meter(), Slots({{}}), nn.Sequential(Layer(), Layer()), Layer()
hooked.register_forward_pre_hook(note)
put_in_state = functools.partial(put, state)

def work(i):
    global total
{body}
"""
HARMLESS = (
    "losses.append(model(i).item()); model(i).backward()",
    "if losses is not None: losses.append(model(i))",
    "logs['loss'].append(model(i)); logs[str(i)].append(model(i))",
    "total += model.training; state['scale'] += len(sizes); model(i); total += 1",
    "model(i); state['low'] = min(state['low'], i); model(i); state['low'] -= 1",
    "meter.update(model(i)); meter.update(model(i))",
    "model(i).backward(); state['scale'] += 1; print(state['scale'], state)",
    "x = queue.pop(0); model(x).backward()",
    "results[i] = model(i); model(i); return results[i]",
    "batch = batches[i]; batch['y'] = batch.pop('x') / len(batches); model(**batch)",
    "own = dict(state); own['scale'] = i; model(i); return own['scale'], state['scale']",
    "found = []; found.append(model(i)); model(found[0])",
    "x = torch.zeros(sizes); x[0] = 1; model(x, {}); return sizes[0]",
    "add(batches[i], state); model(state['scale']); add(batches[i], state)",
    "model(i) * mask(i) * model(i) * mask(i + 1)",
    "for layer in model: layer.scale = i; layer(layer.scale)",
    "state['loss'] = i; model(i); return state['scale']",
    "meter.note = i; model(meter.sum)",
    "model(i); meter.update(i); print(meter.mean)",
    "meters[0].sum += 1; model(i); meter.update(i); print(meter.mean)",
    "y = model(i); state['scale'] += (y.argmax(1) == i).type(torch.float).sum().item()",
    "model.train(); model(loop.step); model(loop.step)",
    "batch = dict(x=i); batch.pop('x'); model(get_state()['scale']); batch.pop('y')",
    "model(next(rows) + generator.random())",
    "own = Loop(); own.size = i; model(i); return own.size",
    "model(next(loader))",
    "model(i); meter.update(i); print({each: each.mean for each in (meter,) + meters})",
    "model(i)\nwith lock: losses.append(i)",
    "losses.append(model(i)); results[:] = results[-9:]; loop.size = sorted(loop.size)[-5:]",
    "known(model(i)); known(model(i))",
    "if loop.lazy is None: loop.lazy = i\nmodel(i); return loop.lazy",
    "loop.size = i; model(getattr(loop, 'step', None), isinstance(loop, Loop))",
    "with torch.no_grad(): model(i); state['scale'] += 1\nprint(state)",
)
# Each has what the reason has to say.
HAZARDS = {
    "state['scale'] = i; return model(i) * state['scale']": "work assigns `state['scale']`",
    "state[str(i)] = i; return model(i) * state['scale']": "`state[...]`",
    "state['inner']['x'] = i; model(i); torch.tensor(state)": "`state['inner']['x']`",
    "model(state['scale']); state['scale'] = i": "`state['scale']`",
    "state['scale'] += model(i).item()": "`state['scale']`",
    "state['scale'] = i; return i @ model[0].weight * state['scale']": "`state['scale']`",
    "total += model(i).item()": "assigns `total`",
    "state.update(scale=i); model(i); return state.get('scale')": "calls `state.update`",
    "state.setdefault('inner', {})['x'] = i; model(i); return state['inner']['x']": "['x']`",
    "model(i); model(**state); del state['scale']": "`state['scale']`",
    "for _ in sizes: state['scale'] += 1; model(state['scale'])": "`state['scale']`",
    "if i > 1e9: options.scale = i\nmodel(i)": "`options.scale`",
    "fresh.x = i; model(i); return fresh.x": "`fresh.x`",
    "setattr(fresh, 'x', i); model(i); return fresh.x": "calls `setattr`",
    "fresh.x = i; model(i); return getattr(fresh, 'x')": "`fresh.x`",
    "heapq.heappush(queue, i); model(i); return queue[0]": "`heapq.heappush`",
    "model(queue.pop()); model(queue.pop())": "`queue.pop`",
    "losses.append(i); model(i); return losses[-1]": "`losses.append`",
    "logs['x'].append(i); model(i); return logs['x'][-1]": "`logs['x'].append`",
    "array[:] = i; model(i); return array.sum()": "`array[...]`",
    "results[i] = i; model(i); return sum(results)": "`results[i]`",
    "alias = state if i else cache; alias['scale'] = i; model(i); return state['scale']": "`alias",
    "for table in tables: table['x'] = i\nmodel(i); return [t['x'] for t in tables]": "`table[",
    "for layer in model.modules(): layer.notes['scale'] = i\nmodel(i)": "`layer.notes['scale']`",
    "model[1].notes['scale'] = i; model(i)": "notes['scale']`",
    "put(state, i); model(i); return state['scale']": "put assigns `table['scale']`",
    "put(value=i, table=state); model(i); return state['scale']": "put assigns",
    "put_in_state(i); model(i); return state['scale']": "put assigns",
    "model[0](i, state); model(i); return state['seen']": "Layer.forward assigns `extra['seen']`",
    "get_state()['scale'] = i; model(i); return state['scale']": "['scale']`",
    "meter.table['scale'] = i; model(i); return state['scale']": "`meter.table['scale']`",
    "slots.table['x'] = i; model(i); return slots.table['x']": "`slots.table['x']`",
    "model(meter.next()); model(meter.next())": "assigns `self.count`",
    "meter.update(model(meter.mean))": "assigns `self.mean`",
    "Meter.instances = i; model(i); return meter.instances": "`Meter.instances`",
    "with Scope(options): model(i)": "assigns `self.target.scale`",
    "with pushed(i): model(i)": "pushed calls `stack.",
    "model(remember(i)); remember(i)": "`kept.append`",
    "hooked(i)": "note assigns `module.notes['scale']`",
    "def inner(): state['scale'] = i\ninner(); model(i); return state['scale']": "`state[",
    "loop.size = i; model(i); loop.sum += loop.size": "`loop.size`",
    "if loop.lazy is None or i: loop.lazy = i\nmodel(i); return loop.lazy": "`loop.lazy`",
    "if i or 'x' not in cache: cache['x'] = i\nmodel(i); return cache['x']": "`cache['x']`",
    "if 0 not in cache: cache[0] = []\ncache[0].append(i); model(i); cache[0][-1]": ".append",
    "the_loop().size = i; model(i); return the_loop().size": "`the_loop().size`",
    "meter.update(i); model(i); return sum(each.last for each in [meter])": "`self.",
    "for each in meters[1:]: each.note = i\nmodel(i); return meters[1].note": "`each.note`",
    "put(state, 1 if i else 2); model(i); return state['scale']": "put assigns",
    "wrapped_put(state, i); model(i); return state['scale']": "put assigns",
    "checkpoint(put, state, i); model(i); return state['scale']": "put assigns",
    "loop.fire('on_start', i); model(i)": "Callback.on_start assigns `target.scale`",
    "state['x'] = i; model(i); getattr(meter, 'table')['x']": "`state['x']`",
    "model(next(rows)); model(next(rows))": "calls `next`",
    "model(generator.random()); model(generator.random())": "`generator.random`",
    "torch.backends.cuda.matmul.allow_tf32 = i; model(i)": ".allow_tf32`",
    "torch.set_default_dtype(i); model(i)": "`torch.set_default_dtype`",
    "model[0].weight.note = i; model(i); return model[0].weight.note": ".weight.note`",
    "from other import table; table['x'] = i; model(i); return table['x']": "`table['x']`",
    "first, second = tables; first['x'] = i; model(i); return first['x']": "`first['x']`",
    "for each in (cache, state): each['x'] = i\nmodel(i); return state['x']": "`each['x']`",
    "[put(each, i) for each in tables]; model(i); return tables[0]['scale']": "put assigns",
    "state['x'] = i; checkpoint(lambda: model(i)); return state['x']": "`state['x']`",
    "shifted.twice(i)": "twice assigns `state['x']`",
    "model(next(loader)); model(next(loader))": "another micro-batch may need",
    "numpy.copyto(array, i); model(i); return array.sum()": "`numpy.copyto`",
    "if loop.lazy is None: loop.lazy = model(i)\nreturn loop.lazy": "`loop.lazy`",
    "if loop.lazy is None: loop.lazy = {}\nloop.lazy[0] = i; model(i); loop.lazy[0]": "`loop.lazy[",
    "with lock: model(i)": "may hold the lock `lock`",
    "with mock.patch.object(options, 'scale', i): model(i)": "`mock.patch.object`",
    "stream.data_source = i; model(i)": "`stream.data_source`",
}


def load(body: str) -> dict[str, Any]:
    variables: dict[str, Any] = {"__name__": __name__}
    exec(MODULE.format(body=textwrap.indent(body, "    ")), variables)
    return variables


def hazard_of(work: Any, batches: Any = range(2)) -> str | None:
    return Sharing(work, batches, {}, quiet=True).reason


class Hazards(unittest.TestCase):
    def test_totals_logs_caches_and_their_own_things_are_harmless(self) -> None:
        for body in HARMLESS:
            with self.subTest(body):
                self.assertIsNone(hazard_of(load(body)["work"]))

    def test_it_finds_each_way_to_overwrite_what_another_one_needs(self) -> None:
        other = ModuleType("other")
        vars(other)["table"] = {}
        self.enterContext(mock.patch.dict(sys.modules, other=other))
        for body, expected in HAZARDS.items():
            with self.subTest(body):
                self.assertIn(expected, hazard_of(load(body)["work"]) or "")

    def test_a_function_that_work_calls_twice_does_not_keep_its_order(self) -> None:
        count = load("model(i); state['scale'] += 1; return state['scale']")["work"]
        for work in (count, functools.partial(count), lambda i: count(i + 1)):
            self.assertIsNone(hazard_of(work))
        self.assertIn("`state['scale']`", hazard_of(lambda i: count(count(i))) or "")

    def test_a_batch_that_comes_twice_is_shared(self) -> None:
        work, batch = load("i['y'] = i['x'] + 1; model(i['x']); return i['y']")["work"], {"x": 0}
        self.assertIsNone(hazard_of(work, [batch, dict(batch)]))
        self.assertIn("`i['y']`", hazard_of(work, [batch, batch]) or "")

    def test_it_follows_the_methods_of_a_batch(self) -> None:
        variables = load("i.run(model)")
        batches = [variables["Rows"](), variables["Rows"]()]
        self.assertIn("Rows.run assigns", hazard_of(variables["work"], batches) or "")

    def test_it_watches_for_the_changes_that_it_has_not_foreseen(self) -> None:
        foreseen = "known(i); logs[i].append(i); meter.update(i); batches[i]['y'] = i; total += 1"
        for body, name, lasts in (
            (foreseen, None, False),
            ("eval('put')(cache, [i])", "cache.scale", True),
            ("eval('known')(i); return len(cache)", "cache", False),
        ):
            work, seen = load(body)["work"], dict[int, str]()
            sharing = Sharing(work, range(2), seen, quiet=True)
            self.assertIsNone(sharing.reason)
            for index in range(2):
                work(index)
                sharing.look_for_changes()
                self.assertEqual(sharing.reason and sharing.reason.split("`")[1], name)
            self.assertEqual(Sharing(work, range(2), seen, quiet=True).reason is not None, lasts)


if __name__ == "__main__":
    unittest.main()
