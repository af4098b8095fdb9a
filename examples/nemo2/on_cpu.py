"""Runs a NeMo 2 script on CPU ranks: `python on_cpu.py SCRIPT ARGS`, or the same under torchrun.

NeMo and Megatron assume CUDA; this points those calls at the CPU. A machine with GPUs needs none of this.
"""

import contextlib
import os
import runpy
import sys
from typing import Any

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import torch
from torch.overrides import TorchFunctionMode


def _cpu_for_cuda(device: Any) -> Any:
    return "cpu" if isinstance(device, str | torch.device) and str(device).startswith("cuda") else device


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = tuple(map(_cpu_for_cuda, args))
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        return function(*args, **kwargs)


def install() -> None:
    # Imported first, so that they see torch's real functions.
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from nemo.collections import llm  # noqa: F401
    from nemo.lightning.io import pl

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.Stream, torch.cuda.current_stream = torch.cpu.Stream, torch.cpu.current_stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    pl._fix_tensors_device = lambda checkpoint: checkpoint  # it asserts that CUDA is initialized
    _OnCpu().__enter__()


if __name__ == "__main__":
    install()
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
