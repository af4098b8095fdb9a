import pytest

from tests.fuzz import readers


@pytest.fixture
def refusal(tmp_path):
    """A reader's message for an input, or "read"."""
    return lambda reader, content: readers.capped(tmp_path, readers.refusal, reader, content) or "read"
