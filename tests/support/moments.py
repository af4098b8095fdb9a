"""A fault of a framework: it loads everything, and then loses one of Adam's moments on one rank."""

import functools
import gc
import importlib
import os
from typing import Any

import torch
from torch.distributed.tensor import DTensor


def zero_a_moment_after(method: str) -> None:
    """`method` is written `module:Class.name`. The last rank loses the `exp_avg` of its first parameter."""
    if int(os.environ["RANK"]) != int(os.environ["WORLD_SIZE"]) - 1:
        return
    module, _, path = method.partition(":")
    kind, name = path.split(".")
    original = getattr(owner := getattr(importlib.import_module(module), kind), name)

    @functools.wraps(original)
    def load_and_lose(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        for adam in [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Adam)]:
            # Between steps, ZeRO 3 takes the parameters out of their groups.
            for weight in [
                *(weight for group in adam.param_groups for weight in group["params"]),
                *adam.state,
            ][:1]:
                if (moment := adam.state.get(weight, {}).get("exp_avg")) is not None:
                    (moment.to_local() if isinstance(moment, DTensor) else moment).zero_()
        return result

    setattr(owner, name, load_and_lose)
