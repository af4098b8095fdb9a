"""`fast-ckpt bench` with the peers that ask for a GPU although every tensor is on the CPU.

Those are Megatron's own writer before 0.20, which NeMo 2 uses, NVRx and DeepSpeed. One rank only:

    python examples/measure/bench_without_gpu.py DIR [options]
"""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace

import torch

from megatron_plugin.cli import main

# Outside the guard, so that their worker processes, which import this file again, get it too.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda device=None: None


def let_deepspeed_write_from_the_cpu() -> None:
    """Its writer needs one function, a cast that copies nothing, of a module that is built for GPUs only."""
    from deepspeed.io import fast_file_writer

    def cast(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.view(-1).view(torch.uint8) for tensor in tensors]

    module = SimpleNamespace(cast_to_byte_tensor=cast)
    fast_file_writer.UtilsBuilder = lambda: SimpleNamespace(load=lambda: module)


if __name__ == "__main__":
    if importlib.util.find_spec("deepspeed"):
        with contextlib.redirect_stdout(sys.stderr):
            let_deepspeed_write_from_the_cpu()
    sys.exit(main(["bench", *sys.argv[1:]]))
