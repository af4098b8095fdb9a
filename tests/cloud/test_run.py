"""The public `Run` in a bucket."""

import pytest

from megatron_plugin import Run
from tests.run.loops import restart, resume, save, weights

pytestmark = pytest.mark.cloud


def test_steps_are_committed_replaced_and_deleted_in_a_bucket(bucket):
    url = f"{bucket.url}/run"
    with Run(url, keep=2) as run:
        assert resume(run) == (0, None)
        with pytest.raises(KeyError), run.step(1) as step:
            step.save(weights(1), "weights")
            raise KeyError
        for version, number in enumerate((2, 3, 4, 4)):
            save(run, number, version, asynchronous=version % 2 == 1)
    assert {key.split("/")[1] for key in bucket.listing("run/step-")} == {"step-3", "step-4-v2"}
    assert restart(url) == (4, 3)
    bucket.delete("run/step-4-v2/notes.json")
    assert restart(url) == (3, 1)
