"""The callback and the switch on Lightning alone. noxfile.py also runs these on a newer release."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.nemo_plugin.runs import Run, Runner, ranks_with_our_files
from tests.support.faults import flip_bit

pytestmark = pytest.mark.lightning

ON = {"FAST_CKPT": "1"}
UNREACHED = "the switch does not reach the saves of lightning.pytorch.trainer.trainer.Trainer"


@pytest.fixture(scope="module")
def lightning() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.lightning_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def five_losses(lightning: Runner, tmp_path_factory: pytest.TempPathFactory) -> list[float]:
    return lightning(tmp_path_factory.mktemp("stock"), plugin=False, steps=5).succeeded().seen[0]["losses"]


@pytest.fixture(scope="module")
def losses(five_losses: list[float]) -> list[float]:
    """Of four steps without the plugin."""
    return five_losses[:4]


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
    [({}, 0), ({"sharded": True}, 0), ({"like_nemo": True}, 0), ({"own_io": True}, 1)],
    ids=["one file", "FSDP2", "through NeMo's callback", "a CheckpointIO of the user's own"],
)
def test_one_line_says_that_the_switch_does_not_reach_a_save(
    lightning: Runner, losses: list[float], tmp_path: Path, options: dict[str, bool], lines: int
) -> None:
    run = lightning(tmp_path, plugin=False, variables=ON, **options).succeeded()
    assert run.seen[0]["losses"] == losses and run.names == {"step=2.ckpt", "step=4.ckpt"}
    assert [UNREACHED in line for line in lines_about_reach(run)] == [True] * lines


@pytest.mark.parametrize(
    ("trainer", "options"),
    [("train", {}), ("train", {"own_strategy": True}), ("train_with_fabric", {})],
    ids=["Trainer", "a strategy's subclass", "Fabric"],
)
def test_a_kill_at_each_file_operation_leaves_last_ckpt_as_one_step(
    lightning: Runner, five_losses: list[float], tmp_path: Path, trainer: str, options: dict[str, bool]
) -> None:
    job = "copy_last_at_each_operation"
    saved = lightning(tmp_path / "saved", job, plugin=False, variables=ON, trainer=trainer, **options)
    assert ranks_with_our_files(saved.succeeded().checkpoints / "last.ckpt") == {0}

    copies = str(saved.directory / "kills")
    stock = lightning(
        tmp_path / "stock", "resume_from_each_copy", plugin=False, trainer=trainer, copies=copies
    )
    resumed, old, new = list(stock.succeeded().seen[0].values()), five_losses[2:], five_losses[4:]
    assert resumed == [old] * resumed.count(old) + [new] * resumed.count(new)
    assert resumed.count(old) > 5 and resumed.count(new) > 1


def test_two_ranks_resume_from_last_ckpt_under_the_switch_and_without_it(
    lightning: Runner, tmp_path: Path
) -> None:
    def train(name: str, **options: Any) -> Run:
        run = lightning(tmp_path / name, ranks=2, plugin=False, sharded=True, save_last=True, **options)
        return run.succeeded()

    unbroken = train("stock", steps=6)
    first = train("ours", steps=2, variables=ON).checkpoints
    numbered = {path: path.read_bytes() for path in (first / "step=2.ckpt").iterdir()}
    assert ranks_with_our_files(first / "last.ckpt") == {0, 1}
    by_stock = train("ours", steps=4, resume="last")
    assert {path: path.read_bytes() for path in numbered} == numbered, "stock writes over last.ckpt in place"
    by_us = train("ours", steps=6, resume="last", variables=ON)

    for expected, middle, end in zip(unbroken.seen, by_stock.seen, by_us.seen, strict=True):
        assert middle["losses"] + end["losses"] == expected["losses"][2:]
    assert by_us.names == unbroken.names
    assert [line["step"] for line in by_us.log("save")] == [2, 2, 6, 6]
    assert [line["step"] for line in by_us.log("load")] == [4]


@pytest.mark.parametrize("fault", ["cut", "flipped"])
def test_a_damaged_meta_pt_stops_a_resume(lightning: Runner, tmp_path: Path, fault: str) -> None:
    options = {"plugin": False, "sharded": True, "variables": ON}
    state = Path(step_2(lightning(tmp_path, steps=2, **options)), "meta.pt")
    if fault == "cut":
        os.truncate(state, state.stat().st_size // 2)
    else:  # The step becomes 3, which stock would load.
        flip_bit(state, state.read_bytes().index(b"K\x02", state.read_bytes().index(b"global_step")) + 1)
    (error,) = lightning(tmp_path, resume=str(state.parent), **options).errors
    assert error.startswith("DamagedCheckpointError") and "meta.pt" in error


def test_fabrics_single_file_stays_its_own(lightning: Runner, losses: list[float], tmp_path: Path) -> None:
    (tmp_path / "checkpoints").mkdir()
    options = {"job": "train_with_fabric", "plugin": False, "sharded": False}
    saved = lightning(tmp_path, steps=2, save_last=True, variables=ON, **options).succeeded()
    resumed = lightning(tmp_path, resume=str(saved.checkpoints / "last.ckpt"), **options).succeeded()
    assert resumed.seen[0]["losses"] == losses[2:]
