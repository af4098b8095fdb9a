"""The switch attaches the flag, and the flag takes what stock Megatron takes."""

from pathlib import Path

import pytest

from tests.support.pretrain import Pretrain, Run, ranks_that_wrote_with_our_writer
from tests.training.conftest import ASYNC, DATA_PARALLEL
from tests.training.test_flag import ONE_SAVE, assert_stopped_before_training, script_with

pytestmark = pytest.mark.training

INSTALL = "import megatron_plugin; megatron_plugin.install()"
ON = {"FAST_CKPT": "1"}


def assert_one_save_of_ours(run: Run) -> None:
    assert ranks_that_wrote_with_our_writer(run.succeeded().checkpoint(1)) == {0, 1}
    assert run.saved_steps == [line["step"] for line in run.log("save")] == [1]


@pytest.mark.parametrize("mode", ["", ASYNC], ids=["sync", "async"])
def test_an_unmodified_script_gets_the_flags_adapter_and_one_record_per_save(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path, mode: str
) -> None:
    run = pretrain(
        tmp_path, f"{DATA_PARALLEL} {mode} --fast-ckpt-keep 2", plugin=False, variables=ON
    ).succeeded()
    assert run.saved_steps == [line["step"] for line in run.log("save")] == [3, 6, 7]
    assert run.losses == stock_run.losses and run.steps_on_disk == [6, 7]
    assert ranks_that_wrote_with_our_writer(run.checkpoint(7)) == {0, 1}
    assert run.output.count("fast-ckpt: on") == 1


def test_install_leaves_a_megatron_script_to_its_flag(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, ONE_SAVE, script=script_with(tmp_path, INSTALL), plugin=False).succeeded()
    assert not ranks_that_wrote_with_our_writer(run.checkpoint(1)) and "needs --fast-ckpt" in run.output


def test_a_bad_setting_stops_only_a_job_that_saves(pretrain: Pretrain, tmp_path: Path) -> None:
    variables = ON | {"FAST_CKPT_WRITERS": "plenty"}
    assert_stopped_before_training(pretrain(tmp_path / "a", plugin=False, variables=variables), "plenty")
    assert (
        pretrain(tmp_path / "b", f"{ONE_SAVE} --save ''", plugin=False, variables=variables)
        .succeeded()
        .losses
    )


def through_stock_and_ours(pretrain: Pretrain, tmp_path: Path, first_lines: str, arguments: str = "") -> Run:
    script = script_with(tmp_path, first_lines)
    assert pretrain(tmp_path / "stock", ONE_SAVE, script=script, plugin=False).succeeded().steps_on_disk == [
        1
    ]
    return pretrain(tmp_path / "ours", f"{ONE_SAVE} --fast-ckpt {arguments}", script=script)


def test_the_directories_may_be_paths(pretrain: Pretrain, tmp_path: Path) -> None:
    first_lines = """
        import pathlib
        from megatron.training import arguments
        validate = arguments.validate_args
        def as_paths(args, *more):
            args.save, args.load = pathlib.Path(args.save), pathlib.Path(args.load)
            return validate(args, *more)
        arguments.validate_args = as_paths
    """
    assert_one_save_of_ours(through_stock_and_ours(pretrain, tmp_path, first_lines))


DECORATED = """
    import functools, sys
    from megatron.training import checkpointing, training
    class Traced:
        def __init__(self, function):
            functools.update_wrapper(self, function)
        def __call__(self, *args, **kwargs):
            return self.__wrapped__(*args, **kwargs)
    def traced(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            print("the decorator ran")
            return function(*args, **kwargs)
        return wrapper
    checkpointing.save_checkpoint = training.save_checkpoint = {}(checkpointing.save_checkpoint)
    if "--fast-ckpt" in sys.argv:
        import megatron_plugin; megatron_plugin.install()
"""


@pytest.mark.parametrize("decorator", ["traced", "Traced"])
def test_a_decorated_save_checkpoint_works_or_fails_at_start_up(
    pretrain: Pretrain, tmp_path: Path, decorator: str
) -> None:
    script = script_with(tmp_path, DECORATED.format(decorator))
    assert pretrain(tmp_path / "stock", ONE_SAVE, script=script, plugin=False).succeeded().steps_on_disk == [
        1
    ]
    run = pretrain(tmp_path / "ours", f"{ONE_SAVE} --fast-ckpt", script=script, plugin=False)
    if decorator == "Traced":
        return assert_stopped_before_training(run, "wrapped by other code")
    assert_one_save_of_ours(run)
    assert "the decorator ran" in run.output


def test_an_async_save_needs_no_global_model_parallel_state(pretrain: Pretrain, tmp_path: Path) -> None:
    """As with `skip_model_parallel_init`, at the moment at which the plugin sizes its memory."""
    first_lines = """
        from megatron.core import parallel_state
        from megatron.training import training
        train, stock_train = training.train, getattr(training.train, "__wrapped__", None)
        def without_groups(*args, **kwargs):
            names = [name for name in vars(parallel_state) if "DATA_PARALLEL_GROUP" in name]
            groups = {name: getattr(parallel_state, name) for name in names}
            vars(parallel_state).update(dict.fromkeys(names))
            code = (stock_train or train).__code__
            sys.setprofile(lambda frame, *_: frame.f_code is code and restore(groups))
            return train(*args, **kwargs)
        def restore(groups):
            vars(parallel_state).update(groups)
            sys.setprofile(None)
        import sys
        training.train = without_groups
    """
    assert_one_save_of_ours(through_stock_and_ours(pretrain, tmp_path, first_lines, ASYNC))


def test_a_load_works_in_a_fake_process_group(pretrain: Pretrain, tmp_path: Path) -> None:
    saved = pretrain(tmp_path / "saved", f"{ONE_SAVE} --fast-ckpt").succeeded()
    arguments = f"{ONE_SAVE} --load {saved.checkpoints} --save '' --fake-process-group"
    arguments += " --no-ckpt-load-validate-sharding-integrity"  # which needs the other ranks
    one_of_two = {"ranks": 1, "variables": {"WORLD_SIZE": "2"}}
    for name, flag in (("stock", ""), ("ours", "--fast-ckpt")):
        run = pretrain(tmp_path / name, f"{arguments} {flag}", plugin=bool(flag), **one_of_two).succeeded()
        assert "successfully loaded checkpoint" in run.output


def test_a_driver_that_only_parses_the_flag_says_where_to_turn_it_on(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    (script := tmp_path / "driver.py").write_text(
        "from megatron.training import arguments\narguments.parse_args()"
    )
    pretrain(tmp_path / "stock", script=script, plugin=False).succeeded()
    assert_stopped_before_training(
        pretrain(tmp_path / "ours", "--fast-ckpt", script=script), "FAST_CKPT=1 there"
    )


def test_a_worker_that_never_parses_is_attached_by_the_variable(pretrain: Pretrain, tmp_path: Path) -> None:
    first_lines = """
        import inspect, sys
        for module in list(sys.modules.values()):  # the plugin must not see the arguments being parsed
            if module.__name__.startswith("megatron.") and "parse_args" in vars(module):
                module.parse_args = inspect.unwrap(module.parse_args)
    """
    script = script_with(tmp_path, first_lines)
    assert_one_save_of_ours(pretrain(tmp_path, ONE_SAVE, script=script, plugin=False, variables=ON))
