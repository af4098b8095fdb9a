import pytest

from megatron_plugin.timing.reporter import reporter
from megatron_plugin.util import notices


@pytest.fixture(autouse=True)
def _fresh_reporter(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    reporter.__init__()
    yield
    reporter.__init__()
