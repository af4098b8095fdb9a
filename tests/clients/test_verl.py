import pytest

from tests.clients.contract import ClientContract
from tests.clients.jobs import ON, SAVED_STEPS, Job, launch

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module", params=["sync", "async"])
def mode(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def saved(mode: str, tmp_path_factory: pytest.TempPathFactory) -> Job:
    return launch(TestVerl.script, tmp_path_factory.mktemp("verl") / "run", "save", mode, variables=ON)


class TestVerl(ClientContract):
    script = "verl_job.py"
    checkpoints = tuple(
        f"global_step_{{step}}/actor/{part}/dist_ckpt" for part in ("model", "optimizer", "extra")
    )

    def test_records_say_whether_the_save_was_queued(self, saved: Job, mode: str) -> None:
        assert {save["asynchronous"] for save in saved.saves()} == {mode == "async"}

    def test_the_tracker_is_the_trainers_own(self, saved: Job) -> None:
        assert (saved.run / "latest_checkpointed_iteration.txt").read_text() == str(SAVED_STEPS[-1])
        assert [path.parent for path in saved.run.rglob("latest_*")] == [saved.run]
