"""Trains on three nodes, kills the job, wipes one node's disk, and resumes from the other two.

The nodes are namespaces of this machine, each with its own host name, disk and torchrun. Needs
megatron-core 0.17 or later, and `unshare` with user namespaces.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import run_on_cpu

NODES = ("node-a", "node-b", "node-c")
KILL_AFTER_STEP = 26
TIME_LIMIT_S = 600
JOB = """
    --bf16 --use-distributed-optimizer --global-batch-size 6 --train-iters 39 --save-interval 20
    --fast-ckpt --async-save --fast-ckpt-local-interval 2
"""
# Runs in the output directory, where each node sees its own disk as `local`.
BECOME_NODE = 'hostname "$0" && mount --bind "disks/$0" local && mount --bind hosts /etc/hosts && exec "$@"'


def logged(output: Path, event: str) -> list[dict[str, Any]]:
    path = output / "checkpoints" / "fast_ckpt_log.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be unfinished
    return [record for record in map(json.loads, lines) if record["event"] == event]


def newest_step(output: Path, event: str) -> int:
    return max((record["step"] for record in logged(output, event)), default=0)


def start_node(output: Path, name: str, port: int) -> subprocess.Popen[bytes]:
    (output / "disks" / name).mkdir(parents=True, exist_ok=True)
    place = f"--nnodes {len(NODES)} --node-rank {NODES.index(name)} --master-port {port}"
    command = [
        *("unshare", "-Urmu", "sh", "-c", BECOME_NODE, name),
        *(sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *place.split()),
        *(run_on_cpu.HERE / "on_cpu.py", "-m", "megatron_plugin", run_on_cpu.pretrain_script()),
        *run_on_cpu.pretrain_arguments(output),
        *shlex.split(JOB),
        f"--fast-ckpt-local-dir={output / 'local'}",
    ]
    with open(output / f"{name}.log", "ab") as log:
        variables = os.environ | run_on_cpu.ENVIRONMENT
        return subprocess.Popen(command, cwd=output, env=variables, stdout=log, stderr=log)


def kill(nodes: list[subprocess.Popen[bytes]]) -> None:
    """With their ranks, which torchrun puts into sessions of their own."""
    running = [psutil.Process(node.pid) for node in nodes if node.poll() is None]
    for process in [*running, *(child for node in running for child in node.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for node in nodes:
        node.wait()


def train(output: Path, kill_when: Callable[[], bool] = lambda: False) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    nodes, deadline = [start_node(output, name, port) for name in NODES], time.monotonic() + TIME_LIMIT_S
    try:
        while not kill_when() and (statuses := [node.poll() for node in nodes]) != [0] * len(nodes):
            if any(statuses) or time.monotonic() > deadline:
                sys.exit(f"The job failed or hung. Its output is in {output}/node-*.log.")
            time.sleep(0.02)
    finally:
        kill(nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="gets a directory per run")
    parser.add_argument("--lose", choices=NODES, default=NODES[0], help="default: %(default)s, with rank 0")
    options = parser.parse_args()
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urmu", "true"]).returncode:
        sys.exit("The nodes need `unshare -Urmu`: install util-linux, and allow user namespaces.")
    options.output.mkdir(parents=True, exist_ok=True)
    output = Path(tempfile.mkdtemp(prefix="nodes-", dir=options.output)).resolve()
    (output / "local").mkdir()
    (output / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")

    print(f"Training a GPT with Megatron's pretrain() on {', '.join(NODES)} ...", flush=True)
    train(output, kill_when=lambda: newest_step(output, "local_save") >= KILL_AFTER_STEP)
    if not (saves := logged(output, "local_save")):
        sys.exit(f"No local save was logged. The job's output is in {output}/node-*.log.")
    last, shared = saves[-1], newest_step(output, "save")
    print(f"  {len(saves)} local saves; the last, of step {last['step']}, is on {last['copies'] + 1} nodes.")
    print(f"  Shared storage has step {shared}.")

    shutil.rmtree(output / "disks" / options.lose)
    print(f"Killed the job, and wiped the disk of {options.lose}.")
    print("Running the same command again ...", flush=True)
    train(output)
    for alert in logged(output, "alert"):
        print(f"  {alert['title']}: {alert['text']}")
    loads = logged(output, "load")
    if not loads or (load := loads[-1])["tier"] != "local":
        sys.exit(f"It did not resume from the local tier. The job's output is in {output}/node-*.log.")
    print(f"  Resumed from step {load['step']} of the local tier: {load['load_steps_spared']} steps spared.")
    print(f"  Trained on to step {newest_step(output, 'save')}.")
    print(f"\nFor the figures: {Path(sys.executable).with_name('fast-ckpt')} report {output}")


if __name__ == "__main__":
    main()
