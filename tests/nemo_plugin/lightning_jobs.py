"""What the ranks of test_lightning.py run: Lightning's own `Trainer`, without NeMo's classes."""

import contextlib
import inspect
import os
import shutil
import threading
from fractions import Fraction
from pathlib import Path
from typing import Any

import pytest
import torch
from lightning import fabric
from lightning.fabric.strategies import model_parallel as fabric_shards
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import model_parallel as shards
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.support.faults import intercept

_HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(Trainer.fit).parameters
_FILE_OPERATIONS = "open pwrite ftruncate replace rename link symlink unlink mkdir rmdir".split()  # noqa: SIM905
NAMES = [
    (_CheckpointConnector, "_restore_modules_and_callbacks"),
    (_CheckpointConnector, "resume_start"),
    (ModelCheckpoint, "_save_checkpoint"),
    (shards, "_distributed_checkpoint_save"),
    (shards, "_load_checkpoint"),
    (fabric_shards, "_distributed_checkpoint_load"),
]


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net, self.losses = torch.nn.Linear(8, 2), []

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)

    def training_step(self, batch: torch.Tensor, batch_index: int) -> torch.Tensor:
        self.losses.append((loss := self.net(batch).pow(2).mean()).item())
        return loss

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # This loads only if `weights_only=False` arrives, which Lightning itself drops for FSDP2.
        if _HAS_WEIGHTS_ONLY and self.device_mesh is None:
            checkpoint["share"] = Fraction(1, 3)


class OwnStrategy(ModelParallelStrategy):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(*args, **kwargs)


class OwnIO(TorchCheckpointIO):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(*args, **kwargs)


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    sharded: bool = False,
    steps: int = 4,
    resume: str | None = None,
    like_nemo: bool = False,
    wrap_loader: bool = False,
    save_last: bool = False,
    own_strategy: bool = False,
    own_io: bool = False,
) -> None:
    if like_nemo:  # the switch adds the callback in a process that has imported it
        import nemo  # noqa: F401
    if wrap_loader:
        load = shards._load_checkpoint
        shards._load_checkpoint = lambda *args, **kwargs: load(*args, **kwargs)
    policy = {"every_n_train_steps": 2, "save_top_k": -1, "save_last": save_last}
    callbacks = [ModelCheckpoint(f"{directory}/checkpoints", "{step}", **policy)]
    ranks, strategy = (
        int(os.environ["LOCAL_WORLD_SIZE"]),
        OwnStrategy if own_strategy else ModelParallelStrategy,
    )
    if plugin:
        from nemo_plugin import FastCheckpointCallback

        callbacks.append(FastCheckpointCallback())
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        use_distributed_sampler=False,
        strategy=strategy(data_parallel_size=ranks, tensor_parallel_size=1) if sharded else "auto",
        max_steps=steps,
        callbacks=callbacks,
        plugins=[OwnIO()] if own_io else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, batches = Model(), DataLoader([torch.ones(4, 8) + trainer.global_rank] * 10, batch_size=None)
    seen["losses"] = model.losses
    trainer.fit(model, batches, ckpt_path=resume, **({"weights_only": False} if _HAS_WEIGHTS_ONLY else {}))


def train_without_each_name(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    from megatron_plugin import FastCkptError

    for owner, name in NAMES:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(owner, name)
            with pytest.raises(FastCkptError, match=f"does not fit this Lightning.*{name}"):
                train(directory, plugin, seen, sharded=True)
        assert not seen["losses"], name
        seen["refused"] = seen.get("refused", 0) + 1


def train_with_fabric(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    steps: int = 4,
    resume: str | None = None,
    sharded: bool = True,
    save_last: bool = False,
) -> None:
    """Gives the losses of `train`."""
    strategy = fabric.strategies.ModelParallelStrategy(
        lambda net, mesh: fully_shard(net, mesh=mesh["data_parallel"]), 1, 1, sharded
    )
    trainer = fabric.Fabric(accelerator="cpu", devices=1, strategy=strategy)
    trainer.launch()
    net = trainer.setup(Model().net)
    optimizer = trainer.setup_optimizers(torch.optim.Adam(net.parameters(), lr=0.1))
    state, seen["losses"] = {"net": net, "optimizer": optimizer, "step": 0}, []
    step = trainer.load(resume, {"net": net, "optimizer": optimizer})["step"] if resume else 0
    for state["step"] in range(step + 1, steps + 1):
        optimizer.zero_grad()
        trainer.backward(loss := net(torch.ones(4, 8)).pow(2).mean())
        optimizer.step()
        seen["losses"].append(loss.item())
        if save_last and state["step"] % 2 == 0:
            trainer.save(f"{directory}/checkpoints/last.ckpt", state)


def copy_last_at_each_operation(
    directory: str, plugin: bool, seen: dict[str, Any], *, trainer: str, **options: Any
) -> None:
    """Each directory in `kills` is what a kill would leave of `last.ckpt`, while step 4 replaces step 2."""
    last, copies = Path(directory, "checkpoints/last.ckpt"), Path(directory, "kills")
    alone, is_copying, states = threading.RLock(), False, []

    def copy() -> None:
        if states or all((last / name).exists() for name in (".metadata", "meta.pt")):
            state = {path: _content(path) for path in last.rglob("*")}
            if state not in states:
                states.append(state)
                shutil.copytree(last, copies / f"{len(states):03}" / last.name, symlinks=True)

    def between_copies(real: Any, *args: Any, **kwargs: Any) -> Any:
        """Also copies before the call, since `torch.save` changes files without Python's `os`."""
        nonlocal is_copying
        with alone:
            if is_copying:
                return real(*args, **kwargs)
            try:
                is_copying = True
                copy()
                result = real(*args, **kwargs)
                copy()
                return result
            finally:
                is_copying = False

    with contextlib.ExitStack() as stack:
        for call in _FILE_OPERATIONS:
            stack.enter_context(intercept(call, between_copies, where=bool))
        globals()[trainer](directory, plugin, seen, sharded=True, save_last=True, **options)
    copy()


def resume_from_each_copy(
    directory: str, plugin: bool, seen: dict[str, Any], *, trainer: str, copies: str
) -> None:
    for copy in sorted(Path(copies).iterdir()):
        options = {"sharded": True, "steps": 5, "resume": str(copy / "last.ckpt")}
        globals()[trainer](f"{directory}/{copy.name}", plugin, resumed := {}, **options)
        seen[copy.name] = resumed["losses"]


def _content(path: Path) -> bytes | str | None:
    return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
