"""`--fast-ckpt-check-resume` at other layouts and with other options. tests/adapters has the plain case."""

from pathlib import Path
from typing import Any

import pytest

from tests.support.pretrain import Pretrain, Run, json_lines
from tests.training.conftest import DATA_PARALLEL

pytestmark = pytest.mark.training

CHECK = "--fast-ckpt-check-resume"


def resume(pretrain: Pretrain, saved: Run, directory: Path, arguments: str, **options: Any) -> Run:
    """It resumes from step 6, saves nothing, and logs in its own directory."""
    source = f"--load {saved.checkpoints} --ckpt-step 6 --save '' --fast-ckpt-log-file {directory}/log"
    return pretrain(directory, f"--fast-ckpt {source} {arguments}", **options).succeeded()


def check_of(run: Run) -> dict[str, Any]:
    (check,) = (line for line in json_lines(run.directory / "log") if line["event"] == "resume_check")
    return check


def test_at_another_layout_nothing_differs_and_no_loss_changes(pretrain: Pretrain, tmp_path: Path) -> None:
    """The vocabulary's padding changes with the layout, and the optimizer is gathered to be compared."""
    job = f"{DATA_PARALLEL} --dist-ckpt-optim-fully-reshardable --swiglu --no-bias-swiglu-fusion"
    saved = pretrain(tmp_path / "saved", f"{job} --fast-ckpt --pipeline-model-parallel-size 2").succeeded()
    job += " --tensor-model-parallel-size 2"
    checked = resume(pretrain, saved, tmp_path / "checked", f"{job} {CHECK}")
    check = check_of(checked)
    assert (check["resume_mismatches"], check["notes"]) == (0, ""), checked.output
    assert (
        check["bytes_read"] > 0 and checked.losses == resume(pretrain, saved, tmp_path / "plain", job).losses
    )


def test_with_fewer_ranks_the_optimizers_padding_is_no_mismatch(
    pretrain: Pretrain, fast_run: Run, tmp_path: Path
) -> None:
    run = resume(pretrain, fast_run, tmp_path, f"{DATA_PARALLEL} {CHECK}", ranks=1)
    assert (check_of(run)["resume_mismatches"], check_of(run)["notes"]) == (0, ""), run.output


@pytest.mark.parametrize(
    ("option", "words"),
    [("--no-load-optim", "--no-load-optim"), ("--finetune --exit-interval 1", "fine-tuning")],
    ids=["no optimizer", "fine-tuning"],
)
def test_what_the_user_leaves_out_is_listed_and_is_no_fault(
    pretrain: Pretrain, fast_run: Run, tmp_path: Path, option: str, words: str
) -> None:
    run = resume(pretrain, fast_run, tmp_path, f"{DATA_PARALLEL} {CHECK} {option}")
    check = check_of(run)
    assert check["resume_mismatches"] == 0 < check["tensors"], run.output
    assert check["notes"] == f"Not loaded, as asked: the optimizer and its schedule ({words})."
