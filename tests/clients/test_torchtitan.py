import pytest

from tests.clients.contract import ClientContract
from tests.clients.jobs import ON, Job, launch

pytestmark = pytest.mark.clients


# These jobs start through torchrun and the `.pth` file. test_torchtitan_runs.py has the other modes.
@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Job:
    run = tmp_path_factory.mktemp("torchtitan") / "checkpoint"
    return launch(TestTorchtitan.script, run, "save", "async", variables=ON)


class TestTorchtitan(ClientContract):
    script = "torchtitan_job.py"
    checkpoints = ("step-{step}",)

    def test_records_say_whether_the_save_was_async(self, saved: Job) -> None:
        assert {save["asynchronous"] for save in saved.saves()} == {True}
