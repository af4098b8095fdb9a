"""`FAST_CKPT=1` in new processes, through the `.pth` file that is installed with the package."""

import os
import subprocess
import sys
import textwrap

import pytest

from megatron_plugin.switch.saves import step_and_run
from tests.support import faults
from tests.support.wandb_file import read_run
from tests.switch.test_dcp import log

SAVE = """
    import torch
    from torch.distributed.checkpoint import async_save, load, save
    save({"a": torch.ones(3)}, checkpoint_id="run/step-10")
    load({"a": torch.ones(3)}, checkpoint_id="run/step-10")
    async_save({"a": torch.ones(3)}, checkpoint_id="run/step-20")  # and never waited for
"""
MODULES = "import sys; print(*sorted(m for m in sys.modules if m.startswith(('megatron', 'nemo', 'torch'))))"


def python(directory, code, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=directory, env=os.environ | variables, capture_output=True, text=True)


def test_a_script_that_never_names_us_saves_through_our_writer_and_is_told_once(tmp_path):
    done = python(tmp_path, SAVE, FAST_CKPT="1")
    assert done.returncode == 0 and done.stdout.count("fast-ckpt: on") == 1, done.stderr
    assert [line["step"] for line in log(tmp_path / "run")] == [10, 20]
    for step in (10, 20):
        faults.assert_our_writer_ran(tmp_path / f"run/step-{step}")
        assert (tmp_path / f"run/step-{step}/.metadata").exists()


def test_without_the_variable_nothing_is_imported_and_with_it_next_to_nothing(tmp_path):
    assert python(tmp_path, MODULES).stdout.split() == []
    idle = python(tmp_path, MODULES, FAST_CKPT="1", FAST_CKPT_WRITERS="plenty")
    assert not idle.stderr and {name.split(".")[1] for name in idle.stdout.split()[1:]} == {
        "switch",
        "patching",
    }


def test_off_means_off_even_after_install(tmp_path):
    done = python(
        tmp_path, "import megatron_plugin; megatron_plugin.install()\n" + textwrap.dedent(SAVE), FAST_CKPT="0"
    )
    assert done.returncode == 0 and "fast-ckpt" not in done.stdout + done.stderr, done.stderr
    assert faults.data_files(tmp_path / "run/step-10") == ["__0_0.distcp"]


@pytest.mark.parametrize("variable", ["FAST_CKPT", "FAST_CKPT_WRITERS"])
def test_a_bad_setting_lets_a_load_through_and_stops_a_save_before_it_writes(tmp_path, variable):
    python(tmp_path, SAVE)
    code = """
        import torch, torch.distributed.checkpoint as dcp
        dcp.load(state := {"a": torch.zeros(3)}, checkpoint_id="run/step-10")
        print(state["a"].sum().item())
        dcp.save(state, checkpoint_id="new/step-1")
    """
    done = python(tmp_path, code, **{"FAST_CKPT": "1", variable: "plenty"})
    assert (done.returncode, done.stdout) == (1, "3.0\n") and not (tmp_path / "new").exists()
    assert "ConfigError: bad value" in done.stderr and "plenty" in done.stderr


def test_a_driver_gets_its_workers_rows_into_its_wandb_run(tmp_path):
    python(tmp_path, SAVE.replace("step-", "step-9"), FAST_CKPT="1")  # an earlier job's
    driver = f"""
        import subprocess, sys, wandb
        run = wandb.init(project="test", dir=".")
        run.log({{"loss": 1.0}}, step=5)
        subprocess.run([sys.executable, "-c", {textwrap.dedent(SAVE)!r}], check=True)
        run.log({{"loss": 0.5}}, step=6)
        run.finish()
    """
    done = python(tmp_path, driver, FAST_CKPT="1", FAST_CKPT_FOLLOW="run")
    assert done.returncode == 0, done.stderr
    run = read_run(tmp_path / "wandb")
    rows = [(row["ckpt/step"], row["ckpt/blocked_s"]) for row in run.rows("ckpt/blocked_s")]
    assert (
        rows == [(line["step"], line["blocked_s"]) for line in log(tmp_path / "run")[2:]] and len(rows) == 2
    )
    assert [(row["_step"], row["loss"]) for row in run.rows("loss")] == [(5, 1.0), (6, 0.5)]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/r/global_step_10/actor/dist_ckpt", (10, "/r")),
        ("/r/step-10/", (10, "/r")),
        ("/r/checkpoint-10/pytorch_model_fsdp_0", (10, "/r")),
        ("/r/checkpoints/checkpoint_3/optimizer_0", (3, "/r")),
        ("/r/iter_0000010", (10, "/r")),
        ("/r/tmp_step_10/policy/weights", (10, "/r")),
        ("/step-5/r/step-0", (0, "/step-5/r")),
        ("/from-step-5/latest", (None, "/from-step-5")),
    ],
)
def test_a_step_and_its_run_come_from_the_path(path, expected):
    assert step_and_run(path) == expected
