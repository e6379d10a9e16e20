"""What scripts do to a model. Each call does the same to an offloaded run and to its plain twin."""

import copy
import math
import random
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

import spillway
from twin import WIDTH, Run

Call: TypeAlias = Callable[[Run, random.Random], object]
# Each is here as often as it should be drawn.
CALLS: list[Call] = []
MOST_BLOCKS = 5


class InterruptionError(Exception):
    pass


def call(weight: int = 1) -> Callable[[Call], Call]:
    def add(function: Call) -> Call:
        CALLS.extend([function] * weight)
        return function

    return add


def by_chance(draw: random.Random, share: float = 0.5) -> bool:
    return draw.random() < share


def any_view(draw: random.Random, whole: Tensor) -> Tensor:
    views = whole, whole[::2], whole[3:17], whole.t(), whole[-1:], whole.t()[1::3], whole[..., 5:40]
    return draw.choice(views) if len(whole) >= WIDTH else whole


def any_matrix(run: Run, draw: random.Random) -> Any:
    return draw.choice(list(run.model))[0].weight


def change(run: Run, draw: random.Random, target: Tensor) -> None:
    given = run.noise(*target.shape).to(target.dtype)
    first = torch.tensor([0])
    ways: list[Callable[[], object]] = [
        lambda: target.add_(given, alpha=2),
        lambda: target.mul_(0.75),
        target.zero_,
        lambda: target.copy_(given),
        lambda: target.clamp_(-0.05, 0.05),
        lambda: torch.add(target, given, out=target),
        lambda: torch.where(given > 0, target, given, out=target),
        lambda: target.masked_fill_(given > 0, 0),
        lambda: target.__setitem__(0, 0.25),
        lambda: target.__setitem__(given < 0, 0.0),
        lambda: target.index_add_(0, first, given[:1]),
        lambda: torch._foreach_add_([target], [given]),
    ]
    draw.choice(ways)()


@call(10)
def backward(run: Run, draw: random.Random) -> None:
    run.loss(draw).backward()


@call(10)
def step(run: Run, _draw: random.Random) -> None:
    run.optimizer.step()


@call(3)
def zero_grad(run: Run, draw: random.Random) -> None:
    run.optimizer.zero_grad(set_to_none=by_chance(draw))


@call(2)
def clip(run: Run, draw: random.Random) -> None:
    if by_chance(draw) and run.offload and run.dtype == torch.float32:
        run.optimizer.clip_grad_norm(0.1)
    else:
        nn.utils.clip_grad_norm_(run.parameters(), 0.1)
    # A scale that is put off has more digits than a 16-bit gradient that is read.
    if run.dtype != torch.float32:
        for gradient in run.gradients():
            gradient.copy_(gradient.clone())


@call()
def skip_a_step(run: Run, _draw: random.Random) -> None:
    if gradients := run.gradients():
        gradients[-1][0] = math.nan
        run.optimizer.step()
        gradients[-1][0] = 0


@call(4)
def write(run: Run, draw: random.Random) -> None:
    whole = draw.choice([*run.parameters(), *run.gradients(), *run.kept])
    change(run, draw, any_view(draw, whole.data))


@call(2)
def keep_a_view(run: Run, draw: random.Random) -> None:
    whole = draw.choice([*run.parameters(), *run.gradients()])
    run.kept = [*run.kept[-3:], any_view(draw, whole.detach())]


@call()
def set_a_gradient(run: Run, draw: random.Random) -> None:
    parameter = draw.choice(run.parameters())
    parameter.grad = draw.choice([None, run.noise(*parameter.shape)])


@call(3)
def assign(run: Run, draw: random.Random) -> None:
    parameter: Any = draw.choice(run.parameters())
    values = draw.choice([run.noise(*parameter.shape), parameter.data.clamp(-0.05, 0.05)])
    if by_chance(draw, 0.3):
        values = values.t().contiguous().t()
    if by_chance(draw, 0.7):
        parameter.data = values
    else:
        with torch.no_grad():
            parameter.set_(values)


@call(2)
def swap_weights_out_and_back(run: Run, draw: random.Random) -> None:
    by_assignment, keeps_aliases = by_chance(draw), by_chance(draw)
    own = [p.data if by_assignment and keeps_aliases else p.data.clone() for p in run.parameters()]
    for values in ([run.noise(*each.shape) for each in own], own):
        for parameter, given in zip(run.parameters(), values, strict=True):
            if by_assignment:
                parameter.data = given
            else:
                parameter.data.copy_(given)
        with torch.no_grad():
            run.loss(draw)


@call()
def convert_and_back(run: Run, _draw: random.Random) -> None:
    run.model.to(torch.bfloat16 if run.dtype == torch.float32 else torch.float32).to(run.dtype)


@call()
def replace_a_parameter(run: Run, draw: random.Random) -> None:
    layer = draw.choice(list(run.model))[0]
    layer.weight = nn.Parameter(run.noise(*layer.weight.shape))
    run.new_optimizer()


@call()
def load_weights(run: Run, draw: random.Random) -> None:
    state = {name: run.noise(*each.shape) for name, each in run.model.state_dict().items()}
    if run.offload and by_chance(draw):
        safetensors.torch.save_file(state, run.folder / "weights.safetensors")
        spillway.load_safetensors(run.folder / "weights.safetensors", run.model)
    else:
        run.model.load_state_dict(state)


