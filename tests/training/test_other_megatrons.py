"""Forks and commits of Megatron-LM that lack a name which we replace, or call their functions otherwise."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from tests.support.pretrain import Pretrain, Run, ranks_that_wrote_with_our_writer
from tests.training.conftest import DATA_PARALLEL
from tests.training.test_flag import assert_stopped_before_training, script_with
from tests.training.test_switch import ON

pytestmark = pytest.mark.training

# Edits the source of functions beneath any wrappers, as a fork would have.
EDITING = """
    import inspect, re, types
    from megatron.training import async_utils, checkpointing
    def edit(function, old, new):
        function = inspect.unwrap(function)
        source, count = re.subn(old, new, inspect.getsource(function), flags=re.DOTALL)
        assert count
        codes = compile(source, "<fork>", "exec").co_consts
        function.__code__ = next(code for code in codes if isinstance(code, types.CodeType))
"""
# As at 1dcf0da, which slime pins: the load takes a default strategy, and no function makes the queue.
LIKE_SLIMES = """
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy as Default
    checkpointing.get_default_load_sharded_strategy = lambda directory: Default()
    edit(
        checkpointing._load_global_dist_base_checkpoint,
        r"TorchDistLoadShardedStrategy\\(.*?\\)",
        "get_default_load_sharded_strategy(checkpoint_name)",
    )
    del checkpointing.TorchDistLoadShardedStrategy, async_utils._get_async_calls_queue
"""
WITH_A_RENAMED_IMPORT = """
    checkpointing.sharded = checkpointing.dist_checkpointing
    edit(checkpointing._load_global_dist_base_checkpoint, r"\\bdist_checkpointing\\.", "sharded.")
"""


def fork(directory: Path, change: str) -> Path:
    return script_with(directory, textwrap.dedent(EDITING) + textwrap.dedent(change))


def save_and_resume(pretrain: Pretrain, stock_run: Run, directory: Path, change: str) -> tuple[Run, Run]:
    """Under the switch. Stock resumes the same checkpoint with the same Megatron, to the same losses."""
    options = {"script": fork(directory, change), "plugin": False}
    saved = pretrain(directory / "saved", f"{DATA_PARALLEL} --exit-interval 3", variables=ON, **options)
    assert ranks_that_wrote_with_our_writer(saved.succeeded().checkpoint(3)) == {0, 1}
    for name, variables in (("stock", {}), ("ours", ON)):
        arguments = f"{DATA_PARALLEL} --load {saved.checkpoints} --exit-interval 4"
        resumed = pretrain(directory / name, arguments, variables=variables, **options).succeeded()
        assert resumed.losses == {4: stock_run.losses[4]}
    return saved, resumed


def test_a_megatron_that_takes_a_default_load_strategy_gets_the_whole_plugin(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path
) -> None:
    saved, resumed = save_and_resume(pretrain, stock_run, tmp_path, LIKE_SLIMES)
    assert "does not fit" not in saved.output + resumed.output
    assert [line["step"] for line in resumed.log("load")] == [3]  # which only the flag's adapter logs


def test_under_the_switch_a_megatron_that_does_not_fit_keeps_our_writer_and_reader(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path
) -> None:
    saved, resumed = save_and_resume(pretrain, stock_run, tmp_path, WITH_A_RENAMED_IMPORT)
    for run in (saved, resumed):
        (line,) = re.findall("fast-ckpt does not fit.*", run.output)
        assert "does not use dist_checkpointing" in line and "no fallback" in line
    assert saved.saved_steps == [3]
    assert [row["ckpt/step"] for row in resumed.wandb.rows("ckpt/load_s")] == [3]


def test_with_the_flag_a_load_that_does_not_fit_is_an_error_before_any_save(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    script = fork(tmp_path, WITH_A_RENAMED_IMPORT)
    run = pretrain(tmp_path, "--fast-ckpt", script=script, plugin=False, variables=ON)
    assert_stopped_before_training(run, "FastCkptError", "does not use dist_checkpointing")


def test_each_missing_name_is_one_warning_or_with_the_flag_an_error_and_nothing_is_patched(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    script = Path(__file__).with_name("without_each_name.py")
    run = pretrain(tmp_path, script=script, plugin=False, ranks=1).succeeded()
    outcomes = [json.loads(line) for line in re.findall("^outcome: (.*)", run.output, re.MULTILINE)]
    assert outcomes and "Traceback" not in run.output, run.output
    for outcome in outcomes:
        (message,) = [*outcome["warnings"], *filter(None, [outcome["error"]])]
        assert f"has no {outcome['name']}" in message and not outcome["patched"], outcome
        assert bool(outcome["error"]) == outcome["asked"], outcome
