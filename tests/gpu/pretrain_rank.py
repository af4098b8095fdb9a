"""`pretrain_rank DEVICE FILE COMMAND...`: one rank of a `pretrain()` script, whose steps it writes down."""

import faulthandler
import functools
import hashlib
import inspect
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from examples.megatron import on_cpu
from tests.support.tensors import bits


def fingerprint(model: list[torch.nn.Module], optimizer: Any) -> str:
    """Of the weights, their fp32 copies and Adam's moments."""
    tensors = [weight for chunk in model for weight in chunk.parameters()]
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for weight in (weight for group in part.optimizer.param_groups for weight in group["params"]):
            moments = part.optimizer.state.get(weight, {})
            tensors += [weight, *(moments[name] for name in ("exp_avg", "exp_avg_sq") if name in moments)]
    return hashlib.sha256(b"".join(bits(tensor)[2] for tensor in tensors)).hexdigest()


def write_down_steps(path: Path) -> None:
    from megatron.training import training

    train_step, steps = training.train_step, []

    @functools.wraps(train_step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(train_step).bind(*args, **kwargs).arguments
        state = fingerprint(given["model"], given["optimizer"])
        result = train_step(*args, **kwargs)
        steps.append({"state": state, "loss": float(result[0]["lm loss"])})
        path.write_text(json.dumps(steps))
        return result

    path.write_text("[]")
    training.train_step = watched


def prepare_for_gpus() -> None:
    from megatron.core.optimizer import distrib_optimizer

    on_cpu.skip_compiling()
    if not distrib_optimizer.HAVE_APEX_OR_TE:
        on_cpu.shim_distributed_optimizer()


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    on_cpu.install() if sys.argv[1] == "cpu" else prepare_for_gpus()
    write_down_steps(Path(f"{sys.argv[2]}.{os.environ['RANK']}"))
    on_cpu.run(sys.argv[3:])
