"""Resumes what core_train.py saved, with Megatron's own loader and without importing the plugin."""

import argparse
import json
from pathlib import Path

import torch.distributed as dist
from core_gpt import Training
from megatron.core import dist_checkpointing


def main(output: Path, layers: int, hidden_size: int) -> None:
    trained = json.loads((output / "trained.json").read_text())
    training = Training(layers, hidden_size, seed=1)
    training.step(0)  # Gives Adam a state to load into.
    training.restore(dist_checkpointing.load(training.sharded_state(), trained["checkpoint"]))
    loss = training.step(trained["next_step"])
    if dist.get_rank() == 0:
        (output / "resumed.json").write_text(json.dumps({"next_loss": loss}))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("layers", type=int)
    parser.add_argument("hidden_size", type=int)
    main(**vars(parser.parse_args()))
