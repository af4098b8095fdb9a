"""What an async save costs the training loop on slow storage, by a stopwatch outside the plugin.

    python -m examples.measure.slow_storage DIR [--trainers megatron bridge switch] [--storages disk bucket]

A slow disk has 0.2 s added to each fsync and rename, and a slow bucket 30 ms to each request. The bucket is
a MinIO in DIR, which needs `minio` on the PATH. The default trainers need Megatron Bridge and NVRx, and
`--trainers nemo2` needs NeMo 2, which saves to a URL by itself and so is measured only on the disk.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from examples.measure import delay, servers
from examples.megatron import run_on_cpu

REQUEST_DELAY_S = 0.03
JOBS = str(Path(__file__).with_name("slow_storage_jobs.py"))
# What runs a trainer's job on CPU.
LAUNCHERS = {
    "megatron": ["-m", "examples.megatron.on_cpu", "-m", "megatron_plugin"],
    "bridge": ["-m", "examples.bridge.on_cpu"],
    "switch": ["-m", "examples.megatron.on_cpu"],
    "nemo2": ["-m", "examples.nemo2.on_cpu"],
}


@contextlib.contextmanager
def bucket_behind_relay(directory: Path, slow: Path) -> Iterator[str]:
    """Yields the bucket's URL. Its requests are held back while the file `slow` exists."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MSC_"))]:
        del os.environ[name]
    with servers.minio(directory) as variables:
        os.environ |= variables
        port = int(variables["AWS_ENDPOINT_URL"].rpartition(":")[2])
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        arguments = listener, port, REQUEST_DELAY_S, slow.exists
        threading.Thread(target=delay.serve, args=arguments, daemon=True).start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield f"s3://{servers.BUCKET}"


def measure(trainer: str, place: str, scratch: Path, ranks: int) -> Iterator[tuple[str, list[float]]]:
    """Yield each way of saving with its medians: the stall and the time to finish, fast and then slow."""
    command = [*run_on_cpu.torchrun(ranks)[:-1], *LAUNCHERS[trainer], JOBS, trainer, place, str(scratch)]
    variables = {"FAST_CKPT": "1"} if trainer == "switch" else {"FAST_CKPT_KEEP": "2"}
    environment = run_on_cpu.ENVIRONMENT | os.environ | variables
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if job.returncode:
        raise SystemExit(job.stdout[-2000:] + job.stderr[-6000:])
    if "fast-ckpt: saved step" not in job.stdout or ", stock\n" in job.stdout:
        raise SystemExit(f"our writer did not run:\n{job.stdout[-2000:]}")
    per_rank = [json.loads((scratch / f"seconds.{rank}").read_text()) for rank in range(ranks)]
    for name in per_rank[0]:
        saves = list(zip(*(rank[name] for rank in per_rank), strict=True))
        yield (
            name,
            [
                statistics.median(
                    max(rank[key] for rank in save) for save in saves if save[0]["slow"] is slow
                )
                for key in ("stall_s", "pending_s")
                for slow in (False, True)
            ],
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trainers", nargs="+", choices=LAUNCHERS, default=["megatron", "bridge", "switch"])
    parser.add_argument("--storages", nargs="+", choices=["disk", "bucket"], default=["disk", "bucket"])
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    jobs = [(t, s) for s in options.storages for t in options.trainers if (t, s) != ("nemo2", "bucket")]
    has_bucket = any(storage == "bucket" for _, storage in jobs)
    options.directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.directory.resolve())))
        places = {"disk": str(scratch / "disk")}
        if has_bucket:
            places["bucket"] = stack.enter_context(bucket_behind_relay(scratch, scratch / "slow"))
        print("| Async save | Storage | Stall | with the delay | Added | Until finalized | with the delay |")
        print("|---|---|---|---|---|---|---|", flush=True)
        for trainer, storage in jobs:
            rows = measure(trainer, f"{places[storage]}/{trainer}", scratch, options.ranks)
            for name, (fast, slow, ended, ended_slow) in rows:
                stalls = f"{fast:.3f} | {slow:.3f} | {slow - fast:+.3f}"
                print(f"| {name} | {storage} | {stalls} | {ended:.1f} | {ended_slow:.1f} |", flush=True)


if __name__ == "__main__":
    main()
