"""The local steps of a run in a bucket, when another job uses the same `local_dir`."""

import pytest

from tests.support.nodes import local_steps
from tests.support.trainer import Trainer

pytestmark = pytest.mark.cloud


def test_a_second_job_leaves_them_until_their_run_has_passed_them(bucket, tmp_path, one_rank):
    def start(run):
        trainer = Trainer(run, local_dir=tmp_path / "node", local_interval=1)
        version = trainer.resume()
        trainer.tier.expect(0)
        return trainer, version

    (first := start(url := f"{bucket.url}/run")[0]).save_locally(1, 7)
    start(tmp_path / "second")[0].save(1, 1)
    assert start(url)[1] == 7
    first.save(2, 8)
    start(tmp_path / "second")
    assert local_steps(tmp_path / "node") == []
