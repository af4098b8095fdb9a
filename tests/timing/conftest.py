import pytest

from megatron_plugin import notices
from megatron_plugin.timing.reporter import reporter


@pytest.fixture(autouse=True)
def _fresh_reporter(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    reporter.__init__()
    yield
    reporter.__init__()
