"""What would be slow only with many ranks, or with a GPU."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.pretrain import Pretrain, Run
from tests.training.conftest import ASYNC, DATA_PARALLEL

pytestmark = pytest.mark.training

RESUME = f"{DATA_PARALLEL} --use-checkpoint-args"


def looked_up_by_second_rank(run: Run, *calls: str, only_early: bool = False) -> list[str]:
    """`only_early`: while it has no process group, through which to ask the first."""
    events = [event for event in run.observed(*calls) if event["rank"] == 1 and event["early"] >= only_early]
    paths = [event["path"] for event in events if event["path"].startswith(str(run.checkpoints))]
    return [os.path.relpath(path, run.checkpoints) for path in paths]


def test_only_the_first_rank_examines_the_files_of_a_resume(
    pretrain: Pretrain, fast_run: Run, tmp_path: Path
) -> None:
    shutil.copytree(fast_run.checkpoints, tmp_path / "checkpoints")
    run = pretrain(tmp_path, f"{RESUME} --fast-ckpt", trace_lookups=True).succeeded()
    assert run.log("load")[-1]["step"] == 7
    stats = looked_up_by_second_rank(run, "stat", "lstat")
    assert stats and [path for path in stats if not path.startswith("iter_0000007") and "iter_" in path] == []
    early = looked_up_by_second_rank(run, "stat", "lstat", only_early=True)
    assert early and len({path for path in early if path.endswith(".distcp")}) <= 1  # it holds the arguments
    # Megatron itself lists the checkpoint to tell its format, each time it reads from it.
    listings = looked_up_by_second_rank(run, "listdir", "scandir")
    assert set(listings) == {"iter_0000007"} and len(listings) <= 3


def test_the_arguments_come_from_an_older_checkpoint_if_the_newest_is_unreadable(
    pretrain: Pretrain, fast_run: Run, tmp_path: Path
) -> None:
    shutil.copytree(fast_run.checkpoints, tmp_path / "checkpoints")
    (tmp_path / "checkpoints/iter_0000007/.metadata").write_bytes(b"")
    run = pretrain(tmp_path, f"{RESUME} --fast-ckpt").succeeded()
    assert run.losses == {7: fast_run.losses[7]}
    assert all("Checkpoint not found to provide arguments" not in output for output in run.outputs)


@pytest.mark.parametrize("mode", ["", ASYNC], ids=["sync", "async"])
def test_memory_is_pinned_before_the_first_step(pretrain: Pretrain, tmp_path: Path, mode: str) -> None:
    run = pretrain(tmp_path, f"{DATA_PARALLEL} --fast-ckpt --train-iters 3 {mode}", trace_pinning=True)
    assert run.succeeded().saved_steps == [3]
    for rank in (0, 1):
        events = [event["kind"] for event in run.observed("pin", "step") if event["rank"] == rank]
        assert events == ["pin", "step", "step", "step"]
