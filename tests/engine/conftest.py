import pytest

from megatron_plugin import notices
from megatron_plugin.engine.resources import shared_resources


@pytest.fixture(autouse=True)
def fresh_process():
    """Forget what earlier tests' filesystems refused, and which warnings were given."""
    notices._given.clear()
    shared_resources.cache_clear()
