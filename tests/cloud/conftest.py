import pytest

from tests.support.proxy import Proxy
from tests.training.conftest import pretrain, stock_run  # noqa: F401


@pytest.fixture
def proxy(bucket, monkeypatch):
    """The product goes through it, and `bucket`'s own client does not."""
    with Proxy(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        bucket.variables["AWS_ENDPOINT_URL"] = proxy.endpoint
        yield proxy
