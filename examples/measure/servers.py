"""Real storage servers on 127.0.0.1, for measurements and tests: CephFS, and MinIO with a delay.

with cephfs(directory / "ceph", [directory / "node-a", directory / "node-b"]):
    ...
with minio(directory, delay_s=0.03) as variables:
    subprocess.run([..., f"s3://{BUCKET}/run"], env=variables)
"""

import contextlib
import http.client
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from examples.measure import delay

BUCKET = "bench"
_KEY, _SECRET, _REGION = "fast-ckpt-bench", "only-on-this-machine", "us-east-1"
# These are fixed, so that no client looks for a profile or a metadata service.
_S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": _KEY,
    "AWS_SECRET_ACCESS_KEY": _SECRET,
    "AWS_DEFAULT_REGION": _REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CEPH_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
_MINIO_VARIABLES = {
    "MINIO_ROOT_USER": _KEY,
    "MINIO_ROOT_PASSWORD": _SECRET,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_API_DELETE_CLEANUP_INTERVAL": "1s",  # Otherwise deleted objects keep their space for minutes.
}
_BUILT_BY_MAKE = Path(__file__).parents[2] / ".nox/servers/bin"

_START_S = 180
# It has no manager daemon, which is what collects usage, so the filesystem reports a size of 0.
_CEPH_CONFIG = """
[global]
fsid = {fsid}
mon_host = v2:127.0.0.1:{port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = {home}
log_file = {home}/$name.log
osd_pool_default_size = 1
osd_crush_chooseleaf_type = 0

[mon]
public_addr = v2:127.0.0.1:{port}
mon_data = {home}/mon
mon_data_avail_crit = 0

[osd]
osd_data = {home}/osd
osd_objectstore = memstore
memstore_device_bytes = 8000000000

[mds]
mds_data = {home}/mds
mds_tick_interval = 0.1
"""


class _CephCluster:
    def __init__(self, home: Path, cleanup: contextlib.ExitStack) -> None:
        for daemon in ("mon", "osd", "mds"):
            (home / daemon).mkdir(parents=True)
        config = home / "ceph.conf"
        config.write_text(_CEPH_CONFIG.format(fsid=uuid.uuid4(), port=_free_port(), home=home))
        self._variables = os.environ | {"CEPH_CONF": str(config)}
        self._output, self._cleanup = home / "daemons.log", cleanup
        self._daemons: list[subprocess.Popen[bytes]] = []

    def run(self, command: str) -> str:
        done = subprocess.run(
            command.split(), env=self._variables, capture_output=True, text=True, timeout=_START_S
        )
        assert done.returncode == 0, f"{command} failed: {done.stderr}"
        return done.stdout

    def start(self, *command: str | Path) -> None:
        with open(self._output, "ab") as output:
            daemon = subprocess.Popen([*command, "-f"], env=self._variables, stdout=output, stderr=output)
        self._daemons.append(daemon)
        self._cleanup.callback(daemon.wait)
        self._cleanup.callback(daemon.kill)

    def mount(self, directory: Path) -> None:
        directory.mkdir(parents=True)
        self.start("ceph-fuse", directory)
        self._cleanup.callback(subprocess.run, ["umount", "--lazy", directory])
        self.wait_until(directory.is_mount)

    def wait_until(self, is_so: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_S
        while not is_so():
            all_running = all(daemon.poll() is None for daemon in self._daemons)
            assert all_running and time.monotonic() < deadline, self._output.read_text()[-4000:]
            time.sleep(0.2)


@contextlib.contextmanager
def cephfs(home: Path, mounts: Sequence[Path]) -> Iterator[None]:
    """Run one monitor, one metadata server, and one storage daemon that keeps up to 8 GB in memory.

    Each mount is a client of its own, with its own cache. `home` gets the daemons' files and logs.
    """
    assert os.geteuid() == 0, "mounting CephFS needs root"
    with contextlib.ExitStack() as cleanup:
        cluster = _CephCluster(home, cleanup)
        cluster.run("ceph-mon --id a --mkfs")
        cluster.start("ceph-mon", "--id", "a")
        cluster.run("ceph osd create")
        cluster.run("ceph-osd --id 0 --mkfs")
        cluster.start("ceph-osd", "--id", "0")
        for pool in ("metadata", "data"):
            cluster.run(f"ceph osd pool create {pool} 8")
        cluster.run("ceph fs new checkpoints metadata data")
        cluster.start("ceph-mds", "--id", "a")
        cluster.wait_until(lambda: "up:active" in cluster.run("ceph mds stat"))
        for directory in mounts:
            cluster.mount(directory)
        yield


@contextlib.contextmanager
def minio(directory: str | Path, delay_s: float = 0) -> Iterator[dict[str, str]]:
    """Serve an empty `BUCKET` from under `directory`, and yield the whole environment for a client."""
    program = shutil.which("minio") or shutil.which("minio", path=_BUILT_BY_MAKE)
    assert program, "minio (conda-forge's minio-server) is not on the PATH"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "MSC_"))}
    port = _free_port()
    with contextlib.ExitStack() as cleanup:
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="minio-", dir=directory))
        # MinIO takes each directory that it finds in its data for a bucket.
        os.makedirs(f"{home}/data/{BUCKET}")
        options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{home}/certs"]
        server = subprocess.Popen(
            [program, "server", *options, f"{home}/data"], env=inherited | _MINIO_VARIABLES, stdout=sys.stderr
        )
        cleanup.callback(server.wait)
        cleanup.callback(server.kill)
        deadline = time.monotonic() + _START_S
        while not _is_serving(port):
            assert server.poll() is None and time.monotonic() < deadline, "minio did not start"
            time.sleep(0.1)
        if delay_s:
            port = cleanup.enter_context(_delayed(port, delay_s))
        yield inherited | _S3_VARIABLES | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def _delayed(port: int, delay_s: float) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        relay = multiprocessing.get_context("fork").Process(
            target=delay.serve, args=(listener, port, delay_s)
        )
        relay.start()
        try:
            yield listener.getsockname()[1]
        finally:
            relay.kill()
            relay.join()


def _is_serving(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_START_S)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == http.HTTPStatus.OK
        except ConnectionError:
            return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
