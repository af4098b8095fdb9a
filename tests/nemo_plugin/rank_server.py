"""Imports a module of jobs once, then forks ranks for each request and answers with their exit statuses.

Importing a framework is most of a run's time. The plugin is not imported here: each rank meets it afresh,
or not at all.
"""

import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from tests.nemo_plugin import faults
from tests.support.nodes import become_node, free_port

HANG_S = 180
_USED_BY_EVERY_RANK = ("wandb", "torch._dynamo", "torch.distributed.checkpoint.state_dict")


def _become_rank(jobs: Any, request: dict[str, Any], rank: int, port: int) -> None:
    if request["nodes"]:
        become_node(*request["nodes"][rank])
    output = Path(request["output"])
    log = os.open(output / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(output)
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(request["ranks"])))
    os.environ.update(dict.fromkeys(["WANDB_DATA_DIR", "WANDB_CACHE_DIR"], str(output / "wandb-data")))
    os.environ.update(request["variables"], MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if "FAST_CKPT" in request["variables"]:  # as the .pth file would have, had the server started with it
        importlib.import_module("megatron_plugin.switch").from_variable()
    elif not request["plugin"]:
        sys.modules.update(megatron_plugin=None, nemo_plugin=None)
    faults.install(rank, **request["faults"])
    seen: dict[str, Any] = {}
    try:
        getattr(jobs, request["job"])(request["directory"], request["plugin"], seen, **request["options"])
    except Exception as error:
        traceback.print_exc()
        seen["error"] = f"{type(error).__name__}: {error}"
    (output / f"rank{rank}.written").write_text(json.dumps(faults.written))
    torch.save(seen, output / f"rank{rank}.pt")
    sys.exit(1 if "error" in seen else 0)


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


def serve(module: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # frameworks print as they are imported
    jobs = importlib.import_module(module)
    for name in _USED_BY_EVERY_RANK:
        importlib.import_module(name)
    gc.freeze()  # or each rank would copy the whole heap, by collecting it
    sys.stdout.flush()
    for line in sys.stdin:
        request, port, pids = json.loads(line), free_port(), []
        for rank in range(request["ranks"]):
            if (pid := os.fork()) == 0:
                answers.close()
                _become_rank(jobs, request, rank, port)
            pids.append(pid)
        print(json.dumps(_wait(pids)), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
