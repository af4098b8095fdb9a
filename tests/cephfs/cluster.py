"""A real CephFS on 127.0.0.1: one monitor, one metadata server, and one storage daemon that uses memory."""

import contextlib
import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tests.support.nodes import free_port

_START_S = 180
# It has no manager daemon, which is what collects usage, so the filesystem reports a size of 0.
_CONFIG = """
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
memstore_device_bytes = 2000000000

[mds]
mds_data = {home}/mds
mds_tick_interval = 0.1
"""


class _Cluster:
    def __init__(self, home: Path, cleanup: contextlib.ExitStack) -> None:
        for daemon in ("mon", "osd", "mds"):
            (home / daemon).mkdir(parents=True)
        config = home / "ceph.conf"
        config.write_text(_CONFIG.format(fsid=uuid.uuid4(), port=free_port(), home=home))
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
    """Each mount is a client of its own, with its own cache. `home` gets the daemons' files and logs."""
    assert os.geteuid() == 0, "mounting CephFS needs root"
    with contextlib.ExitStack() as cleanup:
        cluster = _Cluster(home, cleanup)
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
