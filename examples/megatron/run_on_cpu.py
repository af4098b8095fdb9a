"""Trains a small GPT with Megatron's own `pretrain()` on CPU ranks, and resumes if OUTPUT has a checkpoint.

    python run_on_cpu.py OUTPUT --fast-ckpt [--async-save] [any other Megatron arguments]

Needs megatron-core 0.17 or later. Your arguments win over the defaults here:
`--num-layers 8 --hidden-size 1024` makes checkpoints of 1.2 GB.
"""

import argparse
import os
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent

ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "PYTHONWARNINGS": "ignore",  # Megatron warns of each missing GPU library.
}

JOB = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --mock-data --tokenizer-type NullTokenizer --vocab-size 128 --num-workers 0
    --micro-batch-size 2 --global-batch-size 4 --train-iters 7 --lr 1e-3 --eval-iters 0 --eval-interval 1000
    --ckpt-format torch_dist --save-interval 3 --log-interval 1
    --wandb-project fast-ckpt-example --wandb-exp-name pretrain
"""
WITHOUT_GPU = """
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-persist-layer-norm
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion
    --no-gradient-accumulation-fusion
"""


def torchrun(ranks: int) -> list[str]:
    """The start of a command that runs a script, or `-m MODULE`, on CPU ranks of this machine."""
    options = f"--nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    options += " --local-addr 127.0.0.1"
    return [sys.executable, "-m", "torch.distributed.run", *shlex.split(options), str(HERE / "on_cpu.py")]


def pretrain_script(megatron_version: str | None = None) -> Path:
    release = tuple(int(part) for part in (megatron_version or version("megatron-core")).split(".")[:2])
    return HERE / ("pretrain_gpt.py" if release >= (0, 21) else "pretrain_gpt_legacy.py")


def pretrain_arguments(output: Path) -> list[str]:
    return [
        *shlex.split(JOB + WITHOUT_GPU),
        f"--save={output / 'checkpoints'}",
        f"--load={output / 'checkpoints'}",
        f"--wandb-save-dir={output}",
        # Without a TensorBoard directory, Megatron logs nothing to W&B either.
        f"--tensorboard-dir={output / 'tensorboard'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="for checkpoints and logs")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--no-plugin", action="store_true", help="leave out `-m megatron_plugin`")
    options, extra = parser.parse_known_args()
    command = [
        *torchrun(options.ranks),
        *([] if options.no_plugin else ["-m", "megatron_plugin"]),
        str(pretrain_script()),
        *pretrain_arguments(options.output),
        *extra,
    ]
    os.execve(command[0], command, ENVIRONMENT | dict(os.environ))


if __name__ == "__main__":
    main()
