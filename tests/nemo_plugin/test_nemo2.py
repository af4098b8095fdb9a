"""NeMo 2's real `llm.train` with `MegatronStrategy`."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import (
    Run,
    Runner,
    assert_logged,
    assert_same_weights,
    host_rows,
    ranks_with_our_files,
)
from tests.nemo_plugin.twins import assert_written, differences, inodes, twins

pytestmark = pytest.mark.nemo2

OURS = {"direct", "buffered"}
STEPS = [2, 2, 4, 4, 5]  # top-k and `-last` of each validation, and the save after `on_train_end`
FELL_BACK = "Fell back to the newest whole checkpoint"
SYNC = {"ckpt_async_save": False}
STOCK_RESUME = {"plugin": False, "wandb": False, "saves": False} | SYNC
TP2 = {"ranks": 2, "tensor_model_parallel_size": 2}
CASES = {
    "sync": SYNC | {"faults": {"delay_s": 0.2}},
    # The write goes on only once training has reached step 4, so a poll that waited for it would fail.
    "async": {"faults": {"hold": "step=1-last"}},
    "sync tp2": SYNC | TP2,
    "async tp2": TP2,
}


@pytest.fixture(scope="module")
def nemo() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.nemo2_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def stock(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> dict[int, Run]:
    """Uninterrupted runs without the plugin, by their number of ranks."""
    return {
        ranks: nemo(tmp_path_factory.mktemp("stock"), plugin=False, steps=7, **SYNC, **options).succeeded()
        for ranks, options in ((1, {}), (2, TP2))
    }


@pytest.fixture(scope="module")
def runs(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Run]:
    return {
        case: nemo(tmp_path_factory.mktemp("fast"), **options).succeeded() for case, options in CASES.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_our_writer_saves_and_every_save_is_logged(
    runs: dict[str, Run], stock: dict[int, Run], case: str
) -> None:
    run, ranks = runs[case], len(runs[case].seen)
    assert_logged(run, STEPS)
    for save in run.log("save"):
        assert save["backend"] in OURS and save["asynchronous"] == case.startswith("async")
        assert save["write_s"] >= 0.2 or case != "sync" or not save["bytes"]
    assert [ranks_with_our_files(run.checkpoints / name / "weights") for name in run.names] == [
        {*range(ranks)}
    ] * 3
    for key, count in (("reduced_train_loss", 5), ("val_loss", 2)):
        assert host_rows(run, key) == host_rows(stock[ranks], key)[:count] and host_rows(run, key)


@pytest.mark.parametrize("case", CASES)
def test_stock_resumes_to_identical_weights(
    nemo: Runner, runs: dict[str, Run], stock: dict[int, Run], case: str, tmp_path: Path
) -> None:
    ranks = len(runs[case].seen)
    runs[case].copy_to(tmp_path)
    resumed = nemo(tmp_path, steps=7, **STOCK_RESUME, **TP2 if ranks == 2 else {})
    assert_same_weights(resumed, stock[ranks])
    assert resumed.seen[0]["first_step"] == 5


def test_check_resume_finds_nothing_at_another_tensor_parallel_size(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    def resume(setting: str) -> Run:
        runs["sync"].copy_to(home := tmp_path / setting)
        options = {"settings": {"check_resume": setting}, "wandb": False, "saves": False}
        return nemo(home, steps=7, **options, **SYNC, **TP2).succeeded()

    (check,) = (checked := resume("on")).log("resume_check")
    assert (check["resume_mismatches"], check["notes"]) == (0, "") and check["bytes_read"] > 0, (
        checked.outputs[0]
    )
    assert_same_weights(checked, resume("off"))


def test_a_recipe_adds_it_and_the_context_has_no_trace(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    run = nemo(tmp_path, recipe=True, link=True, steps=4).succeeded()
    assert_logged(run, [2, 4])
    assert {save["backend"] for save in run.log("save")} == {"buffered"} and run.last.is_symlink()
    for checkpoint in (run.last, runs["sync"].last):
        context = (checkpoint / "context/io.json").read_text()
        assert "Trainer" in context and "nemo_plugin" not in context
    opened = nemo(tmp_path, "open_context", plugin=False, checkpoint=str(runs["sync"].last))
    assert opened.succeeded().seen == [{"layers": 2, "max_steps": 5}]


@pytest.mark.parametrize("parallel", [True, False])
def test_the_parallel_save_setting_is_kept(nemo: Runner, tmp_path: Path, parallel: bool) -> None:
    run = nemo(tmp_path, ranks=2, steps=2, wandb=False, ckpt_parallel_save=parallel).succeeded()
    sizes = [sum(p.stat().st_size for p in run.last.glob(f"weights/__{rank}_*")) for rank in range(2)]
    assert 0 in ranks_with_our_files(run.last / "weights")
    assert (sizes[1] > sizes[0] / 2) == parallel


@pytest.mark.parametrize("options", [SYNC, {}], ids=["sync", "async"])
def test_a_failed_save_stops_every_rank(nemo: Runner, tmp_path: Path, options: dict) -> None:
    run = nemo(tmp_path, steps=4, faults={"disk_full_at": "step=3-last", "on_rank": 1}, **TP2, **options)
    assert all(e.startswith("SaveError") and "rank 1" in e and "ENOSPC" in e for e in run.errors)
    (marker,) = run.checkpoints.glob("*step=3-last-unfinished")
    assert not Path(str(marker).removesuffix("-unfinished"), "weights/.metadata").exists()
    assert [row["step"] for row in run.rows("failed")] == [4]
    assert [alert.title for alert in run.wandb.alerts] == ["Checkpoint save failed"]

    resumed = nemo(tmp_path, steps=3, **STOCK_RESUME, **TP2)
    assert resumed.succeeded().seen[0]["first_step"] == 2


def test_peft_saves_through_our_writer_and_falls_back(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    base = str(runs["sync"].last)
    run = nemo(tmp_path, peft_on=base).succeeded()
    assert_logged(run, STEPS)
    assert ranks_with_our_files(run.last / "weights") == {0}
    assert (run.last / "weights/adapter_metadata.json").exists()
    assert all(save["asynchronous"] and save["backend"] in OURS for save in run.log("save"))
    assert [load["path"] for load in run.log("load")] == [base]

    flip_weight(run.last / "weights", "linear_qkv.bias")
    resumed = nemo(tmp_path, peft_on=base, wandb=False, ckpt_parallel_load=False)
    assert_same_weights(resumed, run)
    assert resumed.seen[0]["first_step"] == 4 and FELL_BACK in resumed.outputs[0]


def test_an_unknown_io_is_only_timed(nemo: Runner, tmp_path: Path) -> None:
    run = nemo(tmp_path, own_io=True, steps=2, **SYNC).succeeded()
    assert_logged(run, [2, 2])
    assert not ranks_with_our_files(run.last / "weights")
    assert run.outputs[0].count("with OwnIO is not a way of saving that fast-ckpt knows") == 1


@pytest.mark.parametrize("options", [SYNC, {"saves": False}], ids=["sync", "async and nothing shared"])
def test_it_recovers_from_a_lost_node(
    nemo: Runner, stock: dict[int, Run], tmp_path: Path, options: dict
) -> None:
    local = str(tmp_path / "local")
    options = (
        options | TP2 | {"settings": {"local_dir": local, "local_interval": 1}, "steps": 7, "wandb": False}
    )
    nodes = [(str(tmp_path / name), local) for name in "ab"]
    assert nemo(tmp_path / "job", nodes=nodes, killed_after=5, **options).statuses == [-9, -9]
    shutil.rmtree(tmp_path / "a")
    run = nemo(tmp_path / "job", nodes=nodes, **options)
    assert_same_weights(run, stock[2])
    (load,) = run.log("load")
    assert load["tier"] == "local" and run.seen[0]["first_step"] == load["step"] >= 4 + (
        "saves" not in options
    )


def test_a_local_step_that_is_the_last_still_leads_to_a_final_save(nemo: Runner, tmp_path: Path) -> None:
    settings = {"local_dir": str(tmp_path / "local"), "local_interval": 1}
    options = {"settings": settings, "wandb": False, **SYNC}
    assert nemo(tmp_path / "job", steps=5, killed_after=3, **options).statuses == [-9]
    run = nemo(tmp_path / "job", steps=3, **options).succeeded()
    assert run.log("save")[-1]["step"] == 3 and run.last.exists()
    assert "local step 3 leaves nothing to train" in run.log("alert")[0]["text"]


def test_a_fresh_start_takes_no_local_checkpoint(nemo: Runner, tmp_path: Path) -> None:
    settings = {"local_dir": str(tmp_path / "local"), "local_interval": 1}
    options = {"settings": settings, "steps": 2, "wandb": False, "saves": False, **SYNC}
    assert nemo(tmp_path / "job", **options).succeeded().log("local_save")
    assert nemo(tmp_path / "job", resumes=False, **options).succeeded().seen[0]["first_step"] == 0


def test_the_switch_attaches_the_callback(nemo: Runner, tmp_path: Path) -> None:
    run = nemo(tmp_path, plugin=False, steps=2, variables={"FAST_CKPT": "1"}).succeeded()
    assert_logged(run, [2, 2])
    assert ranks_with_our_files(run.last / "weights") == {0}
    assert "nemo_plugin" not in (run.last / "context/io.json").read_text()


def test_under_the_switch_a_job_that_cannot_have_the_tier_runs_without_it(
    nemo: Runner, tmp_path: Path
) -> None:
    variables = {"FAST_CKPT": "1", "FAST_CKPT_LOCAL_DIR": str(tmp_path / "local")}
    run = nemo(
        tmp_path, plugin=False, steps=1, own_io=True, saves=False, variables=variables, **SYNC
    ).succeeded()
    assert run.outputs[0].count("makes no local checkpoints") == 1


def test_the_example(nemo: Runner, tmp_path: Path) -> None:
    run = nemo(tmp_path, "script", arguments=["--async-save", "--steps=1"]).succeeded()
    assert_logged(run, [1])
    assert ranks_with_our_files(run.last / "weights") == {0}


def test_an_async_save_by_the_stock_backend_is_timed(nemo: Runner, tmp_path: Path) -> None:
    run = nemo(tmp_path, steps=1, variables={"FAST_CKPT_BACKEND": "stock"}).succeeded()
    assert_logged(run, [1])
    assert not ranks_with_our_files(run.last / "weights") and not list(run.checkpoints.glob("*-unfinished"))


def test_resume_from_stocks_files_falls_back(nemo: Runner, stock: dict[int, Run], tmp_path: Path) -> None:
    copy = stock[2].copy_to(tmp_path)
    damaged = copy.last
    flip_weight(damaged / "weights", "linear_fc1.weight")
    content = {path.name: path.read_bytes() for path in damaged.glob("weights/*")}

    run = nemo(tmp_path, steps=7, **TP2)
    assert_same_weights(run, stock[2])
    (alert,) = run.wandb.alerts
    assert alert.title == FELL_BACK and damaged.name in alert.text and "linear_fc1.weight" in alert.text
    (load,) = run.rows("load_s")
    assert 0 < load["step"] == run.seen[0]["first_step"] < 7 and load["load_s"] > 0 and load["load_bytes"] > 0
    kept = tmp_path / "gpt/checkpoints-damaged" / damaged.name
    assert {path.name: path.read_bytes() for path in kept.glob("weights/*")} == content
    assert ranks_with_our_files(run.last / "weights") == {0, 1}


def test_a_fallback_never_returns_to_what_a_rollback_left(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    copy, quiet = runs["sync"].copy_to(tmp_path), {"wandb": False, **SYNC}
    copy.last.rename(abandoned := copy.checkpoints / "kept")
    start = min(path for path in copy.checkpoints.glob("*step=1*"))
    nemo(tmp_path, steps=3, resume_from_path=str(start), **quiet).succeeded()
    flip_weight(copy.last / "weights", "linear_fc1.weight")
    run = nemo(tmp_path, steps=3, **quiet).succeeded()
    assert abandoned.exists() and run.seen[0]["first_step"] == 2
    assert set(run.seen[0]["alive"]) == {0}, "the failed load's tensors live on"


def test_a_run_that_saves_last_as_a_link_keeps_its_line(nemo: Runner, tmp_path: Path) -> None:
    options = {"link": True, "wandb": False, **SYNC}
    nemo(tmp_path, steps=2, **options).succeeded()
    flip_weight(nemo(tmp_path, steps=4, **options).succeeded().last / "weights", "linear_fc1.weight")
    assert nemo(tmp_path, steps=4, **options).succeeded().seen[0]["first_step"] == 2


def test_fine_tuning_never_starts_from_other_weights(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    base = runs["sync"].copy_to(tmp_path / "base").last
    flip_weight(base / "weights", "linear_fc1.weight")
    (error,) = nemo(tmp_path / "tuned", peft_on=str(base), wandb=False).errors
    assert error.startswith("DamagedCheckpointError") and "linear_fc1.weight" in error


@pytest.mark.parametrize("case", ["off", "named"])
def test_damage_without_a_fallback_is_an_error(
    nemo: Runner, runs: dict[str, Run], tmp_path: Path, case: str
) -> None:
    last = runs["sync"].copy_to(tmp_path).last
    (last / "weights/common.pt").write_bytes(b"")
    options = {"settings": {"fallback": False}} if case == "off" else {"resume_from_path": str(last)}
    run = nemo(tmp_path, steps=7, wandb=False, **options)
    assert run.errors[0].startswith("DamagedCheckpointError") and "common.pt" in run.errors[0]
    assert ("Fallback is off" if case == "off" else "by name") in run.errors[0]
    assert run.names == runs["sync"].names


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_written_once(runs: dict[str, Run], case: str) -> None:
    assert_written(runs[case], [True, False, True, False, True])


@pytest.mark.parametrize("deleted", [0, 1], ids=["top-k", "last"])
def test_stock_resumes_from_either_once_the_other_is_deleted(
    nemo: Runner, stock: dict[int, Run], tmp_path: Path, deleted: int
) -> None:
    """Top-k's write goes on only at step 4, so `-last` of step 2 waits for it in the background."""
    faults = {"hold": "step=1/", "on_rank": 1}
    run = nemo(tmp_path, steps=4, wandb=False, faults=faults, **TP2)
    assert_written(run, [True, False, True, False])
    pair = twins(run)
    assert inodes(pair[0]) == inodes(pair[1])
    small = [(path / "weights/common.pt").read_bytes() for path in pair]
    assert [pair[1].name.encode() in content for content in small] == [False, True], "each has its own state"
    shutil.rmtree(pair[deleted])
    resumed = nemo(tmp_path, steps=7, resume_from_path=str(pair[1 - deleted]), **STOCK_RESUME, **TP2)
    assert_same_weights(resumed, stock[2])
    assert resumed.seen[0]["first_step"] == 4


