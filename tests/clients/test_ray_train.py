"""Ray Train, whose two workers each save into a directory of their own."""

from pathlib import Path

import pytest

from tests.clients.jobs import OFF, ON, SAVED_STEPS, Job, assert_we_wrote
from tests.clients.test_ray import on_ray
from tests.support.commands import report, stock_tensors
from tests.support.tensors import assert_same_bits

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore:torch.distributed is")]

WARNING = "directory of its own"


def fit(run: Path, action: str, switch: dict[str, str]) -> Job:
    workers = switch | {"TMPDIR": str(run.parent)}
    return on_ray("ray_train_job.py", run, action, driver=OFF, actors=workers)


@pytest.fixture(scope="module")
def stock(tmp_path_factory: pytest.TempPathFactory) -> Job:
    return fit(tmp_path_factory.mktemp("stock") / "run", "save", OFF)


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Job:
    return fit(tmp_path_factory.mktemp("ours") / "run", "save", ON)


def test_it_trains_as_stock_does_with_one_warning(saved: Job, stock: Job) -> None:
    assert saved.values() == stock.values()
    assert saved.output.count(WARNING) == 1, saved.output
    assert "fast-ckpt" not in stock.output


@pytest.mark.parametrize("step", SAVED_STEPS)
def test_our_writer_wrote_what_ray_merged_and_stock_reads_it(saved: Job, stock: Job, step: int) -> None:
    assert_we_wrote(merged := saved.run / f"step-{step}")
    assert_same_bits(stock_tensors(merged), stock_tensors(stock.run / f"step-{step}"))
    assert [found["status"] for found in report("verify", merged)["checkpoints"]] == ["whole"]


def test_it_resumes_to_the_losses_and_the_state_of_an_unbroken_run(saved: Job, stock: Job) -> None:
    resumed = fit(saved.run, "resume", ON)
    assert resumed.output.count("fast-ckpt: loaded") == 1, resumed.output
    earlier = {f"['losses'][{step}]" for step in range(1, SAVED_STEPS[-1] + 1)}
    for values, unbroken in zip(resumed.values(), stock.values(), strict=True):
        assert "['losses'][23]" in values
        assert values == {key: value for key, value in unbroken.items() if key not in earlier}
