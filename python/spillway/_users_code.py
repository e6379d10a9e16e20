"""Finds the user's code that a micro-batch may run, and whether it could disturb another one.

Micro-batches that take turns would overwrite what one of them keeps outside its own variables. So
this reads the code before it runs, and counts every branch. When in doubt, it reports a hazard.
"""

import _thread
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSet
from contextlib import suppress
from pathlib import Path
from queue import Queue
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch

from spillway._bytecode import CONSTRUCTORS, Changeable, effects_of

# A value, after the name under which it was found.
Named: TypeAlias = tuple[str, Any]

# These keep nothing for a micro-batch but what `interleave` gives each of them its own view of.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    *("accelerate", "bitsandbytes", "einops", "flash_attn", "kernels", "liger_kernel", "numpy"),
    *("peft", "spillway", "torch", "torchao", "transformers", "triton", "trl"),
    *("datasets", "pandas", "tokenizers", "tqdm"),
    *("aim", "clearml", "comet_ml", "loguru", "mlflow", "neptune", "psutil", "rich", "structlog"),
    *("lightning_utilities", "tensorboard", "tensorboardX", "torchmetrics", "trackio", "wandb"),
}
_KNOWN_TRL_TRAINERS = {"base_trainer", "sft_trainer", "dpo_trainer", "grpo_trainer"}
# The loop changes these from one micro-batch to the next, and all would see their last values.
_PLACE_IN_STEP = {"sync_gradients", "num_input_tokens_seen"}
# The methods that run without being named.
IMPLICIT = {
    *("forward", "backward", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__"),
    *("__setitem__", "__iter__", "__next__", "__torch_function__", "__torch_dispatch__"),
}
_KINDS_OF_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
# The tables of transformers in which models look up functions, and users may register theirs.
_REGISTRIES = {"ALL_ATTENTION_FUNCTIONS", "ROPE_INIT_FUNCTIONS"}
LOCKS = _thread.LockType, _thread.RLock
SCALARS = {int, float, bool, str, bytes}
# A longer list is taken for data, and only its start is searched for functions.
_MOST_ITEMS, _MOST_NESTED = 256, 32


@functools.cache
def _packages_installed_in(folder: Path) -> set[str]:
    return {record.stem.lower().partition("-")[0] for record in folder.glob("*.*-info")}


@functools.cache
def _is_installed(package: str, place: str | None) -> bool:
    """A project may have a `kernels.py` or a folder `datasets` of its own."""
    if place is None or package in {"spillway", "torch", "triton"}:
        return True
    folders = Path(place).parents
    if package in sys.stdlib_module_names:
        return Path(functools.__file__).parent in folders
    return any(package.lower() in _packages_installed_in(folder) for folder in folders)


def _is_library(module: str, variables: dict[str, Any]) -> bool:
    package, last = module.partition(".")[0], module.rpartition(".")[2]
    if package == "trl" and "_trainer" in last and last not in _KNOWN_TRL_TRAINERS:
        return False
    if package not in _LIBRARIES:
        return False
    # A folder without `__init__.py` has no file.
    place = variables.get("__file__") or next(iter(variables.get("__path__", ())), None)
    return _is_installed(package, place)


def is_users(value: object) -> bool:
    """Of a function, a class or an object, whether no known library defines it."""
    if isinstance(value, FunctionType):
        # A decorator copies `__module__` from the function that it wraps.
        return not _is_library(value.__globals__.get("__name__", ""), value.__globals__)
    if isinstance(value, ModuleType):
        return not _is_library(value.__name__, vars(value))
    module = (value if isinstance(value, type) else type(value)).__module__ or ""
    return not _is_library(module, getattr(sys.modules.get(module), "__dict__", {}))


def definitions_of(owner: object, name: str) -> list[Any]:
    """Its own, and those of all its classes, since one may call another through `super()`."""
    tables = map(vars, (owner, *type(owner).__mro__))
    return [table[name] for table in tables if name in table]


def _wrapped_by(value: Any) -> list[Any]:
    """What a call of it passes on to."""
    match value:
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case property():
            return [value.fget]
        case staticmethod() | classmethod():
            return [value.__func__]
    has_dict = type(value).__dictoffset__ != 0
    return [vars(value)["__wrapped__"]] if has_dict and "__wrapped__" in vars(value) else []


def _unwrapped(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield value
        yield from _unwrapped(_wrapped_by(value))


def _called_from(owner: object, methods: Iterable[str]) -> Iterator[object]:
    """Those methods, and whatever a library's methods call from there that may be the user's."""
    names = list(methods)
    for name in names:
        for definition in definitions_of(owner, name):
            if callable(definition) and not isinstance(definition, torch.nn.Module):
                yield definition
            for value in _unwrapped([definition]):
                if isinstance(value, FunctionType) and not is_users(value):
                    names += effects_of(value.__code__).own_attributes.difference(names)
                    yield from _put_into_library(value)


def _put_into_library(method: FunctionType) -> Iterator[object]:
    """What it and the helpers in its file call, where a user may have patched or registered."""
    variables, functions = method.__globals__, [method]
    for function in functions:
        for name, value in _entries(variables, effects_of(function.__code__).names):
            if name in _REGISTRIES:
                yield from value.values()
            elif isinstance(value, FunctionType):
                yield value
                if value.__globals__ is variables and value not in functions:
                    functions.append(value)


def _code_of_every_module() -> Iterator[object]:
    for kind in _KINDS_OF_HOOKS:
        yield from getattr(torch.nn.modules.module, f"_global_{kind}").values()
    yield from (each for each in vars(torch.nn.functional).values() if callable(each))


def _code_of(modules: list[torch.nn.Module]) -> Iterator[object]:
    classes = set()
    for module in modules:
        # Modules of one class run the same methods, unless one has a function of its own.
        if type(module) not in classes or any(map(callable, vars(module).values())):
            classes.add(type(module))
            yield from _called_from(module, ["__call__", "forward"])
        for kind in _KINDS_OF_HOOKS:
            yield from getattr(module, f"_{kind}").values()
        for parameter in module._parameters.values():
            for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                yield from (getattr(parameter, kind, None) or {}).values()


def is_container(value: object) -> bool:
    is_changeable = hasattr(type(value), "__setitem__") or isinstance(value, MutableSet)
    return is_changeable and not isinstance(value, torch.nn.Module | torch.Tensor)


def _kind_of(value: object) -> Changeable | None:
    # `interleave` keeps the changes of modules and of their parameters in order.
    if isinstance(value, torch.nn.Module | torch.nn.Parameter):
        return None
    if isinstance(value, torch.Tensor):
        return "tensor"
    return "container" if is_container(value) or isinstance(value, Iterator | Queue) else None


def _risky_use_of(value: object) -> str | None:
    if isinstance(value, LOCKS):
        return "hold the lock"
    if isinstance(value, _thread._local):
        return "use the thread-local"
    origin = {ModuleType: "__name__", FunctionType: "__module__"}.get(type(value))
    return "patch something with" if origin and getattr(value, origin) == "unittest.mock" else None


def _entries(table: Any, names: set[str]) -> list[Named]:
    # The tables of a TorchScript module have only some of a dict's methods.
    return [(name, table[name]) for name in sorted(names.intersection(table.keys()))]


def _mentioned_by(function: FunctionType) -> Iterator[Named]:
    effects = effects_of(function.__code__)
    yield from _entries(function.__globals__, effects.names)
    imported, package = effects.imported, function.__globals__.get("__package__")
    relative = {f"{package}.{name}".rstrip(".") for name in imported}
    yield from ((name, sys.modules[name]) for name in imported | relative if name in sys.modules)
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    yield from (("a default argument", each) for each in defaults)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # `super()` mentions the class, and does not construct it.
        if name != "__class__":
            with suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents


def _attributes_of(value: Any, names: set[str]) -> Iterator[Named]:
    is_class = isinstance(value, type)
    if isinstance(value, ModuleType) and not is_users(value):
        return
    if not is_class and type(value).__dictoffset__:
        yield from _entries(vars(value), names)
    if isinstance(value, torch.nn.Module):
        yield from _entries(value._buffers, names)
    for kind in filter(is_users, (value if is_class else type(value)).__mro__):
        yield from _entries(vars(kind), names | CONSTRUCTORS if is_class else names)


def _of_users(code: Iterable[object]) -> list[object]:
    return [each for each in code if any(map(is_users, _unwrapped([each])))]


def users_code_of(modules: list[torch.nn.Module]) -> list[object]:
    return _of_users([*_code_of(modules), *_code_of_every_module()])


def first_items_of(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return itertools.islice(dict.values(value), _MOST_ITEMS)
    if not isinstance(value, list | tuple | deque | set):
        return ()
    is_nested = isinstance(next(iter(value), None), list | tuple | dict)
    return itertools.islice(value, _MOST_NESTED if is_nested else _MOST_ITEMS)


def _parts_of(name: str, value: Any, read_modules: set[int]) -> Iterator[Named]:
    """Those that can be used without being named."""
    yield from ((name, each) for each in _wrapped_by(value))
    if isinstance(value, FunctionType) and is_users(value):
        yield from _mentioned_by(value)
    elif isinstance(value, torch.nn.Module) and id(value) not in read_modules:
        modules = list(value.modules())
        read_modules.update(map(id, modules))
        yield from ((name, each) for each in (*modules, *_of_users(_code_of(modules))))
    else:
        yield from ((name, each) for each in first_items_of(value) if type(each) not in SCALARS)


def _reach(code: list[object], owners: list[object]) -> Iterator[Named]:
    """All that the code can get at through the names that it mentions, given those owners."""
    found: dict[int, Named] = {id(each): ("", each) for each in owners}
    names, names_before = set(IMPLICIT), 0
    read_modules = set(found)
    pending: list[Named] = [("", each) for each in (*code, *_of_users(_code_of_every_module()))]
    while pending:
        for name, value in pending:
            if id(value) in found:
                continue
            found[id(value)] = name, value
            yield name, value
            if isinstance(value, FunctionType) and is_users(value):
                names |= effects_of(value.__code__).names
            pending += *_parts_of(name, value, read_modules), *_attributes_of(value, names)
        # What was found earlier may have an attribute whose name has come up since.
        known = found.values() if len(names) > names_before else ()
        pending = [part for _, value in known for part in _attributes_of(value, names)]
        names_before = len(names)


def reached_by(*code: object) -> list[Named]:
    return list(_reach(list(code), []))


def reason_against_turns(find: Callable[[], str | None]) -> str | None:
    try:
        return find()
    except Exception as error:  # A user's object may raise anything when it is looked at.
        return f"your code cannot be read: {error!r}"


def say_no_turns(reason: str) -> None:
    sys.stderr.write(
        "spillway: micro-batches run one after another, and so each fetches the weights again, "
        f"because {reason}\n"
    )


def find_hazard(caller: object, method: str, modules: list[torch.nn.Module]) -> str | None:
    """Why that method, which runs those modules, may go wrong if micro-batches take turns."""
    code = _of_users([*_called_from(caller, [method]), *_code_of(modules)])
    # For containers and for tensors: a function that changes one, and one that is shared.
    changers: dict[Changeable, str] = {}
    shared: dict[Changeable, str] = {}
    for name, value in _reach(code, [caller, *modules]):
        if isinstance(value, FunctionType) and is_users(value):
            effects, who = effects_of(value.__code__), value.__qualname__
            if effects.assigned:
                return f"{who} assigns {effects.assigned}"
            if asked := effects.names & _PLACE_IN_STEP:
                return f"{who} reads `{min(asked)}`"
            changers = dict.fromkeys(effects.changes, who) | changers
        elif action := _risky_use_of(value):
            return f"your code may {action} `{name}`"
        elif name not in _REGISTRIES and (kind := _kind_of(value)):
            shared.setdefault(kind, name)
        if both := changers.keys() & shared.keys():
            kind = min(both)
            return f"{changers[kind]} changes a {kind}, which may be `{shared[kind]}`"
    return None
