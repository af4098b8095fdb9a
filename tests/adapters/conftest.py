import contextlib
from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("tests.adapters.driver")

from tests.adapters.driver import Driver  # noqa: E402
from tests.adapters.drivers.bridge import Bridge  # noqa: E402
from tests.adapters.drivers.file_trainers import FILE_TRAINERS  # noqa: E402
from tests.adapters.drivers.megatron_lm import MegatronLM  # noqa: E402
from tests.adapters.drivers.nemo import Nemo2, Nemo3  # noqa: E402
from tests.adapters.drivers.torchtitan import Torchtitan  # noqa: E402

DRIVERS = [MegatronLM, Bridge, Nemo2, Nemo3, Torchtitan, *FILE_TRAINERS]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, id=kind.__name__, marks=getattr(pytest.mark, kind.marker)) for kind in DRIVERS
    ],
)
def trainer(request: pytest.FixtureRequest) -> Iterator[Driver]:
    with contextlib.closing(request.param()) as driver:
        yield driver
