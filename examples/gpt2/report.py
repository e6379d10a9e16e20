"""Presents the events that gpt2_finetune prints."""

import textwrap
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

# A bf16 weight and gradient, an fp32 master weight and two fp32 moments. Training in fp32 needs
# the same: a weight, a gradient and two moments.
PLAIN_BYTES_PER_PARAMETER = 16
MIB = 2**20
GIB = 2**30


def size(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= 10 * MIB else f"{count / MIB:.1f} MiB"


class Report:
    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.decode = decode
        self.parameters = 0
        self.steps = 0
        self.seconds = 0.0

    def show(self, event: Json) -> None:
        handlers = {
            "loaded": self.loaded,
            "evaluation": self.evaluation,
            "step": self.step,
            "finished": self.finished,
        }
        handlers[event["event"]](event)

    def loaded(self, event: Json) -> None:
        self.parameters = event["parameters"]
        stats = event["stats"]
        cache = "O_DIRECT" if stats["direct_io"] else "buffered"
        print(f"Model     {self.parameters:,} parameters in bf16")
        if stats["device_name"]:
            print(f"GPU       {stats['device_name']}")
        print(f"Budget    {size(stats['host']['budget_bytes'])} of host memory")
        print(f"I/O       {stats['io_backend']}, {cache}")
        print(f"Adam      {stats['simd']}")
        if event["wide_matmul"]:
            print("Products  in fp32 tiles (wide_matmul): LibTorch has no fast bf16 on this CPU")
        else:
            print("Products  LibTorch's own")

    def evaluation(self, event: Json) -> None:
        when = "After" if self.steps else "Before"
        print(f"\n{when} training, the loss on the start of the text is {event['loss']:.3f}.")
        print("The model continues its first words like this:\n")
        sample = "".join(c if c.isprintable() else " " for c in self.decode(event["sample"]))
        print(textwrap.indent(textwrap.fill(sample, 76), "    "), end="\n\n")

    def step(self, event: Json) -> None:
        took = event["seconds"] - self.seconds
        self.steps, self.seconds = event["step"], event["seconds"]
        # JSON has no NaN or infinity: they arrive as null.
        loss = float(event["loss"] if event["loss"] is not None else "nan")
        note = "  skipped: a gradient is not finite" if event["gradient_norm"] is None else ""
        times = f"{took:5.2f} s  {self.seconds:4.0f} s in all"
        print(f"step {self.steps:3}  loss {loss:6.3f}  {times}{note}")

    def finished(self, event: Json) -> None:
        before, after = event["before_training"], event["after_training"]
        show_tiers(after)

        read, written = (
            size((after[key] - before[key]) / self.steps)
            for key in ("disk_read_bytes", "disk_written_bytes")
        )
        print(f"\nDisk      {read} read and {written} written a step")

        disk, host, update = (
            after["stalls"][key] - before["stalls"][key]
            for key in ("disk_seconds", "host_seconds", "update_seconds")
        )
        print(
            f"Waiting   {disk + host + update:.1f} s of {self.seconds:.1f} s: "
            f"{disk:.1f} for reads, {host:.1f} for host memory, {update:.1f} for updates"
        )

        plain = size(self.parameters * PLAIN_BYTES_PER_PARAMETER)
        print(f"Peak RSS  {size(event['peak_rss_bytes'])}, with LibTorch and the activations")
        print(
            f"          Plain training needs {plain} for weights, gradients and Adam's state alone"
        )


def show_tiers(stats: Json) -> None:
    columns = {
        "weights": "parameter_bytes",
        "gradients": "gradient_bytes",
        "Adam state": "optimizer_state_bytes",
        "peak": "peak_bytes",
    }
    tiers = ("device", "host", "disk") if stats["device_name"] else ("host", "disk")
    width = max(map(len, tiers))
    print("Tier".ljust(width) + "".join(f"{title:>12}" for title in columns))
    for tier in tiers:
        print(
            tier.ljust(width) + "".join(f"{size(stats[tier][key]):>12}" for key in columns.values())
        )
