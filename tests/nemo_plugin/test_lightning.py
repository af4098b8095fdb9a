"""The callback and the switch on Lightning alone. noxfile.py also runs these on a newer release."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.nemo_plugin.runs import Run, Runner, ranks_with_our_files

pytestmark = pytest.mark.lightning

ON = {"FAST_CKPT": "1"}
UNREACHED = "the switch does not reach the saves of lightning.pytorch.trainer.trainer.Trainer"


@pytest.fixture(scope="module")
def lightning() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.lightning_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def losses(lightning: Runner, tmp_path_factory: pytest.TempPathFactory) -> list[float]:
    """Of four steps without the plugin."""
    return lightning(tmp_path_factory.mktemp("stock"), plugin=False).succeeded().seen[0]["losses"]


def step_2(run: Run) -> str:
    return str(run.succeeded().checkpoints / "step=2.ckpt")


def lines_about_reach(run: Run) -> list[str]:
    return re.findall(r"fast-ckpt: .*(?:does not fit|does not reach).*", run.outputs[0])


@pytest.mark.parametrize("sharded", [False, True], ids=["one file", "FSDP2"])
def test_the_callback_saves_and_resumes_with_the_arguments_of_this_release(
    lightning: Runner, losses: list[float], tmp_path: Path, sharded: bool
) -> None:
    saved = lightning(tmp_path / "saved", sharded=sharded, steps=2).succeeded()
    assert [(line["step"], line["backend"] != "stock") for line in saved.log("save")] == [(2, True)]
    for name, plugin in (("stock", False), ("ours", True)):
        resumed = lightning(tmp_path / name, plugin=plugin, sharded=sharded, resume=step_2(saved))
        assert resumed.succeeded().seen[0]["losses"] == losses[2:]
    assert [line["step"] for line in resumed.log("load")] == [2]


def test_each_missing_name_stops_the_callback_before_training(lightning: Runner, tmp_path: Path) -> None:
    assert lightning(tmp_path, "train_without_each_name").succeeded().seen[0]["refused"] == 6


def test_a_loader_that_does_not_fit_is_left_to_lightning_by_the_switch_alone(
    lightning: Runner, losses: list[float], tmp_path: Path
) -> None:
    options = {"sharded": True, "like_nemo": True, "wrap_loader": True, "variables": ON}
    saved = lightning(tmp_path / "saved", plugin=False, steps=2, **options)
    resumed = lightning(tmp_path / "resumed", plugin=False, resume=step_2(saved), **options).succeeded()
    assert resumed.seen[0]["losses"] == losses[2:]
    (line,) = lines_about_reach(resumed)
    assert "_load_checkpoint" in line and "no fallback" in line
    assert ranks_with_our_files(Path(step_2(saved))) == {0}  # through DCP

    asked = lightning(tmp_path / "asked", **options)
    assert "does not fit this Lightning" in asked.errors[0] and not asked.seen[0]["losses"]


@pytest.mark.parametrize(
    ("options", "lines"),
    [({}, 1), ({"sharded": True}, 0), ({"like_nemo": True}, 0)],
    ids=["one file", "through DCP", "through the callback"],
)
def test_one_line_says_that_the_switch_does_not_reach_a_save(
    lightning: Runner, losses: list[float], tmp_path: Path, options: dict[str, bool], lines: int
) -> None:
    run = lightning(tmp_path, plugin=False, variables=ON, **options).succeeded()
    assert run.seen[0]["losses"] == losses and run.names == {"step=2.ckpt", "step=4.ckpt"}
    assert [UNREACHED in line for line in lines_about_reach(run)] == [True] * lines
