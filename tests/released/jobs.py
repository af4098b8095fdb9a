"""The jobs that each release ran for its archives, and that today's code goes on with."""

import shutil
from pathlib import Path

RELEASES = D3BF2A7, R22FCC50 = [Path(__file__).parent / commit for commit in ("d3bf2a7", "22fcc50")]
SMALL = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --save-interval 2"
NODES = ("a", "b")


def with_local_tier(home):
    """The arguments and the `nodes` of a job that saves to shared storage at step 3, and to `NODES`."""
    tier = f"--fast-ckpt --fast-ckpt-local-dir {home / 'local'} --fast-ckpt-local-interval 1"
    nodes = [(str(home / "disks" / name), str(home / "local")) for name in NODES]
    return f"{SMALL} --save-interval 3 {tier}", nodes


def unpack(release, run, directory):
    """Returns the directory that holds the run's checkpoints."""
    shutil.unpack_archive(release / f"{run}.tar.xz", directory)
    (checkpoints,) = directory.rglob("checkpoints")
    return checkpoints
