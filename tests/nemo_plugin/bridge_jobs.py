"""What the ranks of test_bridge.py run: the example's real `pretrain`."""

import contextlib
import runpy
import sys
from typing import Any

from examples.bridge import on_cpu
from tests.nemo_plugin import faults
from tests.support.attempts import watch_attempts

on_cpu.install()

MANAGER = "nemo_plugin.bridge.FastCheckpointManager"


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    register: bool = True,
    until: int | None = None,
    killed_after: int | None = None,
    steps: int | None = None,
    skip_train: bool = False,
    **checkpoint: Any,
) -> None:
    from megatron.bridge.training import checkpointing

    from examples.bridge import pretrain as example

    def forward_step(state: Any, data_iterator: Any, model: Any, return_schedule_plan: bool = False) -> Any:
        if state.train_state.step == 5:  # after two polls of the first save
            faults.release.set()
        if state.train_state.step == killed_after:
            faults.die_together()
        return example.forward_step(state, data_iterator, model, return_schedule_plan)

    watch_attempts(checkpointing, "_load_base_checkpoint", seen.setdefault("alive", []).append)
    if plugin:
        checkpoint["custom_manager_class"] = MANAGER
    if plugin and register:
        import nemo_plugin.bridge  # noqa: F401
    configuration = example.configuration(directory, **checkpoint)
    configuration.train.exit_interval = until
    if steps:
        configuration.train.train_iters = steps
        configuration.scheduler.override_opt_param_scheduler = True
    configuration.validation.skip_train = skip_train
    with contextlib.suppress(SystemExit) if until else contextlib.nullcontext():
        example.pretrain(configuration, forward_step)


def script(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    sys.argv = ["pretrain.py", directory]
    runpy.run_module("examples.bridge.pretrain", run_name="__main__")
