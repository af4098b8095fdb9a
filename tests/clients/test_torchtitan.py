import pytest

from tests.clients.contract import ClientContract
from tests.clients.jobs import ON, Job, launch

pytestmark = pytest.mark.clients


# The third mode, async_with_pinned_mem, needs a GPU in stock too.
@pytest.fixture(scope="module", params=["disabled", "async"])
def async_mode(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def saved(async_mode: str, tmp_path_factory: pytest.TempPathFactory) -> Job:
    run = tmp_path_factory.mktemp("torchtitan") / "checkpoint"
    return launch(TestTorchtitan.script, run, "save", async_mode, variables=ON)


class TestTorchtitan(ClientContract):
    script = "torchtitan_job.py"
    checkpoints = ("step-{step}",)

    def test_records_say_whether_the_save_was_async(self, saved: Job, async_mode: str) -> None:
        assert {save["asynchronous"] for save in saved.saves()} == {async_mode == "async"}
