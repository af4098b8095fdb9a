"""Trains a small Megatron Core GPT on two CPU ranks, times stock's saves and ours, and resumes with stock."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent / "megatron"))
from run_on_cpu import ENVIRONMENT, HERE, torchrun


def run_on_two_ranks(script: str, output: Path, model: list[str]) -> None:
    log = output / f"{Path(script).stem}.log"
    with log.open("w") as file:
        command = [*torchrun(ranks=2), str(HERE / script), str(output), *model]
        status = subprocess.call(command, env=os.environ | ENVIRONMENT, stdout=file, stderr=file)
    if status:
        sys.exit(f"{log.read_text()}\n{script} failed; the above is {log}")


def print_saves(saves: list[dict[str, Any]]) -> None:
    print(f"\n{'step':>6} {'size':>9} {'stock':>9} {'fast-ckpt':>10} {'speed-up':>9}")
    for save in saves:
        note = "  (first save: both set up)" if save is saves[0] else ""
        print(
            f"{save['step']:>6} {save['bytes'] / 1e6:>6.0f} MB {save['stock_s']:>7.2f} s "
            f"{save['s']:>8.2f} s {save['stock_s'] / save['s']:>8.1f}x{note}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="gets a directory per run")
    parser.add_argument("--layers", default="6")
    parser.add_argument("--hidden-size", default="768")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    output = Path(tempfile.mkdtemp(prefix="run-", dir=options.output))
    model = [options.layers, options.hidden_size]

    print("Training a Megatron Core GPT on two CPU ranks, saving each checkpoint both ways ...", flush=True)
    run_on_two_ranks("core_train.py", output, model)
    trained = json.loads((output / "trained.json").read_text())
    print_saves(trained["saves"])

    print("\nResuming from our last checkpoint with Megatron's own loader ...", flush=True)
    run_on_two_ranks("core_resume.py", output, model)
    before, after = trained["next_loss"], json.loads((output / "resumed.json").read_text())["next_loss"]
    print(f"Loss at step {trained['next_step']}: {before!r} in the first run, {after!r} after resuming.")
    if before != after:
        sys.exit("The losses differ.")

    for checkpoint in sorted(output.glob("checkpoints/iter_*"))[:-1]:
        shutil.rmtree(checkpoint)

    (run,) = output.glob("wandb/offline-run-*")
    wandb = Path(sys.executable).with_name("wandb")
    print("\nThe save times are under ckpt/ in an offline W&B run.")
    print(f"  In this terminal:   {wandb} leet {run}")
    print(f"  In your W&B:        {wandb} sync {run}")
    print(f"  As JSON Lines:      {output / 'checkpoints' / 'fast_ckpt_log.jsonl'}")


if __name__ == "__main__":
    main()
