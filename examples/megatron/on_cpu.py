"""Runs a Megatron program on CPU ranks: `torchrun ... on_cpu.py SCRIPT ARGS` or `... -m MODULE ARGS`.

Megatron assumes CUDA throughout; this points those calls at the CPU. `torch.cuda.is_available()` stays
false, and the checkpoint code is left as it is.
"""

import contextlib
import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _with_cpu_for_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        return factory(*args, **kwargs)

    return on_cpu


def _shim_torch() -> None:
    for name in ("tensor", "zeros", "ones", "empty", "empty_like", "full", "arange", "rand", "randn"):
        setattr(torch, name, _with_cpu_for_cuda(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: CPU
    # With no device, Megatron skips setting up model parallelism.
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = torch.cuda.synchronize = _do_nothing
    torch.cuda.Stream = torch.cpu.Stream
    torch.cuda.current_stream = torch.cpu.current_stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.is_current_stream_capturing = lambda: False

    # Megatron's optimizers insist on type names such as "torch.cuda.FloatTensor".
    tensor_type = torch.Tensor.type

    def cuda_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type


def _shim_random() -> None:
    """Makes the CPU's generator stand for the device's, so that dropout is saved and resumed."""
    from megatron.core.tensor_parallel import random

    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *args, **kwargs: (
        torch.set_rng_state(state)
    )
    # Or starting a loader, which a resumed run does after restoring the state, would draw from it.
    loader = torch.utils.data.DataLoader
    loader.__init__ = functools.partialmethod(loader.__init__, generator=torch.Generator())


def shim_distributed_optimizer() -> None:
    """Lets it resume with torch's Adam, its fallback where Transformer Engine and Apex are missing."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    state_dict, load_state_dict = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict_before_any_step(self: DistributedOptimizer) -> dict[str, Any]:
        if not self.optimizer.state:
            for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
                self.optimizer.state[parameter] = {
                    "step": torch.tensor(0.0),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return state_dict(self)

    def load_with_separate_steps(self: DistributedOptimizer, state: dict[str, Any]) -> None:
        step = float(state["optimizer"]["param_groups"][0]["step"])
        load_state_dict(self, state)
        # Megatron shares one `step` tensor, which Adam bumps for each parameter. Older releases lose it.
        for entry in self.optimizer.state.values():
            entry["step"] = torch.tensor(step)

    DistributedOptimizer.state_dict = state_dict_before_any_step
    DistributedOptimizer.load_state_dict = load_with_separate_steps


def skip_compiling() -> None:
    from megatron.training import initialize, training

    training.set_jit_fusion_options = training.warmup_training_kernels = _do_nothing
    # The wheel has the compiled dataset helpers, but not their Makefile. A checkout may have to make them.
    if importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
        initialize._compile_dependencies = _do_nothing


def _shim_training() -> None:
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
    from megatron.training import arguments, initialize, training

    skip_compiling()
    MockGPTLowLevelDataset.size = 2000  # shuffling all of the mock data would take half of a short run
    training.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    arguments.get_device_arch_version = lambda: 9


def install() -> None:
    has_training = importlib.util.find_spec("megatron.training") is not None
    # Imported first: torch._dynamo, which Megatron pulls in, must see torch's real functions.
    importlib.import_module("megatron.training" if has_training else "megatron.core")
    _shim_torch()
    _shim_random()
    shim_distributed_optimizer()
    if has_training:
        _shim_training()


def run(command: list[str]) -> None:
    """Does what `python *command` would."""
    if command[0] == "-m":
        sys.argv, sys.path[0] = command[1:], os.getcwd()
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.abspath(command[0]))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    install()
    run(sys.argv[1:])
