import json
import sys
from pathlib import Path

import pytest

from tests.clients.contract import ClientContract
from tests.clients.jobs import OFF, ON, SAVED_STEPS, Job, launch
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.clients

# Ray probes an outside address when it starts.
ONLY_LOOPBACK = ["unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]


def on_ray(script: str, run: Path, action: str, *, driver: dict[str, str], actors: dict[str, str]) -> Job:
    variables = driver | {"RAY_USAGE_STATS_ENABLED": "0"}
    return launch(script, run, action, json.dumps(actors), variables=variables, launcher=ONLY_LOOPBACK)


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Job:
    run = tmp_path_factory.mktemp("ray") / "run"
    return on_ray(TestRay.script, run, "save", driver=ON | {"FAST_CKPT_FOLLOW": str(run)}, actors=ON)


class TestRay(ClientContract):
    script = "ray_job.py"
    checkpoints = ("global_step_{step}/actor",)

    def resume(self, run: Path, variables: dict[str, str]) -> Job:
        return on_ray(self.script, run, "resume", driver=OFF, actors=variables)

    def test_the_drivers_wandb_run_gets_a_row_for_each_of_the_actors_saves(self, saved: Job) -> None:
        rows = read_run(saved.directory).rows("ckpt/step")
        assert [row["ckpt/step"] for row in rows] == SAVED_STEPS
        for row, save in zip(rows, saved.saves(), strict=True):
            for name in ("blocked_s", "durable_s", "bytes", "throughput_gb_s"):
                assert row[f"ckpt/{name}"] == save[name]

    def test_the_drivers_own_rows_stay_as_they_are(self, saved: Job) -> None:
        rows = read_run(saved.directory).rows("reward")
        assert [(row["_step"], row["reward"]) for row in rows] == [(step, step / 2) for step in range(1, 24)]
