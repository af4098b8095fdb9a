"""Imports Megatron once, then forks ranks for each job on its input and answers with their exit statuses.

The plugin is not imported here: each rank meets it afresh, or not at all.
"""

import argparse
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch.utils.tensorboard  # noqa: F401
import wandb  # noqa: F401

from examples.megatron import on_cpu
from tests.support.nodes import become_node, free_port
from tests.training import probes

HANG_S = 240


def _become_rank(job: dict[str, Any], rank: int, port: int) -> None:
    directory = Path(job["directory"])
    if job["nodes"]:
        become_node(*job["nodes"][rank])
    log = os.open(directory / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job["ranks"])))
    os.environ.update(job["variables"], MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # Megatron stages W&B artifacts, by default in the home directory.
    os.environ.update(dict.fromkeys(["WANDB_DATA_DIR", "WANDB_CACHE_DIR"], str(directory / "wandb-data")))
    probes.install(directory / "observed.jsonl", rank, **job["faults"])
    if "FAST_CKPT" in job["variables"]:  # as the .pth file would have, had the server started with it
        importlib.import_module("megatron_plugin.switch").from_variable()
    on_cpu.run(job["command"])
    sys.exit()


def _wait(pids: list[int]) -> list[int]:
    """Unlike torchrun, lets each rank end by itself, so that a test can tell an error from a hang."""
    deadline, statuses = time.monotonic() + HANG_S, []
    for pid in pids:
        while (ended := os.waitpid(pid, os.WNOHANG))[0] == 0:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        statuses.append(os.waitstatus_to_exitcode(ended[1]))
    return statuses


def _remember_help_texts() -> None:
    """Megatron parses its own source for them, which would take a seventh of each rank's time."""
    from megatron.training import argument_utils, arguments

    factory, known = argument_utils.ArgumentGroupFactory, {}
    parse = factory._get_field_docstrings

    def remembered(self: Any, config: type) -> dict[str, str]:
        if config not in known:
            known[config] = parse(self, config)
        return dict(known[config])

    factory._get_field_docstrings = remembered
    arguments.add_megatron_arguments(argparse.ArgumentParser())


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Megatron prints as it is imported.
    on_cpu.install()
    _remember_help_texts()
    gc.freeze()  # or each rank would copy the whole heap, by collecting it
    sys.stdout.flush()
    for line in sys.stdin:
        job, port, pids = json.loads(line), free_port(), []
        for rank in range(job["ranks"]):
            if (pid := os.fork()) == 0:
                answers.close()
                _become_rank(job, rank, port)
            pids.append(pid)
        print(json.dumps(_wait(pids)), file=answers, flush=True)


if __name__ == "__main__":
    serve()
