import contextlib
from collections.abc import Iterator

import pytest

from tests.nemo_plugin.runs import Runner


@pytest.fixture(scope="module")
def jobs(request: pytest.FixtureRequest) -> Iterator[Runner]:
    """Runs the functions of the module that the test module names as `JOBS`."""
    with contextlib.closing(Runner(request.module.JOBS)) as runner:
        yield runner