@pytest.mark.parametrize(("replaced", "gap", "options"), [("top-k", -1, SYNC), ("last", 1, {})])
def test_replacing_either_leaves_the_other(
    nemo: Runner, tmp_path: Path, replaced: str, gap: int, options: dict
) -> None:
    run = nemo(tmp_path, steps=2, wandb=False, meddling=f"replace {replaced}", **TP2, **options).succeeded()
    assert [save["bytes"] > 0 for save in run.log("save")] == [True, False, True]
    assert differences(*twins(run)) == [gap]


@pytest.mark.parametrize("options", [SYNC, {}], ids=["sync", "async"])
def test_a_change_on_one_rank_between_the_saves_is_saved(nemo: Runner, tmp_path: Path, options: dict) -> None:
    run = nemo(tmp_path, steps=2, wandb=False, meddling="nudge", **TP2, **options)
    assert_written(run, [True, True])
    top, last = twins(run)
    assert differences(top, last) == [1] and not inodes(top) & inodes(last)


def test_without_hard_links_a_step_is_written_again(nemo: Runner, tmp_path: Path) -> None:
    run = nemo(tmp_path, steps=4, wandb=False, faults={"no_links": True, "on_rank": 1}, **TP2)
    assert_written(run, [True] * 4)
    assert "".join(run.outputs).count("takes no hard links") == 1 and not differences(*twins(run))


def test_damage_to_shared_files_falls_back_to_an_older_step(
    nemo: Runner, stock: dict[int, Run], tmp_path: Path
) -> None:
    pair = twins(nemo(tmp_path, steps=4, wandb=False, **TP2).succeeded())
    flip_weight(pair[1] / "weights", "linear_fc1.weight")
    run = nemo(tmp_path, steps=7, wandb=False, **TP2)
    assert_same_weights(run, stock[2])
    (alert,) = run.log("alert")
    assert run.seen[0]["first_step"] == 2 and all(f"{path} is unusable" in alert["text"] for path in pair)
