"""Megatron's real training loop on CPU with 1.2 GB of state: stock, ours sync and ours async.

    python -m examples.measure.end_to_end DIR [--ranks 1 2] [other Megatron arguments]

Needs megatron-core 0.20 or later. Stock runs without the plugin, so only the outside stopwatch times it.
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

JOB = "--num-layers 8 --hidden-size 1024 --train-iters 15 --save-interval 3"
SIDES = {"stock": [], "ours, sync": ["--fast-ckpt"], "ours, async": ["--fast-ckpt", "--async-save"]}


def measure(output: Path, ranks: int, flags: list[str], extra: list[str]) -> str:
    command = [
        *run_on_cpu.torchrun(ranks),
        *(["-m", "megatron_plugin"] if flags else []),
        str(Path(__file__).with_name("stopwatch.py")),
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
    per_rank = [json.loads(path.read_text()) for path in output.glob("seconds.*")]
    outside = [max(times) for times in zip(*per_rank, strict=True)]
    line = f"job {job_s:.1f} s; stopwatch {summarize(outside)}"
    if flags:
        log = map(json.loads, (output / "checkpoints/fast_ckpt_log.jsonl").read_text().splitlines())
        saves = [entry for entry in log if "blocked_s" in entry]
        logged = [save["blocked_s"] for save in saves]
        apart = max(abs(ours / theirs - 1) for ours, theirs in zip(logged, outside, strict=True))
        phases = ", ".join(
            f"{name} {statistics.median(save[name] for save in saves[1:]):.3f}"
            for name in ("plan_s", "stage_s", "write_s", "commit_s", "durable_s")
        )
        line += f"\n    blocked_s {summarize(logged)}; at most {apart:.1%} from the stopwatch"
        line += f"\n    {saves[0]['bytes'] / 1e9:.2f} GB; later saves: {phases}"
    return line


def summarize(seconds: list[float]) -> str:
    return f"first {seconds[0]:.3f} s, later {statistics.median(seconds[1:]):.3f} s, sum {sum(seconds):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options, extra = parser.parse_known_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for ranks in options.ranks:
        for name, flags in SIDES.items():
            with tempfile.TemporaryDirectory(dir=options.directory) as output:
                print(f"{ranks} rank(s), {name}: {measure(Path(output), ranks, flags, extra)}", flush=True)


if __name__ == "__main__":
    main()