@call(3)
def edit_the_state(run: Run, draw: random.Random) -> None:
    state, parameter = run.optimizer.state, draw.choice(run.parameters())
    if not state.get(parameter):
        return
    entry = state[parameter]
    ways: list[Callable[[], object]] = [
        lambda: entry["exp_avg"].mul_(0.5),
        lambda: entry["exp_avg_sq"][:5].fill_(0),
        lambda: entry["step"].fill_(7),
        lambda: entry.update(exp_avg=torch.randn(parameter.shape) / 100),
        lambda: state.update({parameter: {name: each.clone() for name, each in entry.items()}}),
        lambda: state.pop(parameter, None),
        entry.clear,
        state.clear,
    ]
    draw.choice(ways)()


@call()
def reload_the_optimizer(run: Run, _draw: random.Random) -> None:
    if run.offload:
        run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    else:
        # A state dict has no master for a parameter that has no state.
        state = run.optimizer.state
        run.optimizer.settle_masters([each for each in run.parameters() if state.get(each)])


@call()
def change_the_groups(run: Run, draw: random.Random) -> None:
    draw.choice(run.optimizer.param_groups)["lr"] = draw.choice([0.0, 1e-3, 4e-3])
    parameter = draw.choice(run.parameters())
    parameter.requires_grad_(not parameter.requires_grad)
    if len(run.model) < MOST_BLOCKS and by_chance(draw, 0.3):
        run.model.append(run.new_block())
        run.optimizer.add_param_group({"params": list(run.model[-1].parameters())})


@call()
def replace_the_optimizer(run: Run, draw: random.Random) -> None:
    run.new_optimizer(amsgrad=by_chance(draw))


@call(2)
def retune(run: Run, draw: random.Random) -> None:
    if run.offload:
        run.offload.set_thresholds(prefetch_depth=draw.choice([0, "64KiB", "400KiB"]))
        with suppress(torch.OutOfMemoryError):
            run.offload.set_budgets(host=draw.choice(["1MiB", "2MiB", "16MiB"]))


@call(2)
def go_back_to_a_checkpoint(run: Run, draw: random.Random) -> None:
    if not run.offload:
        # A checkpoint has the masters of the weights that it holds, and no earlier ones.
        for each in run.parameters():
            run.masters[each] = torch.stack([run.optimizer.master_of(each), each.detach().float()])
        return
    path = run.folder / "last"
    spillway.save_checkpoint(path, run.model, run.optimizer)
    run.optimizer.step()
    for parts in draw.sample([{"model": run.model}, {"optimizer": run.optimizer}], 2):
        spillway.load_checkpoint(path, random=False, **parts)


@call()
def save_beside_a_step(run: Run, _draw: random.Random) -> None:
    parts = run.folder / "beside", run.model, run.optimizer
    saver = threading.Thread(
        target=spillway.save_checkpoint, args=parts if run.offload else [run.folder / "none"]
    )
    saver.start()
    run.optimizer.step()
    saver.join()


@call()
def plan(run: Run, draw: random.Random) -> None:
    def whole_step() -> None:
        run.optimizer.zero_grad()
        assign(run, draw)
        backward(run, draw)
        run.optimizer.step()
        run.optimizer.param_groups[0]["lr"] *= 2

    if run.offload:
        run.offload.plan(whole_step)


@call()
def interrupt_backward(run: Run, draw: random.Random) -> None:
    def interrupt(_gradient: Tensor) -> None:
        raise InterruptionError

    x = run.model[0](run.noise(4, WIDTH).requires_grad_())
    x.register_hook(interrupt)
    with suppress(InterruptionError):
        (draw.choice(list(run.model)[1:])(x) * run.noise(4, WIDTH)).sum().backward()


@call()
def hook_a_view(run: Run, draw: random.Random) -> None:
    view = any_matrix(run, draw).t()
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient * 2)
        (run.noise(4, WIDTH) @ view).square().sum().backward()


@call()
def differentiate_twice(run: Run, draw: random.Random) -> None:
    x = run.noise(4, WIDTH).requires_grad_()
    (slope,) = torch.autograd.grad(
        draw.choice(list(run.model))[0](x).square().sum(), x, create_graph=True
    )
    slope.square().mean().backward()  # type: ignore[no-untyped-call]


@call()
def merge_an_adapter(run: Run, draw: random.Random) -> None:
    weight, up, down = any_matrix(run, draw), run.noise(2 * WIDTH, 4), run.noise(4, WIDTH)
    if by_chance(draw):
        weight.data.addmm_(up, down)
    else:
        weight.data += up @ down


@call()
def lend_memory(run: Run, draw: random.Random) -> None:
    parameter = draw.choice(run.parameters()).detach()
    if by_chance(draw):
        run.kept = [*run.kept[-3:], torch.utils.dlpack.from_dlpack(parameter)]
        return
    with run.offload.lease(parameter) if run.offload else nullcontext():
        parameter.mul_(0.75)


@call()
def reduce_in_the_background(run: Run, draw: random.Random) -> None:
    target = draw.choice(run.parameters()).data
    if target.is_contiguous():
        work: Any = dist.all_gather([target], run.noise(*target.shape), async_op=True)
        for other in run.gradients():
            other.sum()
        work.wait()
