from collections.abc import Iterator

import pytest

from tests.support.pretrain import Pretrain, Run

DATA_PARALLEL = "--bf16 --use-distributed-optimizer"
ASYNC = "--async-save"
WRITE_DELAY_S = 0.2
# Far longer than a step, so that each save is still in flight at the next one.
ASYNC_WRITE_DELAY_S = 0.5


@pytest.fixture(scope="session")
def pretrain() -> Iterator[Pretrain]:
    pretrain = Pretrain()
    yield pretrain
    pretrain.close()


@pytest.fixture(scope="session")
def stock_run(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """The reference: seven steps without the plugin, saved at 3, 6 and, as the final save, 7."""
    return pretrain(tmp_path_factory.mktemp("stock"), DATA_PARALLEL, plugin=False).succeeded()


@pytest.fixture(scope="session")
def fast_run(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """The same job with the flag, on slow storage. Copy its checkpoints before changing them."""
    directory, arguments = tmp_path_factory.mktemp("fast"), f"{DATA_PARALLEL} --fast-ckpt"
    return pretrain(directory, arguments, write_delay_s=WRITE_DELAY_S, trace_files=True).succeeded()


@pytest.fixture(scope="session")
def async_run(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> Run:
    directory, arguments = tmp_path_factory.mktemp("async"), f"{DATA_PARALLEL} --fast-ckpt {ASYNC}"
    return pretrain(directory, arguments, write_delay_s=ASYNC_WRITE_DELAY_S, trace_files=True).succeeded()
