"""NeMo 3 under `exp_manager`, without Megatron: `.ckpt` files, `.nemo` exports and FSDP2."""

import contextlib
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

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

pytestmark = pytest.mark.nemo3

OURS = {"direct", "buffered"}
FELL_BACK = "Fell back to the newest whole checkpoint"
NO_WANDB = "exp_manager.create_wandb_logger=false"
FSDP = {"config": "fsdp2", "ranks": 2}
DDP = {"ranks": 2, "overrides": ["trainer.devices=2", "+trainer.strategy=ddp"]}
# Stock's own FSDP2 resume refuses the OmegaConf objects in meta.pt. These tests wrote the files.
TRUSTING = {"variables": {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}}


@pytest.fixture(scope="module")
def nemo() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.nemo3_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def stock(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return nemo(tmp_path_factory.mktemp("stock"), plugin=False, steps=7).succeeded()


@pytest.fixture(scope="module")
def fast(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return nemo(tmp_path_factory.mktemp("fast"), faults={"delay_s": 0.2}).succeeded()


@pytest.fixture(scope="module")
def stock_fsdp(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return nemo(tmp_path_factory.mktemp("stock_fsdp"), plugin=False, steps=7, **FSDP).succeeded()


@pytest.fixture(scope="module")
def fsdp(nemo: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return nemo(
        tmp_path_factory.mktemp("fsdp"), "script", ranks=2, arguments=["--config-name=fsdp2"]
    ).succeeded()


def test_every_save_and_the_export_are_logged_once(fast: Run) -> None:
    assert_logged(fast, [2, 2, 4, 4, 5, 5])
    *saves, export = fast.log("save")
    assert all(save["backend"] in OURS and save["write_s"] >= 0.2 for save in saves)
    assert (Path(export["path"]).name, export["backend"]) == ("tiny.nemo", "stock")
    assert export["bytes"] == os.path.getsize(export["path"])
    with tarfile.open(export["path"]) as archive:
        exported = torch.load(archive.extractfile("./model_weights.ckpt"))
    torch.testing.assert_close(dict(exported), fast.seen[0]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "steps"), [({}, [2, 2, 4, 4, 5, 5]), (FSDP, [2, 2, 4, 4, 5])], ids=["ckpt", "fsdp2"]
)
@pytest.mark.parametrize("has_callback", [False, True])
def test_the_switch_attaches_the_callback_once(
    nemo: Runner, tmp_path: Path, options: dict, steps: list[int], has_callback: bool
) -> None:
    run = nemo(tmp_path, plugin=has_callback, variables={"FAST_CKPT": "1"}, **options).succeeded()
    assert_logged(run, steps)
    assert run.log("save")[0]["backend"] in OURS


def test_tensorboard_gets_every_save(fast: Run) -> None:
    (events,) = {path.parent for path in fast.directory.rglob("events.out.*")}
    scalars = EventAccumulator(str(events)).Reload().Scalars("ckpt/blocked_s")
    assert [scalar.step for scalar in scalars] == [2, 2, 4, 4, 5, 5]
    assert [scalar.value for scalar in scalars] == pytest.approx([row["blocked_s"] for row in fast.rows()])


def test_the_hosts_metrics_are_intact(fast: Run, stock: Run, fsdp: Run, stock_fsdp: Run) -> None:
    for run, reference in ((fast, stock), (fsdp, stock_fsdp)):
        assert host_rows(run, "train_loss") == host_rows(reference, "train_loss")[:5]
        assert host_rows(run, "val_loss") == host_rows(reference, "val_loss")[:2]


def test_stock_resumes_to_identical_weights(nemo: Runner, fast: Run, stock: Run, tmp_path: Path) -> None:
    resumed = nemo(fast.copy_to(tmp_path).directory, plugin=False, steps=7, overrides=[NO_WANDB])
    assert_same_weights(resumed, stock)
    assert resumed.seen[0]["first_step"] == 5


def test_top_k_last_and_saves_after_fit(nemo: Runner, stock: Run, tmp_path: Path) -> None:
    run = nemo(tmp_path, steps=7, save_after_fit=True, overrides=["+fast_ckpt.keep=1"]).succeeded()
    assert run.names == stock.names | {"after-fit.ckpt"}
    assert "keep setting does nothing in NeMo" in run.outputs[0]
    assert_logged(run, [2, 2, 4, 4, 6, 6, 7, 7, 7])
    assert run.log("save")[-1]["backend"] in OURS
    assert b"nemo_plugin" not in run.seen[0]["pickled_connector"] + run.last.read_bytes()

    weights = torch.load(run.checkpoints / "after-fit.ckpt", weights_only=False)["state_dict"]
    assert weights["net.2.bias"].data_ptr() == weights["net.0.bias"][3:].data_ptr()


def test_saves_inside_a_save_get_records_of_their_own(nemo: Runner, tmp_path: Path) -> None:
    more = ["+exp_manager.ema.enable=true", "+exp_manager.checkpoint_callback_params.always_save_nemo=true"]
    more += ["exp_manager.checkpoint_callback_params.save_top_k=0", *DDP["overrides"]]
    run = nemo(tmp_path, ranks=2, steps=2, overrides=more, faults={"delay_s": 0.3}).succeeded()
    assert_logged(run, [2] * 5)
    assert run.seen[0]["local_ranks"] == 2
    export, _, ema, outer, _ = saves = run.log("save")
    assert [Path(save["path"]).suffix for save in saves] == [".nemo", ".nemo", ".ckpt", ".ckpt", ".nemo"]
    assert ema["path"] == outer["path"].replace(".ckpt", "-EMA.ckpt")
    assert (export["ranks"], outer["ranks"]) == (1, 2) and {ema["backend"], outer["backend"]} <= OURS


@pytest.mark.parametrize(("options", "rank"), [(DDP, 0), (FSDP, 1)], ids=["ckpt", "fsdp2"])
def test_a_failed_save_stops_every_rank(nemo: Runner, tmp_path: Path, options: dict, rank: int) -> None:
    run = nemo(tmp_path, faults={"disk_full_at": "step=4-last", "on_rank": rank}, **options)
    assert all(e.startswith("SaveError") and f"rank {rank}" in e and "ENOSPC" in e for e in run.errors)
    (marker,) = run.checkpoints.glob("*-unfinished")
    failed = Path(str(marker).replace("-unfinished", ".ckpt"))
    assert "step=4-last" in marker.name and not failed.is_file() and not (failed / ".metadata").exists()
    assert not list(run.checkpoints.rglob(".*.tmp"))
    assert [row["step"] for row in run.rows("failed")] == [4]
    assert [alert.title for alert in run.wandb.alerts] == ["Checkpoint save failed"]

    assert nemo(tmp_path, plugin=False, **options, **TRUSTING).succeeded().seen[0]["first_step"] == 2


@pytest.mark.parametrize("own", ["OwnIO", "OwnStrategy"])
def test_an_unknown_way_of_saving_is_only_timed(nemo: Runner, tmp_path: Path, own: str) -> None:
    run = nemo(tmp_path, own=own).succeeded()
    assert_logged(run, [2, 2, 4, 4, 5, 5])
    assert {save["backend"] for save in run.log("save")} == {"stock"}
    (warning,) = [line for line in run.outputs[0].splitlines() if "not a way of saving" in line]
    assert own in warning
    assert torch.load(run.last, weights_only=False)["written_by"] == own


def test_nemo_refuses_the_callback_under_trainer_callbacks(nemo: Runner, tmp_path: Path) -> None:
    """Which is why the docs give the YAML form that they do."""
    assert "nemo_plugin.FastCheckpointCallback" in nemo(tmp_path, "callback_in_trainer_yaml").errors[0]


def test_resume_falls_back_and_the_run_goes_on(nemo: Runner, fast: Run, stock: Run, tmp_path: Path) -> None:
    copy = fast.copy_to(tmp_path)
    flip_weight(damaged := copy.last)
    content, names = damaged.read_bytes(), copy.names
    os.utime(next(copy.checkpoints.glob("*step=2.ckpt")))  # steps decide, not times

    # The job dies before its next save, and the restart must not begin from scratch.
    assert nemo(tmp_path, steps=4, overrides=[NO_WANDB]).succeeded().log("load")[0]["step"] == 4
    assert copy.names == names

    run = nemo(tmp_path, steps=6).succeeded()
    (alert,) = run.wandb.alerts
    assert alert.title == FELL_BACK and damaged.name in alert.text and FELL_BACK in run.outputs[0]
    ((step, seconds, nbytes),) = [(r["step"], r["load_s"], r["load_bytes"]) for r in run.rows("load_s")]
    assert (step, nbytes) == (4, len(content)) and seconds > 0
    assert (tmp_path / "tiny/checkpoints-damaged" / damaged.name).read_bytes() == content

    again = nemo(tmp_path, steps=7, overrides=[NO_WANDB])
    assert_same_weights(again, stock)
    assert again.seen[0]["first_step"] == 6 and FELL_BACK not in again.outputs[0]


@pytest.mark.parametrize("case", ["off", "exp_manager", "fit", "all damaged"])
def test_damage_without_a_fallback_is_an_error(nemo: Runner, fast: Run, tmp_path: Path, case: str) -> None:
    copy = fast.copy_to(tmp_path)
    last = copy.last
    for path in copy.checkpoints.glob("*.ckpt") if case == "all damaged" else [last]:
        flip_weight(path)
    named = ["exp_manager.resume_if_exists=false", f"+exp_manager.explicit_log_dir={tmp_path}/tiny", NO_WANDB]
    options, reason = {
        "off": ({"overrides": ["fast_ckpt.fallback=false", NO_WANDB]}, "Fallback is off"),
        "exp_manager": ({"overrides": [*named, f"+exp_manager.resume_from_checkpoint='{last}'"]}, "by name"),
        "fit": ({"overrides": [NO_WANDB], "ckpt_path": str(last)}, "by name"),
        "all damaged": ({"overrides": [NO_WANDB]}, "there is no whole checkpoint"),
    }[case]
    run = nemo(tmp_path, **options)
    assert run.errors[0].startswith("DamagedCheckpointError") and last.name in run.errors[0]
    assert reason in run.errors[0] and run.names == fast.names
    assert [alert["title"] for alert in run.log("alert")] == ["Resume failed"]


def test_a_fallback_never_returns_to_what_a_rollback_left(nemo: Runner, fast: Run, tmp_path: Path) -> None:
    copy = fast.copy_to(tmp_path)
    copy.last.unlink()
    shutil.copy(next(copy.checkpoints.glob("*step=4.ckpt")), abandoned := copy.checkpoints / "kept.ckpt")
    start = str(next(copy.checkpoints.glob("*step=2.ckpt")))
    nemo(tmp_path, steps=3, ckpt_path=start, overrides=[NO_WANDB]).succeeded()
    flip_weight(copy.last)
    run = nemo(tmp_path, steps=3, overrides=[NO_WANDB]).succeeded()
    assert abandoned.exists() and run.seen[0]["first_step"] == 2


@pytest.mark.parametrize("options", [{}, FSDP], ids=["ckpt", "fsdp2"])
def test_dot_dot_after_a_symlink_leads_where_the_kernel_goes(
    nemo: Runner, tmp_path: Path, options: dict
) -> None:
    (tmp_path / "scratch/logs").mkdir(parents=True)
    (tmp_path / "logs").symlink_to(tmp_path / "scratch/logs")
    nemo(tmp_path, steps=1, overrides=[NO_WANDB], save_to=f"{tmp_path}/logs/../a.ckpt", **options).succeeded()
    assert (tmp_path / "scratch/a.ckpt").exists() and not (tmp_path / "a.ckpt").exists()


def test_fsdp2_refuses_a_path_that_is_another_disk_on_each_rank(nemo: Runner, tmp_path: Path) -> None:
    apart = {"faults": {"own_directories": True}, "variables": {"FAST_CKPT_TIMEOUT": "4"}}
    run = nemo(tmp_path, steps=1, overrides=[NO_WANDB], save_to="own.ckpt", **apart, **FSDP)
    assert all("same shared storage" in error for error in run.errors)


def test_fsdp2_saves_through_our_writer(fsdp: Run) -> None:
    assert_logged(fsdp, [2, 2, 4, 4, 5])
    assert all(save["backend"] in OURS and save["ranks"] == 2 for save in fsdp.log("save"))
    assert [ranks_with_our_files(path) for path in fsdp.checkpoints.glob("*.ckpt")] == [{0, 1}] * 3


def test_fsdp2_saves_and_loads_one_file_on_request(nemo: Runner, stock_fsdp: Run, tmp_path: Path) -> None:
    options = {"overrides": ["+trainer.strategy.save_distributed_checkpoint=false", NO_WANDB], **FSDP}
    run = nemo(tmp_path, **options).succeeded()
    assert run.last.is_file() and {save["backend"] for save in run.log("save")} <= OURS
    assert [save["step"] for save in run.log("save")] == [2, 2, 4, 4, 5]
    resumed = nemo(tmp_path, steps=7, **options, **TRUSTING)
    assert_same_weights(resumed, stock_fsdp)
    assert [load["step"] for load in resumed.log("load")] == [5]


def test_stock_resumes_fsdp2(nemo: Runner, fsdp: Run, stock_fsdp: Run, tmp_path: Path) -> None:
    fsdp.copy_to(tmp_path)
    resumed = nemo(tmp_path, plugin=False, steps=7, overrides=[NO_WANDB], **FSDP, **TRUSTING)
    assert_same_weights(resumed, stock_fsdp)
    assert resumed.seen[0]["first_step"] == 5


def test_fsdp2_falls_back_past_two_kinds_of_damage(
    nemo: Runner, fsdp: Run, stock_fsdp: Run, tmp_path: Path
) -> None:
    copy = fsdp.copy_to(tmp_path)
    flip_weight(copy.last, "exp_avg_sq")  # met after the weights are loaded
    (next(copy.checkpoints.glob("*step=4.ckpt")) / "meta.pt").unlink()
    run = nemo(tmp_path, steps=7, **FSDP, **TRUSTING)
    assert_same_weights(run, stock_fsdp)
    (alert,) = run.wandb.alerts
    assert set(run.seen[0]["alive"]) == {0}, "the failed load's tensors live on"
    assert alert.title == FELL_BACK and "exp_avg_sq" in alert.text and "meta.pt" in alert.text
    assert [(row["step"], row["load_bytes"] > 0) for row in run.rows("load_s")] == [(2, True)]


def test_fsdp2_resume_stays_as_strict_as_stock(nemo: Runner, fsdp: Run, tmp_path: Path) -> None:
    run = nemo(fsdp.copy_to(tmp_path).directory, overrides=[NO_WANDB], **FSDP)
    assert all("Weights only load failed" in error for error in run.errors)


@pytest.mark.parametrize("meddling", [None, "nudge"])
def test_last_shares_the_blocks_of_top_k_unless_a_weight_has_changed(
    nemo: Runner, stock: Run, reflinks: tuple[Path, bool], meddling: str | None
) -> None:
    directory, are_real = reflinks
    options = {"overrides": [NO_WANDB], "faults": {"reflinks": not are_real}}
    run = nemo(directory, steps=4, meddling=meddling, **options).succeeded()
    assert [save["bytes"] > 0 for save in run.log("save")[:4]] == [True, bool(meddling)] * 2
    top, last = (torch.load(path, weights_only=False) for path in twins(run))
    named = [[state.get("last_model_path") for state in saved["callbacks"].values()] for saved in (top, last)]
    assert [str(run.last) in names for names in named] == [False, True], "each has its own state"
    changed = [key for key, value in top["state_dict"].items() if not value.equal(last["state_dict"][key])]
    assert len(changed) == bool(meddling)
    if not meddling:
        twins(run)[0].unlink()
        resumed = nemo(directory, plugin=False, steps=7, overrides=[NO_WANDB])
        assert_same_weights(resumed, stock)
        assert resumed.seen[0]["first_step"] == 4


def test_fsdp2_writes_a_step_once_and_top_k_outlives_last(fsdp: Run, stock_fsdp: Run) -> None:
    assert_written(fsdp, [True, False, True, False, True])
    assert not list(fsdp.checkpoints.glob("*step=4-last*")), "NeMo has deleted it"
    (top,) = fsdp.checkpoints.glob("*step=4.ckpt")
    assert not differences(top, stock_fsdp.checkpoints / top.name)


def test_fsdp2_twins_stand_alone_but_share_damage(nemo: Runner, stock_fsdp: Run, tmp_path: Path) -> None:
    options = {"overrides": [NO_WANDB], **FSDP, **TRUSTING}
    pair = twins(run := nemo(tmp_path / "run", steps=4, **options).succeeded())
    assert inodes(pair[0]) == inodes(pair[1])
    small = [(path / "meta.pt").read_bytes() for path in pair]
    assert [pair[1].name.encode() in content for content in small] == [False, True], "each has its own state"
    shutil.copytree(pair[1], alone := tmp_path / "alone.ckpt")  # without its twin, and without the links
    resumed = nemo(tmp_path / "stock", plugin=False, steps=7, ckpt_path=str(alone), **options)
    assert_same_weights(resumed, stock_fsdp)
    assert resumed.seen[0]["first_step"] == 4

    flip_weight(pair[1], "exp_avg_sq")
    resumed = nemo(run.directory, steps=7, **options)
    assert_same_weights(resumed, stock_fsdp)
    (alert,) = resumed.log("alert")
    assert resumed.seen[0]["first_step"] == 2 and all(f"{path} is unusable" in alert["text"] for path in pair)


@pytest.mark.parametrize(
    ("meddling", "written", "gap"),
    [
        ("nudge", [True, True], 1),
        ("replace top-k", [True, False, True], -1),
    ],
)
def test_fsdp2_saves_a_change_on_one_rank_and_leaves_the_twin(
    nemo: Runner, tmp_path: Path, meddling: str, written: list[bool], gap: int
) -> None:
    run = nemo(tmp_path, steps=2, overrides=[NO_WANDB], meddling=meddling, **FSDP).succeeded()
    assert [save["bytes"] > 0 for save in run.log("save")] == written
    top, last = twins(run)
    assert differences(top, last) == [gap] and not inodes(top) & inodes(last)


def test_sigterm_to_every_process_spares_the_loaders_workers_and_the_job_saves(
    nemo: Runner, stock: Run, tmp_path: Path
) -> None:
    overrides = [*DDP["overrides"], "trainer.val_check_interval=50", "trainer.max_steps=7"]
    run = nemo(tmp_path, "preempted", ranks=2, overrides=overrides).succeeded()
    assert "wandb-core" in run.seen[0]["signalled"]
    assert all("pt_data_worker" in seen["signalled"] and seen["exit_code"] == 0 for seen in run.seen)
    assert [save["step"] for save in run.log("save")] == [4]

    resumed = nemo(tmp_path, plugin=False, steps=7)
    assert_same_weights(resumed, stock)
    assert resumed.seen[0]["first_step"] == 4
