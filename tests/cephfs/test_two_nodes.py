"""Megatron's real `pretrain()` on two nodes that share nothing but a CephFS. Run by `make test-cephfs`."""

import contextlib
import shlex
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from examples.measure.servers import cephfs
from megatron_plugin.cli import main
from tests.support import faults
from tests.support.pretrain import Pretrain, Run
from tests.training.conftest import ASYNC, DATA_PARALLEL

pytestmark = pytest.mark.training

JOB = f"{DATA_PARALLEL} --train-iters 16 --save-interval 2"
SWITCH = {"FAST_CKPT": "1", "FAST_CKPT_KEEP": "2"}


@pytest.fixture
def clients(tmp_path: Path) -> Iterator[list[Path]]:
    mounts = [tmp_path / "node-a", tmp_path / "node-b"]
    with cephfs(tmp_path / "ceph", mounts):
        yield mounts


@pytest.fixture
def pretrain() -> Iterator[Pretrain]:
    with contextlib.closing(Pretrain()) as pretrain:
        yield pretrain


def test_a_job_that_is_killed_twice_resumes_to_the_losses_of_an_unbroken_one(
    clients: list[Path], pretrain: Pretrain, tmp_path: Path
) -> None:
    shared = tmp_path / "shared"  # where each node sees its own client
    checkpoints = shlex.quote(str(shared / "checkpoints"))

    def train(name: str, nodes: list[Path], stuck_step: int = 0, kill_at_step: int | None = None) -> Run:
        return pretrain(
            tmp_path / name,
            f"{JOB} {ASYNC} --save {checkpoints} --load {checkpoints}",
            plugin=False,
            script=Path(__file__).with_name("with_a_stuck_save.py"),
            variables=SWITCH | {"STUCK_STEP": str(stuck_step)},
            nodes=[(str(client), str(shared)) for client in nodes],
            kill_at_step=kill_at_step,
        )

    assert shutil.disk_usage(clients[0]).total == 0
    unbroken = pretrain(tmp_path / "stock", JOB, plugin=False, hide_plugin=True).succeeded()
    stored, resumed_steps = Run(clients[0], [], []), [0]

    # Each kill comes in the middle of a save. Rank 0 changes nodes at each restart.
    for name, nodes, step in (("first", clients, 6), ("second", clients[::-1], 12)):
        killed = train(name, nodes, stuck_step=step, kill_at_step=step + 1 - resumed_steps[-1])
        assert killed.statuses == [-signal.SIGKILL] * 2, killed.output[-5000:]
        assert resumed_steps[-1] < stored.tracked_step < stored.steps_on_disk[-1] == step
        resumed_steps.append(stored.tracked_step)
    last = train("third", clients).succeeded()

    assert [load["step"] for load in stored.log("load")] == resumed_steps[1:]
    assert last.losses == {step: loss for step, loss in unbroken.losses.items() if step > resumed_steps[-1]}
    assert all(save["asynchronous"] for save in stored.log("save"))
    assert not [alert for alert in stored.log("alert") if "Room for" in alert["title"]]
    for client in clients:
        seen = Run(client, [], [])
        assert (seen.steps_on_disk, seen.tracked_step) == ([14, 16], 16)
        faults.assert_our_writer_ran(seen.checkpoint(16))
        assert main(["verify", str(seen.checkpoints)]) == 0

    with_stock = pretrain.resume_with_stock(clients[1] / "checkpoints", tmp_path / "with-stock", 14, JOB)
    assert with_stock.losses == {step: unbroken.losses[step] for step in (15, 16)}
