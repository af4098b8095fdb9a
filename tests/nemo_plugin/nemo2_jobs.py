"""What the ranks of test_nemo2.py run: the example's real `llm.train`."""

import runpy
import sys
from typing import Any

import fiddle
import nemo_run
import torch
from lightning.pytorch import Callback
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.io import load_context
from nemo.lightning.io.pl import MegatronCheckpointIO
from nemo.lightning.pytorch.callbacks import PEFT
from nemo.lightning.pytorch.strategies.utils import RestoreConfig

from examples.nemo2 import on_cpu
from examples.nemo2 import train as example
from tests.nemo_plugin import faults
from tests.nemo_plugin.meddler import Meddler
from tests.support.attempts import watch_attempts

on_cpu.install()


class Observer(Callback):
    def __init__(self, seen: dict[str, Any], killed_after: int | None) -> None:
        self.seen, self.killed_after = seen, killed_after

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self.killed_after:
            faults.die_together()

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self.seen["first_step"] = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == 4:  # after a poll at the end of step 3
            faults.release.set()

    def on_train_end(self, trainer: Any, model: Any) -> None:
        self.seen["weights"] = {name: value.detach().clone() for name, value in model.named_parameters()}


class Biases(PEFT):
    """Tunes the biases alone. NeMo's LoRA needs Transformer Engine; its IO is the same for any PEFT."""

    def transform(self, module: torch.nn.Module, name: Any = None, prefix: Any = None) -> torch.nn.Module:
        if isinstance(getattr(module, "bias", None), torch.nn.Parameter):
            module.bias.requires_grad = True
        return module


class OwnIO(MegatronCheckpointIO):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        return super().save_checkpoint(*args, **kwargs)


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    steps: int = 5,
    settings: dict[str, Any] | None = None,
    wandb: bool = True,
    saves: bool = True,
    link: bool = False,
    resumes: bool = True,
    killed_after: int | None = None,
    recipe: bool = False,
    own_io: bool = False,
    peft_on: str | None = None,
    resume_from_path: str | None = None,
    meddling: str | None = None,
    **strategy: Any,
) -> None:
    callbacks = []
    if plugin:
        from nemo_plugin import FastCheckpointCallback

        callbacks.append(FastCheckpointCallback(**settings or {}))
    arguments = example.train_arguments(directory, steps, callbacks, **strategy)
    if recipe:
        trainer = nemo_run.Config(nl.Trainer, callbacks=[], **example.trainer_arguments(steps))
        trainer.strategy = nemo_run.Config(nl.MegatronStrategy, ddp="megatron", **strategy)
        trainer.callbacks.append(nemo_run.Config(FastCheckpointCallback, backend="buffered"))
        arguments["trainer"] = fiddle.build(trainer)
    arguments["trainer"].callbacks.append(Observer(seen, killed_after))
    arguments["trainer"].callbacks += [Meddler(meddling)] if meddling else []
    arguments["log"].wandb = arguments["log"].wandb if wandb else None
    arguments["log"].ckpt.save_last = "link" if link else saves
    if not saves:  # stock's first save takes longer than the rest of a run
        arguments["log"].ckpt._every_n_epochs = 0
    arguments["resume"].resume_if_exists, arguments["log"].use_datetime_version = resumes, False
    arguments["resume"].resume_from_path = resume_from_path
    watch_attempts(nl.MegatronStrategy, "load_checkpoint", seen.setdefault("alive", []).append)
    if own_io:
        arguments["trainer"].strategy.checkpoint_io = OwnIO()
    if peft_on:
        arguments["resume"].restore_config = RestoreConfig(path=peft_on, load_artifacts=False)
        llm.finetune(**arguments, peft=Biases())
    else:
        llm.train(**arguments)


def script(directory: str, plugin: bool, seen: dict[str, Any], *, arguments: list[str]) -> None:
    sys.argv = [example.__file__, directory, *arguments]
    runpy.run_path(example.__file__, run_name="__main__")


def open_context(directory: str, plugin: bool, seen: dict[str, Any], *, checkpoint: str) -> None:
    context = load_context(checkpoint)
    seen.update(layers=context.model.config.num_layers, max_steps=context.trainer.max_steps)
