"""A Megatron Core training loop that saves with `save_and_time`, and with the stock writer for comparison."""

import argparse
import json
import shutil
import time
from pathlib import Path

import torch.distributed as dist
import wandb
from core_gpt import Training
from megatron.core import dist_checkpointing

from megatron_plugin import FastSaveStrategy, save_and_time

STEPS = 9
SAVE_INTERVAL = 2


def time_stock_save(training: Training, directory: Path) -> float:
    directory.mkdir(exist_ok=True)
    dist.barrier()
    start = time.perf_counter()
    dist_checkpointing.save(training.sharded_state(), str(directory))
    dist.barrier()
    seconds = time.perf_counter() - start
    if dist.get_rank() == 0:
        shutil.rmtree(directory)
    dist.barrier()
    return seconds


def main(output: Path, layers: int, hidden_size: int) -> None:
    training = Training(layers, hidden_size, seed=0)
    # The plugin logs to the active W&B run, on whichever rank has it.
    run = wandb.init(project="fast-ckpt-demo", dir=output) if dist.get_rank() == 0 else None
    strategy = FastSaveStrategy()  # One for the whole run: it keeps its plan and its memory.

    saves = []
    for step in range(1, STEPS + 1):
        loss = training.step(step)
        if run:
            run.log({"loss": loss}, step=step)
        if step % SAVE_INTERVAL == 0:
            stock_s = time_stock_save(training, output / "stock")
            directory = output / "checkpoints" / f"iter_{step:07d}"
            record = save_and_time(training.sharded_state(), directory, step=step, strategy=strategy)
            saves.append({"step": step, "bytes": record.bytes, "stock_s": stock_s, "s": record.blocked_s})

    if run:
        run.finish()
        result = {"saves": saves, "checkpoint": str(directory), "next_step": step, "next_loss": loss}
        (output / "trained.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("layers", type=int)
    parser.add_argument("hidden_size", type=int)
    main(**vars(parser.parse_args()))
