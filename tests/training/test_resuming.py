"""Resuming with the flag: a verified load, and falling back when the newest checkpoint is damaged."""

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest
from torch.distributed.checkpoint import FileSystemReader

from tests.support.pretrain import STATE_TRACKER, TEXT_TRACKER, Pretrain, Run, trackers_in
from tests.training.conftest import DATA_PARALLEL

pytestmark = pytest.mark.training

TENSOR = "embedding.word_embeddings.weight"
Resume = Callable[..., Run]


@pytest.fixture
def saved(fast_run: Run, tmp_path: Path) -> Path:
    """A run that was killed after step 6, for a test to damage."""
    saved = shutil.copytree(fast_run.checkpoints, tmp_path / "saved")
    shutil.rmtree(saved / "iter_0000007")
    (saved / TEXT_TRACKER).write_text("6")
    if (saved / STATE_TRACKER).exists():
        shutil.copy(saved / "iter_0000006" / "train_state.pt", saved / STATE_TRACKER)
    return saved


@pytest.fixture
def resume(pretrain: Pretrain, saved: Path, tmp_path: Path) -> Resume:
    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}

    def resume(arguments: str = "") -> Run:
        before = contents()
        run = pretrain(tmp_path / "resumed", f"{DATA_PARALLEL} --fast-ckpt --load {saved} {arguments}")
        assert contents() == before, "resuming changed or deleted files"
        return run

    return resume


def flip_a_weight(checkpoint: Path) -> None:
    extents = FileSystemReader(checkpoint).read_metadata().storage_data
    extent = next(extent for index, extent in extents.items() if index.fqn == TENSOR)
    content = bytearray((checkpoint / extent.relative_path).read_bytes())
    content[extent.offset + extent.length // 2] ^= 1
    (checkpoint / extent.relative_path).write_bytes(content)


def assert_fell_back(run: Run, original: Run, *, to: int, because: str) -> None:
    assert run.succeeded().losses == {step: original.losses[step] for step in range(to + 1, 8)}
    said = " ".join(f"{alert.title} {alert.text}" for alert in run.wandb.alerts)
    for place in (said, run.output, str(run.log("alert"))):
        assert because in place and f"iter_{to:07d}" in place


def assert_refused(run: Run, *words: str) -> None:
    assert all(status > 0 for status in run.statuses), run.output
    for output in run.outputs:
        assert all(word in output for word in words), output
    assert "lm loss" not in run.output


def test_a_load_is_exact_and_logged(resume: Resume, fast_run: Run) -> None:
    run = resume().succeeded()
    assert run.losses == {7: fast_run.losses[7]}
    (row,) = run.wandb.rows("ckpt/load_s")
    assert row["ckpt/step"] == 6
    assert min(row["ckpt/load_s"], row["ckpt/load_bytes"], row["ckpt/load_throughput_gb_s"]) > 0
    assert [line["step"] for line in run.log("load")] == [6]
    assert run.wandb.alerts == []


def test_a_checkpoint_that_stock_wrote_loads(pretrain: Pretrain, stock_run: Run, tmp_path: Path) -> None:
    arguments = f"{DATA_PARALLEL} --fast-ckpt --load {stock_run.checkpoints} --ckpt-step 3"
    run = pretrain(tmp_path, f"{arguments} --ckpt-fully-parallel-load").succeeded()
    assert run.losses == {step: stock_run.losses[step] for step in (4, 5, 6, 7)}
    assert [line["step"] for line in run.log("load")] == [3]


@pytest.mark.parametrize("arguments", ["", "--ckpt-fully-parallel-load --use-checkpoint-args"])
def test_a_flipped_bit_costs_one_checkpoint(
    resume: Resume, saved: Path, fast_run: Run, arguments: str
) -> None:
    flip_a_weight(saved / "iter_0000006")
    assert_fell_back(resume(arguments), fast_run, to=3, because=TENSOR)


def test_a_run_that_fell_back_saves_over_the_damage(
    pretrain: Pretrain, saved: Path, fast_run: Run, tmp_path: Path
) -> None:
    checkpoint = saved / "iter_0000006"
    flip_a_weight(checkpoint)
    stale = set(checkpoint.glob("*.distcp"))
    arguments = f"{DATA_PARALLEL} --fast-ckpt --load {saved} --save {saved} --exit-interval 6"
    assert pretrain(tmp_path / "again", arguments).succeeded().saved_steps == [6]
    assert not stale & set(checkpoint.iterdir())
    repaired = pretrain.resume_with_stock(saved, tmp_path / "stock", 6, DATA_PARALLEL)
    assert repaired.losses == {7: fast_run.losses[7]}


def test_a_missing_directory_costs_one_checkpoint(resume: Resume, saved: Path, fast_run: Run) -> None:
    shutil.rmtree(saved / "iter_0000006")
    assert_fell_back(resume(), fast_run, to=3, because="iter_0000006")


def test_empty_trackers_cost_nothing(resume: Resume, saved: Path, fast_run: Run) -> None:
    for tracker in trackers_in(saved):
        tracker.write_bytes(b"")
    (saved / "iter_0000009").mkdir()  # A later save had only begun.
    assert_fell_back(resume(), fast_run, to=6, because="empty")


def test_a_text_tracker_edited_by_hand_is_read_as_meant(resume: Resume, saved: Path, fast_run: Run) -> None:
    (saved / STATE_TRACKER).unlink(missing_ok=True)
    (saved / TEXT_TRACKER).write_bytes(b"\xef\xbb\xbf 003 \r\n")
    assert resume().succeeded().losses == {step: fast_run.losses[step] for step in (4, 5, 6, 7)}


@pytest.mark.parametrize("arguments", ["--ckpt-step 6", "--fast-ckpt-fallback off"])
def test_damage_is_an_error_where_the_user_allows_no_other_checkpoint(
    resume: Resume, saved: Path, arguments: str
) -> None:
    flip_a_weight(saved / "iter_0000006")
    assert_refused(resume(arguments), "iter_0000006", TENSOR)


def test_no_whole_checkpoint_is_an_error_not_a_fresh_start(resume: Resume, saved: Path) -> None:
    flip_a_weight(saved / "iter_0000006")
    next((saved / "iter_0000003").glob("*.distcp")).write_bytes(b"")
    assert_refused(resume(), "iter_0000006", "iter_0000003")


def test_replicas_on_four_nodes_read_the_checkpoint_once(pretrain: Pretrain, tmp_path: Path) -> None:
    job = "--fast-ckpt --hidden-size 384 --global-batch-size 8 --train-iters 4"
    nodes = [(str(tmp_path / f"node{number}"), str(tmp_path / "disk")) for number in range(4)]
    first = pretrain(tmp_path / "first", job, nodes=nodes).succeeded()
    resuming = f"{job} --load {first.checkpoints} --ckpt-step 3 --save ''"
    run = pretrain(tmp_path / "resumed", resuming, nodes=nodes, count_reads=True).succeeded()
    assert run.losses == {4: first.losses[4]}
    size = sum(path.stat().st_size for path in first.checkpoint(3).iterdir())
    assert 0.95 * size < sum(event["nbytes"] for event in run.observed("read")) <= 1.1 * size
