import pytest

from tests.support import interrupts
from tests.support.ranks import Ranks

pytestmark = pytest.mark.cloud


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("front", ["Timed", "TimedAsync", "Dcp", "DcpAsync"])
def test_after_an_interrupt_at_any_line_a_checkpoint_loads_and_the_next_save_works(
    tmp_path, s3_server, front
):
    with Ranks(interrupts.sweep, 1, front, tmp_path, s3_server) as ranks:
        (raised,) = ranks.results(seconds=3600)
    print(f"{raised} interrupts")
    assert raised >= interrupts.SAMPLE
