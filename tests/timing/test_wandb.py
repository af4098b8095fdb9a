"""Real offline W&B, read back from its file."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb

from megatron_plugin import FastCkptConfig, SaveRecord
from megatron_plugin.timing.record import FailureRecord, LoadRecord
from megatron_plugin.timing.reporter import reporter
from tests.support.records import report_save
from tests.support.wandb_file import read_run

QUIET = {"silent": True, "console": "off", "x_disable_stats": True, "x_disable_meta": True}
LAST_STEP = 140
# The step at which saves end, and the steps that they saved.
ENDINGS = {10: [10], 130: [100], 135: [110, 120, 130], LAST_STEP: [138, 139, 140, 140]}
SAVED = [step for steps in ENDINGS.values() for step in steps]


@pytest.fixture(autouse=True, scope="module")
def _stop_the_service():
    """Or the child processes of later tests would inherit it."""
    yield
    wandb.teardown()


def start(directory):
    return wandb.init(dir=directory, settings=wandb.Settings(**QUIET))


def settle():
    assert reporter._wandb_thread.wait(30)


def in_child(directory, *arguments, **more_variables):
    command = [sys.executable, "-m", "tests.timing.wandb_host", str(directory), *arguments]
    variables = {
        name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"
    } | more_variables
    child = subprocess.run(
        command, env=variables, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert child.returncode == 0, child.stderr
    return child


def logged_steps(directory):
    return [json.loads(line)["step"] for line in (directory / "fast_ckpt_log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("keeps_up", [True, False], ids=["in-step", "racing"])
@pytest.mark.parametrize(
    ("host", "steps_are_iterations"),
    [
        ("iterations", True),
        ("iterations", False),
        ("sparse", True),
        ("auto", False),
        ("silent", True),
        ("silent", False),
    ],
)
def test_every_save_has_one_row_and_the_host_loses_nothing(tmp_path, host, steps_are_iterations, keeps_up):
    reporter.steps_are_iterations = steps_are_iterations
    run, records = start(tmp_path), []
    if host == "auto":  # as Lightning's logger does
        run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
    host_steps = {"silent": [], "sparse": [10, 70, 140]}.get(host, range(1, LAST_STEP + 1))

    def log(key, step):
        if step in host_steps and host == "auto":
            run.log({key: step, "trainer/global_step": step})
        elif step in host_steps:
            run.log({key: step}, step=step)

    for step in range(1, LAST_STEP + 1):
        log("before", step)
        for saved in ENDINGS.get(step, []):
            records.append(report_save(tmp_path, saved, plan_s=len(records) / 100))
            if keeps_up:
                settle()
        log("after", step)
    wandb.finish()

    recorded = read_run(tmp_path)
    keys = SaveRecord.metric_keys().values()
    ours = [{key: row[key] for key in keys} for row in recorded.rows("ckpt/blocked_s")]
    assert ours == [record.metrics() for record in records]
    axis = "trainer/global_step" if host == "auto" else "_step"
    for key in ("before", "after"):
        assert [(row[axis], row[key]) for row in recorded.rows(key)] == [(step, step) for step in host_steps]
    assert {recorded.metrics[key] for key in keys if key != "ckpt/step"} == {"ckpt/step"}


@pytest.mark.parametrize("steps_are_iterations", [True, False])
def test_rows_do_not_wait_for_the_end_of_the_run(tmp_path, steps_are_iterations):
    reporter.steps_are_iterations = steps_are_iterations
    with start(tmp_path) as run:
        for saved in (10, 20, 30):
            report_save(tmp_path, saved)
        deadline, step = time.monotonic() + 60, 30
        while run.summary.get("ckpt/step") != 30:  # the summary has the last closed row
            assert time.monotonic() < deadline
            if not steps_are_iterations:  # otherwise even a silent host holds nothing back
                run.log({"loss": 1.0}, step=(step := step + 1))
            time.sleep(0.02)
    assert [row["ckpt/step"] for row in read_run(tmp_path).rows("ckpt/blocked_s")] == [10, 20, 30]


def test_leaving_a_with_block_drains_and_the_next_run_gets_its_own_rows(tmp_path):
    for name, steps in (("a", [1, 2, 3]), ("b", [4, 5])):
        (tmp_path / name).mkdir()
        with start(tmp_path / name):
            for step in steps:
                report_save(tmp_path, step)
        recorded = read_run(tmp_path / name)
        assert [row["ckpt/step"] for row in recorded.rows("ckpt/blocked_s")] == steps
        assert recorded.summary["ckpt/total_saves"] == len(steps)


def test_the_run_gets_settings_totals_and_alerts(tmp_path):
    config = FastCkptConfig()
    load = LoadRecord(step=0, path=str(tmp_path / "0"), load_s=1.0, load_bytes=9, load_throughput_gb_s=2.0)
    with start(tmp_path):
        reporter.report(load, config)  # a resume comes before anything is known of the storage
        reporter.effective_settings = {"backend": "direct", "writers": 8}
        for step, blocked_s in enumerate([2.0, 2.0, 2.0, 20.0, 30.0], 1):
            report_save(tmp_path, step, blocked_s=blocked_s, overhead_pct=step / 2)
        reporter.report(FailureRecord(step=6, path=str(tmp_path / "6"), error="ENOSPC"), config)

    recorded = read_run(tmp_path)
    settings = recorded.config["fast_ckpt"]
    assert (settings["backend"], settings["writers"], settings["timeout"]) == ("direct", 8, 480)
    totals = {key: value for key, value in recorded.summary.items() if key.startswith("ckpt/total_")}
    assert totals == {
        "ckpt/total_saves": 5,
        "ckpt/total_failures": 1,
        "ckpt/total_blocked_s": 56.0,
        "ckpt/total_overhead_pct": 2.5,
    }
    failed, slow = sorted(recorded.alerts, key=lambda alert: alert.title)
    assert (failed.level, slow.level) == ("ERROR", "WARN")
    assert "ENOSPC" in failed.text and "Step 4" in slow.text
    assert [row["ckpt/step"] for row in recorded.rows("ckpt/failed")] == [6]
    assert [row["ckpt/step"] for row in recorded.rows("ckpt/load_s")] == [0]


def test_a_run_that_is_never_finished_is_drained_at_exit(tmp_path):
    child = in_child(tmp_path, "exit")
    recorded = read_run(tmp_path)
    assert [row["ckpt/step"] for row in recorded.rows("ckpt/blocked_s")] == [1, 2, 3, 4, 5, 6]
    assert [row["loss"] for row in recorded.rows("loss")] == [0.5]
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert "fast-ckpt" not in child.stderr


def test_a_disabled_run_leaves_the_log_whole(tmp_path, caplog):
    with wandb.init(mode="disabled", dir=tmp_path):
        for step in (1, 2, 3):
            report_save(tmp_path, step)
    reporter.flush()
    assert logged_steps(tmp_path) == [1, 2, 3]
    assert "fast-ckpt:" not in caplog.text


@pytest.mark.parametrize(
    ("trouble", "warning"), [("missing", None), ("stalled", "W&B does not answer"), ("dead", "W&B")]
)
def test_training_does_not_wait_for_a_wandb_in_trouble(tmp_path, trouble, warning):
    child = in_child(tmp_path, trouble)
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5]
    assert "the training thread made no call to W&B" in child.stdout
    warnings = "".join(line for line in child.stderr.splitlines() if line.startswith("fast-ckpt"))
    assert warning in warnings if warning else not warnings
    if trouble == "stalled":  # it woke up before the end
        assert [row["ckpt/step"] for row in read_run(tmp_path).rows("ckpt/blocked_s")] == [1, 2, 3, 4, 5]


def start_apart(directory):
    """A run that W&B does not make `wandb.run`."""
    directory.mkdir()
    return wandb.init(dir=directory, reinit="create_new", settings=wandb.Settings(**QUIET))


def steps_in(directory):
    return [row["ckpt/step"] for row in read_run(directory).rows("ckpt/blocked_s")]


def test_a_run_that_is_not_the_global_one_gets_the_rows(tmp_path, caplog):
    with start_apart(tmp_path / "only") as run:
        assert wandb.run is not run
        for step in (1, 2):
            report_save(tmp_path, step)
    report_save(tmp_path, 3)
    assert steps_in(tmp_path / "only") == [1, 2] and "fast-ckpt:" not in caplog.text


def test_of_several_such_runs_the_first_gets_the_rows_and_one_warning_names_it(tmp_path, caplog):
    with start_apart(tmp_path / "first") as first, start_apart(tmp_path / "second"):
        for step in (1, 2):
            report_save(tmp_path, step)
        name = first.id
    assert (steps_in(tmp_path / "first"), steps_in(tmp_path / "second")) == ([1, 2], [])
    assert caplog.text.count(f"rows go to the first, {name}") == 1


def test_a_driver_with_several_runs_copies_each_followed_record_once(tmp_path):
    in_child(tmp_path, "following", FAST_CKPT="1", FAST_CKPT_FOLLOW=str(tmp_path))
    assert (steps_in(tmp_path / "first"), steps_in(tmp_path / "second")) == ([1], [])


def test_the_host_outlives_the_service_and_still_hears_of_its_own_mistakes(tmp_path):
    child = in_child(tmp_path, "terminated", WANDB_DATA_DIR=str(tmp_path), WANDB_CACHE_DIR=str(tmp_path))
    assert child.stderr.count("W&B's service has ended") == 1
    assert logged_steps(tmp_path) == [1, 2]
