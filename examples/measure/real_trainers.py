"""How long a real Trainer and a real DeepSpeed job stand still for a save, without the switch and with it.

A job has a stopwatch of its own, and by default 1 GB of state. Without the switch, nothing calls fsync.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from examples.measure.markdown import table, with_first

MODES = {
    "stock": {},
    "switch": {"FAST_CKPT": "1"},
    "asynchronous": {"FAST_CKPT": "1", "FAST_CKPT_ASYNCHRONOUS": "on"},
}
HEADINGS = {"stock": "Stock", "switch": "`FAST_CKPT=1`", "asynchronous": "With `asynchronous=on`"}


def model_and_batch(layers: int) -> tuple[Any, Any]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "vocab_size": 4096}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)), torch.arange(4)


def trainer(options: argparse.Namespace) -> list[float]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    (model, row), ended, seconds = model_and_batch(options.layers), list[float](), list[float]()

    class Stopwatch(TrainerCallback):
        """The Trainer saves between the end of a step and the start of the next."""

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ended.append(time.perf_counter())

        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            seconds.extend(time.perf_counter() - end for end in ended[-1:])
            time.sleep(options.pause)

    usual = {"per_device_train_batch_size": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(options.directory, max_steps=options.saves + 1, save_steps=1, **usual)
    rows = [{"input_ids": row, "labels": row}] * 100
    Trainer(model, arguments, train_dataset=rows, callbacks=[Stopwatch()]).train()
    return seconds


def deepspeed(options: argparse.Namespace) -> list[float]:
    import torch
    import torch.distributed as dist

    from examples.trainers.deepspeed_on_cpu import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # ZeRO keeps a second copy of the weights, so fewer layers make as many bytes.
    model, row = model_and_batch(options.layers * 3 // 4)
    zero = {"stage": 2, "reduce_bucket_size": 10**7}
    config = {"train_batch_size": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )[0]
    seconds = []
    for _ in range(options.saves):
        time.sleep(options.pause)
        engine.backward(engine(row[None], labels=row[None]).loss)
        engine.step()
        started = time.perf_counter()
        engine.save_checkpoint(options.directory)
        seconds.append(time.perf_counter() - started)
    return seconds


JOBS = {"Trainer": trainer, "DeepSpeed": deepspeed}


def run_job(options: argparse.Namespace, job: str, mode: str) -> tuple[list[float], int]:
    """Return the seconds of each save, and the bytes of one."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("FAST_CKPT")}
    variables |= MODES[mode] | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        sizes = [f"--{name}={getattr(options, name)}" for name in ("saves", "layers", "pause")]
        command = [sys.executable, "-m", "examples.measure.real_trainers", directory, f"--job={job}", *sizes]
        os.sync()
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode or ("saved step" in done.stdout) != bool(MODES[mode]):
            sys.exit(f"{job}, {mode}: {done.stdout[-2000:]}{done.stderr[-2000:]}")
        step = next(entry.path for entry in os.scandir(directory) if entry.is_dir())
        nbytes = sum(file.stat().st_size for file in os.scandir(step))
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("seconds "))
    return json.loads(line.removeprefix("seconds ")), nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("--saves", type=int, default=4, help="in each job")
    parser.add_argument("--rounds", type=int, default=2, help="jobs of each kind, which take turns")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--pause", type=float, default=2.0, help="seconds between steps, as for a GPU's work")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print("\nseconds", json.dumps(JOBS[options.job](options)), flush=True)
        return
    os.makedirs(options.directory, exist_ok=True)
    rows = []
    for job in JOBS:
        first, later = ({mode: list[float]() for mode in options.modes} for _ in range(2))
        for _, mode in itertools.product(range(options.rounds), options.modes):
            seconds, nbytes = run_job(options, job, mode)
            print(f"{job}, {mode}: {seconds}", file=sys.stderr, flush=True)
            first[mode] += seconds[:1]
            later[mode] += seconds[1:]
        cells = [with_first(statistics.median(later[mode]), statistics.median(first[mode])) for mode in first]
        rows.append([f"{job}, {nbytes / 1e9:.2f} GB", *cells])
    print(table(["Blocked by a save (first)", *(HEADINGS[mode] for mode in options.modes)], rows))
    print(f"\nEach job makes {options.saves} saves, and pauses for {options.pause:g} s before each step.")


if __name__ == "__main__":
    main()
