"""Megatron's real training loop on CPU with 0.9 GB of state: stock against the flag, sync and async.

    python -m examples.measure.end_to_end DIR [--ranks 1 2] [--sides stock sync] [--profile] [ARGUMENTS]

ARGUMENTS are Megatron's.
Needs megatron-core 0.20 or later. Stock runs without the plugin, so only the outside stopwatch times it.
Its async save needs a GPU.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from examples.megatron import run_on_cpu

JOB = "--num-layers 6 --hidden-size 1024 --train-iters 8 --save-interval 2"
SIDES = {
    "stock": [],
    "sync": ["--fast-ckpt"],
    "async": ["--fast-ckpt", "--async-save"],
}
# The phases for which the loop stands still. A sync save's copies are made while it writes.
BLOCKING = {
    False: ("wait_s", "plan_s", "write_s", "commit_s"),
    True: ("wait_s", "plan_s", "stage_s", "commit_s"),
}
PROFILE_LINES = 14


def measure(
    output: Path, ranks: int, flags: list[str], extra: list[str], profile: bool
) -> tuple[float, float, str]:
    """The seconds of the job and of its training loop, and the text that describes it."""
    command = [
        *run_on_cpu.torchrun(ranks),
        *(["-m", "megatron_plugin"] if flags else []),
        str(Path(__file__).with_name("stopwatch.py")),
        *(["--profile"] if profile else []),
        str(output / "seconds"),
        str(run_on_cpu.pretrain_script()),
        *run_on_cpu.pretrain_arguments(output),
        *shlex.split(JOB),
        *flags,
        *extra,
    ]
    os.sync()
    started = time.perf_counter()
    job = subprocess.run(command, env=run_on_cpu.ENVIRONMENT | os.environ, capture_output=True, text=True)
    job_s = time.perf_counter() - started
    if job.returncode:
        raise SystemExit(job.stdout[-2000:] + job.stderr[-4000:])
    per_rank = [json.loads(path.read_text()) for path in sorted(output.glob("seconds.*"))]
    blocked = [max(times) for times in zip(*(rank["blocked_s"] for rank in per_rank), strict=True)]
    loop_s, steps_s = per_rank[0]["loop_s"], per_rank[0]["steps_s"]
    lines = [
        f"job {job_s:.1f} s; first step to last save {loop_s:.1f} s, of which steps {steps_s:.1f} s",
        f"blocked, by the stopwatch: {summarize(blocked)}",
    ]
    if flags:
        lines += from_our_log(output / "checkpoints/fast_ckpt_log.jsonl", blocked)
    if places := per_rank[0]["profile"]:
        lines.append("where the first rank is blocked in a later save, by sampling:")
        ranked = sorted(places, key=places.get, reverse=True)[:PROFILE_LINES]
        lines += [f"  {places[place]:.4f} s  {place}" for place in ranked]
    return job_s, loop_s, "\n    ".join(lines)


def from_our_log(path: Path, blocked: list[float]) -> list[str]:
    saves = [entry for entry in map(json.loads, path.read_text().splitlines()) if "blocked_s" in entry]
    if any(save["backend"] == "stock" for save in saves):
        raise SystemExit("our writer did not run: the log names the backend stock")
    logged, phases = [save["blocked_s"] for save in saves], BLOCKING[saves[0]["asynchronous"]]
    apart = max(abs(ours / theirs - 1) for ours, theirs in zip(logged, blocked, strict=True))
    lines = [f"blocked_s in our log: {summarize(logged)}; at most {apart:.1%} from the stopwatch"]
    for save, seconds in zip(saves, blocked, strict=True):
        split = " + ".join(f"{name[:-2]} {save[name]:.3f}" for name in phases)
        rest = seconds - sum(save[name] for name in phases)
        what = f"step {save['step']}, {save['bytes'] / 1e9:.2f} GB"
        lines.append(f"{what}: {seconds:.3f} s = {split} + outside {rest:.3f}")
    if saves[0]["asynchronous"]:
        lines[-1] += ", with the wait for the last write"
    return lines


def summarize(seconds: list[float]) -> str:
    """The last save is left out of `later`: an async one is waited for."""
    later = statistics.median(seconds[1:-1] or seconds[-1:])
    return f"first {seconds[0]:.3f} s, later {later:.3f} s, sum {sum(seconds):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--profile", action="store_true", help="show where the blocked time goes")
    options, extra = parser.parse_known_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for ranks in options.ranks:
        stock = None
        for name in sorted(options.sides, key=list(SIDES).index):
            with tempfile.TemporaryDirectory(dir=options.directory) as output:
                job_s, loop_s, text = measure(Path(output), ranks, SIDES[name], extra, options.profile)
            if name == "stock":
                stock = job_s, loop_s
            elif stock:
                text += (
                    f"\n    of stock's time: the job {job_s / stock[0]:.0%}, the loop {loop_s / stock[1]:.0%}"
                )
            print(f"{ranks} rank(s), {name}: {text}", flush=True)


if __name__ == "__main__":
    main()
