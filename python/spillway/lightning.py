"""Lightning's way to Spillway: `Trainer(strategy=spillway.lightning.Strategy(offload))`."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from spillway._joining import broadcast_buffers, join_ranks
from spillway._offload import Offload

__all__ = ["Strategy"]


class _StreamingIO(TorchCheckpointIO):
    """Lightning's own file, which it would make whole in RAM, and read whole."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not _is_local_file_protocol(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = _local(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            torch.save(checkpoint, draft)
            with draft.open("rb") as file:
                os.fsync(file)
            draft.replace(target)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        if not _is_local_file_protocol(path):
            return super().load_checkpoint(path, map_location, weights_only)
        return torch.load(_local(path), map_location, weights_only=weights_only, mmap=True)


def _local(path: Any) -> Path:
    return Path(os.fspath(path).removeprefix("file://")).expanduser()


class Strategy(DDPStrategy):
    """Manages the module and its optimizers. Several processes share them, in place of DDP.

    `configure_model` runs within `offload.build()`. Other keywords are those of DDPStrategy.
    """

    def __init__(self, offload: Offload, **kwargs: Any) -> None:
        if not isinstance(offload, Offload):
            raise TypeError(f"spillway: offload is a {type(offload).__name__}, not an Offload")
        super().__init__(**kwargs)
        self.offload = offload

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def connect(self, model: Any) -> None:
        """By now the Trainer has given it any `checkpoint_io` from its plugins."""
        self._checkpoint_io = self._checkpoint_io or _StreamingIO()
        super().connect(model)

    def _configure_launcher(self) -> None:
        if self.is_distributed:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.is_distributed:
            super().setup_distributed()
            join_ranks(self.offload, [])

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.offload.build():
            yield

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync and self.model is not None:
            self.model = self._layer_sync.apply(self.model)
        # Lightning takes any DDPStrategy for distributed, and would shuffle the data another way.
        if not self.is_distributed:
            trainer._accelerator_connector.use_distributed_sampler = False
        ParallelStrategy.setup(self, trainer)

    def model_to_device(self) -> None:
        if self.model is None:
            return
        if self.is_distributed:
            join_ranks(self.offload, [self.model])
        self.offload.manage(self.model)
        self.model.to(self.root_device)

    def _setup_model(self, model: Any) -> Any:
        return model

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        syncs = [self._ddp_kwargs.get(key) for key in ("broadcast_buffers", "forward_sync_buffers")]
        for optimizer in self.optimizers:
            self.offload.manage(optimizer)
            if self.is_distributed and False not in syncs:
                optimizer.register_step_post_hook(self._broadcast_buffers)

    def _broadcast_buffers(self, *_: object) -> None:
        broadcast_buffers(self.offload, [] if self.model is None else [self.model])

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Only the first rank writes the file."""
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    # Lightning would copy all the state to the device after a load, and to RAM at the end.

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        optimizers, self._optimizers = self._optimizers, []
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers
