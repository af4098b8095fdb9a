import pytest

from tests.clients.contract import ClientContract
from tests.clients.jobs import ON, Job, launch

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Job:
    return launch(TestAccelerate.script, tmp_path_factory.mktemp("accelerate") / "run", "save", variables=ON)


class TestAccelerate(ClientContract):
    script = "accelerate_job.py"
    checkpoints = ("checkpoint-{step}/pytorch_model_fsdp_0", "checkpoint-{step}/optimizer_0")
