"""What is particular to torchtitan's manager under the switch. tests/adapters has what all trainers share.

A run has nine steps, and saves every second one. Stock's unbroken run is the oracle.
"""

import contextlib
import functools
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch.distributed.checkpoint as dcp

from tests.nemo_plugin.runs import Run, Runner
from tests.support.faults import assert_our_writer_ran, flip_bit, ranks_with_our_files

pytestmark = pytest.mark.clients

STEPS = 9
PINNED = "async_with_pinned_mem"
Train = Callable[..., Run]


@pytest.fixture(scope="module")
def stock() -> Iterator[Train]:
    """Its processes can't import the plugin."""
    with contextlib.closing(Runner("tests.clients.torchtitan_jobs")) as runner:
        yield functools.partial(runner, ranks=2, plugin=False, steps=STEPS, interval=2, keep_latest_k=0)


@pytest.fixture(scope="module")
def ours(stock: Train) -> Train:
    def train(home: Path, settings: dict[str, Any] | None = None, **options: Any) -> Run:
        (home / "checkpoints/fast_ckpt_log.jsonl").unlink(missing_ok=True)
        variables = {f"FAST_CKPT_{name.upper()}": str(value) for name, value in (settings or {}).items()}
        return stock(home, variables={"FAST_CKPT": "1"} | variables, **options)

    return train


@pytest.fixture(scope="module")
def unbroken(stock: Train, tmp_path_factory: pytest.TempPathFactory) -> Run:
    run = stock(tmp_path_factory.mktemp("stock"))
    assert len(set(losses(run)[0].values())) == STEPS, "equal losses would hide a wrong resume"
    return run


