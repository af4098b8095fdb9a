"""Has a release write its files. Run it in that release's checkout, with only that on PYTHONPATH:

    python NEWER_CHECKOUT/tests/released/write.py OUTPUT megatron local bucket    # needs megatron.training
    python NEWER_CHECKOUT/tests/released/write.py OUTPUT nemo3 dcp tuned          # needs NeMo 3

The files name the directory that they were written in and the host, so both are made up.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from jobs import SMALL, with_local_tier

from tests.support import buckets
from tests.support.nodes import become_node

HOME = Path("/tmp/job")
SAVE_WITH_DCP = """
import torch, torch.distributed.checkpoint as dcp
for step in (10, 20):
    weights = {"weight": torch.arange(12.0).view(3, 4) * step, "bias": torch.full((3,), step).bfloat16()}
    dcp.save({"model": weights, "step": step}, checkpoint_id=f"checkpoints/step-{step}")
"""


def pretraining():
    from tests.support.pretrain import Pretrain

    return contextlib.closing(Pretrain())


def megatron():
    """Steps 2, 4 and 6, and a step 5 that was abandoned by a rollback to 4."""
    with pretraining() as pretrain:
        for stop in ("--exit-interval 5", "--ckpt-step 4 --exit-interval 6"):
            pretrain(HOME, f"{SMALL} --fast-ckpt --async-save {stop}").succeeded()
    return ["checkpoints"]


def local():
    """Killed after the local step 5."""
    arguments, nodes = with_local_tier(HOME)
    with pretraining() as pretrain:
        assert pretrain(HOME, arguments, nodes=nodes, kill_at_step=6).statuses == [-9, -9]
    return ["checkpoints", "disks"]


def bucket():
    """Every object of a run with steps 2 and 4."""
    with buckets.minio(HOME / "server") as endpoint, pretraining() as pretrain:
        place = buckets.Bucket(endpoint, "bucket")
        arguments = f"{SMALL} --fast-ckpt --save {place.url}/run --load {place.url}/run --exit-interval 4"
        pretrain(HOME, arguments, variables=place.variables).succeeded()
        place.download("run", HOME / "checkpoints")
    return ["checkpoints"]


def nemo3():
    """The example after 5 steps."""
    from tests.nemo_plugin.runs import Runner

    with contextlib.closing(Runner("tests.nemo_plugin.nemo3_jobs")) as nemo:
        checkpoints = nemo(HOME).succeeded().checkpoints
    (checkpoints / "tiny.nemo").unlink()  # NeMo itself writes it.
    return [checkpoints.relative_to(HOME)]


def dcp():
    """Steps 10 and 20 of a script that never names the plugin."""
    command = [sys.executable, "-c", SAVE_WITH_DCP]
    subprocess.run(command, cwd=HOME, env=os.environ | {"FAST_CKPT": "1"}, check=True)
    return ["checkpoints"]


def write_tuned(output):
    """A real search may well choose `auto` for everything, so this gives `tune`'s writer a choice."""
    from megatron_plugin.cli import tune

    choice = tune.Settings("buffered", writers=8, block_size=2 << 20, files_per_rank=2)
    for name in ("tuned.yaml", "tuned.json"):
        content = tune._content(choice, "fast-ckpt tune --ranks 1", as_json=name.endswith(".json"))
        (output / name).write_bytes(content)


def write_archive(job, output):
    HOME.mkdir()
    try:
        directories = job()
        with tarfile.open(output / f"{job.__name__}.tar.xz", "w:xz", preset=9) as archive:
            for directory in directories:
                archive.add(HOME / directory, directory)
    finally:
        shutil.rmtree(HOME)


def main(output, *names):
    become_node("/tmp/host", "/tmp/host")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
    import megatron_plugin

    assert Path(megatron_plugin.__file__).parents[1] == Path.cwd(), megatron_plugin.__file__
    jobs = {job.__name__: job for job in (megatron, local, bucket, nemo3, dcp)}
    for name in names:
        if name == "tuned":
            write_tuned(Path(output))
        else:
            write_archive(jobs[name], Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
