"""`fast-ckpt bench` with the peers that ask for a GPU although every tensor is on the CPU.

Those are Megatron's own writer before 0.20, which NeMo 2 uses, and NVRx. One rank only:

    python examples/measure/bench_without_gpu.py DIR [options]
"""

import sys

import torch

from megatron_plugin.cli import main

# Outside the guard, so that their worker processes, which import this file again, get it too.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda device=None: None


if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
