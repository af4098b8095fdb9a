"""What the ranks of test_nemo3.py run: the example, in processes that have no Megatron."""

# ruff: noqa: E402
import sys

sys.modules["megatron"] = None

import os
import pickle
import runpy
from collections.abc import Sequence
from typing import Any

import hydra
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.tensorboard
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from nemo.collections.common.callbacks import EMA  # noqa: F401
from nemo.utils.callbacks.preemption import PreemptionCallback
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from examples.nemo3 import train as example
from tests.nemo_plugin.meddler import Meddler
from tests.support.attempts import watch_attempts
from tests.support.preemption import sigterm_to_every_process

HERE = os.path.dirname(example.__file__)
_unfinished_loaders: list[Any] = []


class OwnIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint | {"written_by": "OwnIO"}, path)


class OwnStrategy(SingleDeviceStrategy):
    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint | {"written_by": "OwnStrategy"}, filepath)


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    config: str = "config",
    steps: int = 5,
    overrides: Sequence[str] = (),
    ckpt_path: str | None = None,
    own: str | None = None,
    save_after_fit: bool = False,
    save_to: str | None = None,
    meddling: str | None = None,
) -> None:
    settings = [f"exp_manager.exp_dir={directory}", f"trainer.max_steps={steps}", *overrides]
    with hydra.initialize_config_dir(HERE, version_base=None):
        trainer, model = example.build(hydra.compose(config, settings + ["fast_ckpt=null"] * (not plugin)))
    if meddling:
        trainer.callbacks.insert(0, Meddler(meddling))
    if own == "OwnIO":
        trainer.strategy.checkpoint_io = OwnIO()
    if own == "OwnStrategy":
        trainer.strategy.__class__ = OwnStrategy  # NeMo's YAML takes no class of ours
    model.on_train_start = lambda: seen.update(first_step=trainer.global_step)
    watch_attempts(dcp, "load", seen.setdefault("alive", []).append)
    trainer.fit(model, ckpt_path=ckpt_path)
    if budget := sys.modules.get("megatron_plugin.engine.budget"):
        del os.environ["LOCAL_WORLD_SIZE"]  # which Lightning's own launcher does not set
        seen["local_ranks"] = budget.local_ranks()
    weights = model.state_dict().items()
    seen["weights"] = {name: getattr(value, "full_tensor", value.clone)() for name, value in weights}
    if save_to:
        trainer.save_checkpoint(save_to)
    if save_after_fit:
        model.net[2].bias.data = model.net[0].bias.data[3:5]
        trainer.save_checkpoint(f"{trainer.checkpoint_callback.dirpath}/after-fit.ckpt")
        seen["pickled_connector"] = pickle.dumps(model._save_restore_connector)


def preempted(directory: str, plugin: bool, seen: dict[str, Any], *, overrides: Sequence[str]) -> None:
    """SIGTERM reaches all processes between steps 3 and 4, so step 4 needs the loader's workers and W&B."""
    with hydra.initialize_config_dir(HERE, version_base=None):
        trainer, model = example.build(
            hydra.compose("config", [f"exp_manager.exp_dir={directory}", *overrides])
        )
    batches = model.train_dataloader().dataset
    model.train_dataloader = lambda: DataLoader(batches, batch_size=None, num_workers=1, prefetch_factor=1)

    def preempt(*_: Any) -> None:
        if trainer.global_step == 3:
            seen["signalled"] = sigterm_to_every_process()

    torch.cuda.current_device = lambda: "cpu"  # exp_manager adds NeMo's callback only where there is a GPU
    trainer.callbacks += [
        PreemptionCallback(trainer.checkpoint_callback),
        LambdaCallback(on_train_batch_end=preempt),
    ]
    try:
        trainer.fit(model)
    except SystemExit as exit:
        seen["exit_code"] = exit.code
    # Python ends this one's worker with SIGTERM at exit, and waits for it.
    _unfinished_loaders.append(iter(model.train_dataloader()))
    next(_unfinished_loaders[0])


def script(directory: str, plugin: bool, seen: dict[str, Any], *, arguments: Sequence[str] = ()) -> None:
    sys.argv = [example.__file__, f"exp_manager.exp_dir={directory}", *arguments]
    runpy.run_path(example.__file__, run_name="__main__")


def callback_in_trainer_yaml(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    resolve_trainer_cfg(OmegaConf.create({"callbacks": [{"_target_": "nemo_plugin.FastCheckpointCallback"}]}))