@pytest.fixture(scope="module")
def original(ours: Train, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return ours(tmp_path_factory.mktemp("original"), until=6).succeeded()


@pytest.fixture
def saved(original: Run, tmp_path: Path) -> Path:
    """The home of a run with the steps 2, 4 and 6."""
    return original.copy_to(tmp_path / "saved").directory


def losses(run: Run) -> list[dict[int, float]]:
    return [seen["losses"] for seen in run.succeeded().seen]


def assert_resumed(run: Run, step: int, unbroken: Run) -> None:
    assert losses(run) == [{n: loss for n, loss in rank.items() if n > step} for rank in losses(unbroken)]


def logged(run: Run, event: str) -> list[int]:
    return [record["step"] for record in run.log(event)]


def checkpoint(home: Path, step: int) -> Path:
    return home / f"checkpoints/step-{step}"


def steps_in(home: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in home.glob("checkpoints/step-*"))


def files_in(directory: Path) -> dict[Path, bytes | bool]:
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def flip_a_bit(home: Path, step: int) -> str:
    """Damages a weight of the last rank, so that the first loads all of its own. Returns the file's name."""
    places = dcp.FileSystemReader(checkpoint(home, step)).read_metadata().storage_data
    place = next(place for index, place in places.items() if index.fqn == "0.weight" and any(index.offset))
    flip_bit(checkpoint(home, step) / place.relative_path, place.offset + place.length // 2)
    return f"step-{step}/{place.relative_path}"


def local_tier(directory: Path) -> dict[str, Any]:
    """The options of a job on the two nodes `a` and `b`, whose disks are in `directory`."""
    local = str(directory / "local")
    return {
        "settings": {"local_dir": local, "local_interval": 1},
        "nodes": [(str(directory / name), local) for name in "ab"],
    }


def test_an_async_job_falls_back_and_saves_over_the_damage(ours: Train, saved: Path, unbroken: Run) -> None:
    file = flip_a_bit(saved, 6)
    assert_resumed(run := ours(saved, async_mode="async"), 4, unbroken)
    (text,) = [alert["text"] for alert in run.log("alert") if alert["title"].startswith("Fell back")]
    assert file in text and "move step-6 away" in text
    assert (logged(run, "load"), logged(run, "save")) == ([4], [6, 8, 9])
    assert not (saved / "checkpoints" / file).exists()


def test_a_fallback_to_the_seed_keeps_nothing_of_the_failed_load(
    ours: Train, tmp_path: Path, unbroken: Run
) -> None:
    ours(tmp_path, makes_seed=True, until=2).succeeded()
    flip_a_bit(tmp_path, 2)
    assert_resumed(run := ours(tmp_path), 0, unbroken)
    assert logged(run, "load") == [0]


def test_a_named_step_that_is_missing_is_torchtitans_own_error(ours: Train, saved: Path) -> None:
    errors = ours(saved, load_step=3).errors
    assert all(error.startswith("FileNotFoundError: checkpointer.load_step=3") for error in errors)


def test_a_damaged_initial_checkpoint_is_not_swapped_for_its_neighbour(
    ours: Train, saved: Path, tmp_path: Path
) -> None:
    file = flip_a_bit(saved, 6)
    run = ours(tmp_path / "tuned", initial_load_path=str(checkpoint(saved, 6)))
    assert all(file in error for error in run.errors)


def test_a_restart_after_a_rollback_does_not_take_the_highest_step(
    ours: Train, saved: Path, unbroken: Run
) -> None:
    ours(saved, load_step=2, interval=3, until=3).succeeded()
    assert steps_in(saved) == [2, 3, 4, 6]
    assert_resumed(ours(saved), 3, unbroken)


@pytest.mark.parametrize(("async_mode", "lost_node"), [("disabled", None), ("async", "b")])
def test_killed_between_shared_saves_it_resumes_from_the_local_tier(
    ours: Train, tmp_path: Path, unbroken: Run, async_mode: str, lost_node: str | None
) -> None:
    home, options = tmp_path / "run", local_tier(tmp_path) | {"interval": 4, "async_mode": async_mode}
    assert ours(home, killed_after=6, **options).statuses == [-signal.SIGKILL] * 2
    assert steps_in(home) == [4]
    if lost_node:
        shutil.rmtree(tmp_path / lost_node)
    assert_resumed(run := ours(home, **options), 6, unbroken)
    assert [(load["step"], load["tier"]) for load in run.log("load")] == [(6, "local")]
    assert (logged(run, "local_save"), logged(run, "save")) == ([7], [8, 9])


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_keep_latest_k_deletes_nothing_for_a_save_that_is_killed(
    ours: Train, saved: Path, unbroken: Run, async_mode: str
) -> None:
    options = {"keep_latest_k": 2, "async_mode": async_mode}
    assert -signal.SIGKILL in ours(saved, killed_in_save=8, **options).statuses
    flip_a_bit(saved, 6)  # torchtitan alone would have left only this one.
    assert_resumed(ours(saved, **options), 4, unbroken)
    assert steps_in(saved) == [8, 9]


def test_keep_latest_k_neither_counts_nor_deletes_a_damaged_step(ours: Train, saved: Path) -> None:
    flip_a_bit(saved, 6)
    ours(saved, keep_latest_k=2, interval=7, until=7).succeeded()
    assert steps_in(saved) == [4, 6, 7]


def test_keep_latest_k_deletes_stocks_steps_but_not_the_exempt(
    ours: Train, unbroken: Run, tmp_path: Path
) -> None:
    unbroken.copy_to(tmp_path)
    for step in (8, 9):
        shutil.rmtree(checkpoint(tmp_path, step))
    assert_resumed(ours(tmp_path, keep_latest_k=2, exempt=4), 6, unbroken)
    assert steps_in(tmp_path) == [4, 8, 9]


def test_a_last_step_of_weights_is_not_all_that_keep_leaves_and_is_no_damage(
    ours: Train, stock: Train, saved: Path
) -> None:
    ours(saved, {"keep": 1}, export_dtype="bfloat16").succeeded()
    assert steps_in(saved) == [8, 9]
    assert_our_writer_ran(checkpoint(saved, 9))
    for error in (*ours(saved).errors, *stock(saved).errors):
        assert "Missing key" in error and "amage" not in error
    assert not (saved / "checkpoints/fast_ckpt_log.jsonl").exists(), "nothing was loaded, and no alert given"


def test_a_hugging_face_export_is_timed_and_is_never_resumed_or_deleted(
    ours: Train, saved: Path, unbroken: Run
) -> None:
    assert logged(ours(saved, steps=7, last_save_in_hf=True).succeeded(), "save") == [7]
    export = files_in(checkpoint(saved, 7))
    assert any(path.suffix == ".safetensors" for path in export)
    assert_resumed(ours(saved, keep_latest_k=2), 6, unbroken)
    assert steps_in(saved) == [7, 8, 9] and files_in(checkpoint(saved, 7)) == export


@pytest.mark.parametrize("in_hf", [False, True], ids=["dcp", "hugging face"])
def test_an_initial_load_takes_the_saved_weights(
    ours: Train, stock: Train, saved: Path, unbroken: Run, tmp_path: Path, in_hf: bool
) -> None:
    if in_hf:
        stock(saved, steps=7, last_save_in_hf=True).succeeded()
    options = {"initial_load_path": str(checkpoint(saved, 6 + in_hf)), "initial_load_in_hf": in_hf}
    tuned = ours(tmp_path / "ours", {"check_resume": "on"}, **options)
    assert losses(tuned) == losses(stock(tmp_path / "stock", **options)) != losses(unbroken)
    if in_hf:
        assert "".join(tuned.outputs).count("check_resume=on does nothing") == 1
    else:
        (check,) = tuned.log("resume_check")
        assert check["resume_mismatches"] == 0 and "Not loaded, as asked: " in check["notes"]
        assert "optimizer" in check["notes"]


def test_check_resume_finds_nothing_at_another_number_of_ranks(ours: Train, saved: Path) -> None:
    options = {"ranks": 3, "exclude_from_loading": ["dataloader"], "until": 7}
    checked = ours(saved, {"check_resume": "on"}, **options).succeeded()
    (check,) = checked.log("resume_check")
    assert (check["resume_mismatches"], check["notes"]) == (0, "Not loaded, as asked: dataloader.")
    assert check["bytes_read"] > 0 and losses(checked) == losses(ours(saved, **options))


def test_what_is_excluded_from_loading_stays_as_under_stock(
    ours: Train, stock: Train, saved: Path, unbroken: Run
) -> None:
    options = {"exclude_from_loading": ["dataloader"], "load_only": True}
    resumed = losses(ours(saved, **options))
    assert resumed == losses(stock(saved, **options)) and resumed[0][7] != losses(unbroken)[0][7]


def test_a_job_that_only_loads_falls_back_and_changes_nothing(
    ours: Train, saved: Path, unbroken: Run, tmp_path: Path
) -> None:
    flip_a_bit(saved, 6)
    before = files_in(saved / "checkpoints")
    assert_resumed(ours(saved, load_only=True, keep_latest_k=2, **local_tier(tmp_path)), 4, unbroken)
    assert files_in(saved / "checkpoints") == before and not files_in(tmp_path / "a")


def test_torchtitans_own_stager_and_process_save_through_our_writer(
    ours: Train, stock: Train, unbroken: Run, tmp_path: Path
) -> None:
    home = tmp_path / "run"
    run = ours(home, until=6, async_mode=PINNED, keep_latest_k=2, **local_tier(tmp_path)).succeeded()
    assert [(save["step"], save["asynchronous"]) for save in run.log("save")] == [
        (2, True),
        (4, True),
        (6, True),
    ]
    assert logged(run, "local_save") and steps_in(home) == [4, 6]
    assert ranks_with_our_files(checkpoint(home, 6)) == {0, 1}
    assert_resumed(stock(home), 6, unbroken)


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_a_failed_save_raises_on_every_rank_and_deletes_nothing(
    ours: Train, saved: Path, async_mode: str
) -> None:
    run = ours(saved, async_mode=async_mode, keep_latest_k=2, faults={"disk_full_at": "step-8", "on_rank": 1})
    assert all("rank 1" in error and "ENOSPC" in error for error in run.errors)
    assert sorted(path.parent.name for path in saved.rglob(".metadata")) == ["step-2", "step-4", "step-6"]


def test_with_the_stock_backend_saves_are_torchs_and_keep_latest_k_works(ours: Train, tmp_path: Path) -> None:
    run = ours(tmp_path, {"backend": "stock"}, async_mode="async", keep_latest_k=2).succeeded()
    assert logged(run, "save") == [2, 4, 6, 8, 9] and steps_in(tmp_path) == [8, 9]
    assert not ranks_with_our_files(checkpoint(tmp_path, 8))


def test_a_subclass_with_its_own_save_is_left_to_torchtitan_with_one_warning(
    ours: Train, saved: Path, unbroken: Run
) -> None:
    assert_resumed(run := ours(saved, subclass=True, keep_latest_k=2), 6, unbroken)
    assert "".join(run.outputs).count("which overrides _save") == 1
    assert logged(run, "save") == [8, 9] and steps_in(saved) == [8, 9]


def test_a_url_that_has_no_store_is_left_to_torchtitan(ours: Train, unbroken: Run, tmp_path: Path) -> None:
    settings = {"keep": 1, "local_dir": tmp_path / "local"}
    run = ours(tmp_path, settings, folder=f"local://{tmp_path}/checkpoints", keep_latest_k=3)
    assert_resumed(run, 0, unbroken)
    assert "".join(run.outputs).count("left to the framework's own code") == 1
    assert steps_in(tmp_path) == [6, 8, 9]
