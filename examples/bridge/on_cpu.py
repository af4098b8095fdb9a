"""Runs a Megatron Bridge script on CPU ranks: `torchrun ... -m examples.bridge.on_cpu SCRIPT ARGS`.

Bridge imports Transformer Engine at the top, and assumes CUDA. This stands in for the one, leaves out
the model zoo that needs it, and points CUDA calls at the CPU. The checkpoint code is left as it is.
A machine with GPUs needs none of this.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from examples.megatron import on_cpu

GPU_LIBRARIES = {"transformer_engine"}


class _StandIn(types.ModuleType):
    """Every class name gives an empty class, and every other name a further module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name.lstrip("_")[0].isupper() else _StandIn(name))
        return getattr(self, name)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] in GPU_LIBRARIES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> types.ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def _import_without_init(name: str) -> Any:
    sys.modules[name] = package = importlib.util.module_from_spec(importlib.util.find_spec(name))
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, package)
    return package


def _import_bridge() -> None:
    # First, so that megatron-core sees that Transformer Engine is missing, and uses its own layers.
    importlib.import_module("megatron.training")
    importlib.import_module("modelopt.torch")
    sys.meta_path.append(stand_ins := _StandIns())
    _import_without_init("megatron.bridge")
    models = _import_without_init("megatron.bridge.models")
    importlib.import_module(f"{models.__name__}.conversion")  # Bridge's import cycles need this one first
    models.GPTModelProvider = importlib.import_module(f"{models.__name__}.gpt_provider").GPTModelProvider
    models.T5ModelProvider = importlib.import_module(f"{models.__name__}.t5_provider").T5ModelProvider
    importlib.import_module("megatron.bridge.training.pretrain")
    importlib.import_module("megatron.bridge.training.gpt_step")
    sys.meta_path.remove(stand_ins)
    for name in [name for name in sys.modules if name.partition(".")[0] in GPU_LIBRARIES]:
        del sys.modules[name]


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _leave_out_nvrx_worker() -> None:
    """Bridge starts it for async saves, and it opens a CUDA device. Our saves never go to it."""
    from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async

    core.AsyncCallsQueue.warmup_persistent_caller = filesystem_async.get_write_results_queue = _do_nothing


def install() -> None:
    _import_bridge()
    on_cpu.install()
    if importlib.util.find_spec("nvidia_resiliency_ext"):
        _leave_out_nvrx_worker()
    from megatron.bridge.training import initialize, setup

    setup.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    setup.set_jit_fusion_options = initialize.compile_helpers = _do_nothing


if __name__ == "__main__":
    install()
    on_cpu.run(sys.argv[1:])
