"""Turning the plugin on, and what happens when it is off, misconfigured or not attached."""

import textwrap
from pathlib import Path

import pytest

from examples.megatron import run_on_cpu
from megatron_plugin.config import SETTINGS
from tests.support.pretrain import TIMES, Pretrain, Run, ranks_that_wrote_with_our_writer
from tests.training.conftest import DATA_PARALLEL

pytestmark = pytest.mark.training

ONE_SAVE = "--train-iters 1"


def script_with(directory: Path, first_lines: str) -> Path:
    """The example script, with these lines before it."""
    script = directory / "train.py"
    script.write_text(textwrap.dedent(first_lines) + "\n" + run_on_cpu.pretrain_script().read_text())
    return script


def assert_stopped_before_training(run: Run, *words: str) -> None:
    assert all(status > 0 for status in run.statuses), run.output
    for output in run.outputs:
        assert all(word in output for word in words), output
    assert "lm loss" not in run.output
    assert run.steps_on_disk == []


def test_every_setting_is_in_megatrons_help(pretrain: Pretrain, tmp_path: Path) -> None:
    words = pretrain(tmp_path, "--help").succeeded().outputs[0].split()
    flags = {"--fast-ckpt", *(f"--fast-ckpt-{name.replace('_', '-')}" for name in SETTINGS)}
    assert flags | {"--num-layers"} <= set(words)


def test_without_the_flag_nothing_changes(pretrain: Pretrain, stock_run: Run, tmp_path: Path) -> None:
    def files(run: Run) -> set[Path]:
        return {path.relative_to(run.checkpoints) for path in run.checkpoints.rglob("*")}

    run = pretrain(tmp_path, DATA_PARALLEL).succeeded()
    assert files(run) == files(stock_run)
    assert run.losses == stock_run.losses
    assert run.saves == []
    assert "fast-ckpt:" not in run.output


def test_the_variable_turns_it_on_and_flags_win_over_variables_and_file(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    (tmp_path / "settings.yaml").write_text("writers: 1\nblock_size: 1m\ntimeout: 77\n")
    variables = {
        "FAST_CKPT": "1",
        "FAST_CKPT_CONFIG": str(tmp_path / "settings.yaml"),
        "FAST_CKPT_WRITERS": "2",
        "FAST_CKPT_BLOCK_SIZE": "2MiB",
    }
    run = pretrain(tmp_path, f"{ONE_SAVE} --fast-ckpt-writers 3", variables=variables).succeeded()
    assert ranks_that_wrote_with_our_writer(run.checkpoint(1)) == {0, 1}
    settings = run.wandb.config["fast_ckpt"]
    assert (settings["writers"], settings["block_size"], settings["timeout"]) == (3, 2 << 20, 77)


def test_install_on_a_scripts_first_line_replaces_the_launcher(pretrain: Pretrain, tmp_path: Path) -> None:
    script = script_with(tmp_path, "import megatron_plugin; megatron_plugin.install()")
    run = pretrain(tmp_path, f"{ONE_SAVE} --fast-ckpt", script=script, plugin=False).succeeded()
    assert ranks_that_wrote_with_our_writer(run.checkpoint(1)) == {0, 1}
    assert run.saved_steps == [1]


def test_the_stock_backend_writes_stocks_files_and_is_timed(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, f"{ONE_SAVE} --fast-ckpt --fast-ckpt-backend stock").succeeded()
    assert ranks_that_wrote_with_our_writer(run.checkpoint(1)) == set()
    (save,) = run.saves
    assert all(save[key] > 0 for key in (*TIMES, "bytes"))
    assert [line["backend"] for line in run.log("save")] == ["stock"]


def test_a_bad_value_stops_the_job_at_start_up(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --fast-ckpt-block-size plenty")
    assert_stopped_before_training(run, "block_size", "plenty")


def test_an_unknown_variable_stops_the_job_and_names_the_nearest(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt", variables={"FAST_CKPT_WRITTERS": "4"})
    assert_stopped_before_training(run, "FAST_CKPT_WRITTERS", "FAST_CKPT_WRITERS")


def test_a_script_that_the_plugin_cannot_attach_to_is_an_error(pretrain: Pretrain, tmp_path: Path) -> None:
    script = tmp_path / "own_loop.py"
    script.write_text("print('A script that never uses megatron.training')")
    run = pretrain(tmp_path, "--fast-ckpt", script=script)
    assert_stopped_before_training(run, "fast-ckpt", "nothing was saved by the plugin")


def test_a_megatron_that_does_not_fit_is_a_clear_error(pretrain: Pretrain, tmp_path: Path) -> None:
    first_lines = """
        import megatron.training.checkpointing, megatron_plugin
        del megatron.training.checkpointing.read_metadata
        megatron_plugin.install()
    """
    run = pretrain(tmp_path, "--fast-ckpt", script=script_with(tmp_path, first_lines), plugin=False)
    assert_stopped_before_training(run, "FastCkptError", "has no read_metadata")
