"""Keeps tests off the network, and runs those that the installed frameworks allow.

A test whose framework is absent is deselected, not skipped, so that a skip always means a problem.
"""

import importlib.metadata
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import pytest

from tests.support import buckets

# Set at import, so that collection and every child process see them.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
# Many short jobs import the same modules: let them keep what they compile.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for _name in [
    name for name in os.environ if name.startswith(("FAST_CKPT", "AWS_", "AZURE_", "GOOGLE_", "MSC_"))
]:
    del os.environ[_name]
# A test that forgot its bucket must find no real one.
os.environ.update(buckets.s3_variables("http://127.0.0.1:1"))


def _has_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _has_nemo(major: int) -> bool:
    return _has_module("nemo") and importlib.metadata.version("nemo-toolkit").startswith(f"{major}.")


FRAMEWORKS: dict[str, Callable[[], bool]] = {
    "training": lambda: _has_module("megatron.training"),
    "nemo2": lambda: _has_nemo(2),
    "nemo3": lambda: _has_nemo(3),
    "lightning": lambda: _has_module("lightning"),
    "bridge": lambda: _has_module("megatron.bridge"),
    "clients": lambda: all(map(_has_module, ("torchtitan", "verl", "ray", "accelerate"))),
    "trainers": lambda: all(map(_has_module, ("deepspeed", "peft", "trl"))),
    "cloud": lambda: _has_module("obstore") and _has_module("boto3"),
    "azurite": lambda: _has_module("azure.storage.blob") and _has_module("obstore"),
    "msc": lambda: _has_module("multistorageclient"),
    "reflinks": lambda: "TEST_REFLINKS" in os.environ,
    "torchao": lambda: _has_module("torchao"),
    "nvrx": lambda: _has_module("nvidia_resiliency_ext"),
}


@cache
def _is_absent(marker: str) -> bool:
    return marker in FRAMEWORKS and not FRAMEWORKS[marker]()


class Requirement:
    """Fails a run in which a test was skipped, or in which no test of a required marker ran."""

    def __init__(self, markers: set[str]) -> None:
        self.unseen = markers
        self.skipped: list[str] = []

    def problems(self) -> list[str]:
        unseen = [f"no test marked {marker!r} ran" for marker in sorted(self.unseen)]
        return unseen + [f"{test} was skipped" for test in self.skipped]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped.append(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            self.skipped.append(report.nodeid)

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self.unseen -= {marker.name for marker in item.iter_markers()}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.problems() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for problem in self.problems():
            terminalreporter.write_line(f"--require: {problem}", red=True)


@pytest.fixture(autouse=True)
def fresh_process() -> None:
    """Forget who asked for us, what filesystems refused, which warnings were given, and saves' times."""
    if state := sys.modules.get("megatron_plugin.patching.switch_state"):
        state.asked = False
    if timing := sys.modules.get("megatron_plugin.timing.reporter"):
        timing.reporter._watch = timing.Watch()
    if notices := sys.modules.get("megatron_plugin.util.notices"):
        notices._given.clear()
    if resources := sys.modules.get("megatron_plugin.engine.resources"):
        resources.shared_resources.cache_clear()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--require",
        metavar="MARKER[,MARKER]",
        help="fail if no test of one of these markers ran, or if any test was skipped",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (markers := config.getoption("require")) is not None:
        config.pluginmanager.register(Requirement(set(filter(None, markers.split(",")))))


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Lets a module with `pytestmark = pytest.mark.FRAMEWORK` import that framework at its top."""
    if not collection_path.match("test_*.py"):
        return None
    line = re.search(r"^pytestmark = .*", collection_path.read_text(), re.MULTILINE)
    if line and any(map(_is_absent, re.findall(r"mark\.(\w+)", line[0]))):
        return True
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    absent = {item for item in items if any(_is_absent(marker.name) for marker in item.iter_markers())}
    config.hook.pytest_deselected(items=list(absent))
    items[:] = [item for item in items if item not in absent]


@pytest.fixture(scope="module")
def one_rank() -> Iterator[None]:
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.reflinks)])
def reflinks(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[tuple[Path, bool]]:
    """A directory, and whether its reflinks are real. If not, the test needs `faults.imitate_reflinks`."""
    if request.param == "imitated":
        yield tmp_path, False
        return
    with tempfile.TemporaryDirectory(dir=os.environ["TEST_REFLINKS"]) as directory:
        yield Path(directory), True


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with buckets.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_server: str, monkeypatch: pytest.MonkeyPatch) -> buckets.Bucket:
    """A new one, with this process's variables set for it. Ranks of a fork server need `bucket.variables`."""
    for name, value in buckets.s3_variables(s3_server).items():
        monkeypatch.setenv(name, value)
    return buckets.Bucket(s3_server)


@pytest.fixture(scope="session")
def azure_server() -> Iterator[str]:
    with buckets.azurite() as connection:
        yield connection


@pytest.fixture
def container(azure_server: str, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_server)
    return buckets.new_container(azure_server)
