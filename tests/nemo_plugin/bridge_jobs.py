"""What the ranks of test_bridge.py run: the example's real `pretrain`."""

import runpy
import sys
from typing import Any

from examples.bridge import on_cpu
from tests.nemo_plugin import faults

on_cpu.install()

MANAGER = "nemo_plugin.bridge.FastCheckpointManager"


def train(
    directory: str, plugin: bool, seen: dict[str, Any], *, register: bool = True, **checkpoint: Any
) -> None:
    from examples.bridge import pretrain as example

    def forward_step(state: Any, data_iterator: Any, model: Any, return_schedule_plan: bool = False) -> Any:
        if state.train_state.step == 5:  # after two polls of the first save
            faults.release.set()
        return example.forward_step(state, data_iterator, model, return_schedule_plan)

    if plugin:
        checkpoint["custom_manager_class"] = MANAGER
    if plugin and register:
        import nemo_plugin.bridge  # noqa: F401
    example.pretrain(example.configuration(directory, **checkpoint), forward_step)


def script(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    sys.argv = ["pretrain.py", directory]
    runpy.run_module("examples.bridge.pretrain", run_name="__main__")
