"""The job's nodes: who is where, who keeps whose copies, and how to reach them."""

import contextlib
import fcntl
import functools
import hashlib
import os
import secrets
import socket
import stat

from ..config import FastCkptConfig
from ..errors import ConfigError, SaveError
from ..notices import warn_once
from ..ranks import Ranks
from ..stores.link import Address
from ..stores.peer import PeerDirectory
from ..stores.peer_server import PeerServer
from ..stores.posix import PosixStore
from ..threads import within

ROOT_PREFIX = f"fast-ckpt-{os.getuid()}-"
# A stalled disk or peer holds up training, and staging memory that the next save needs.
_LONGEST_WAIT_S = 30.0
_SIOCGIFADDR = 0x8915


class Nodes:
    """Collective to make. It raises on every rank: `ConfigError` for a shared directory, or `SaveError`."""

    def __init__(self, config: FastCkptConfig, run_identity: str, ranks: Ranks) -> None:
        self.ranks, self._timeout = ranks, min(_LONGEST_WAIT_S, config.timeout / 2)
        self._doing = f"setting up local_dir={config.local_dir}"
        digest = hashlib.sha256(os.fsencode(run_identity)).hexdigest()[:16]
        self.root = PosixStore(os.path.join(config.local_dir or "", ROOT_PREFIX + digest), self._timeout)
        self._patience = config.timeout
        self._secret = ranks.from_first(secrets.token_bytes(32))
        own = ranks.on_each(lambda: within(self._timeout, self.root.path, self._listen), doing=self._doing)
        self._addresses: list[Address] = ranks.from_first(ranks.gather_to_first(own))
        members: dict[str, list[int]] = {}
        for rank, address in enumerate(self._addresses):
            members.setdefault(address.host, []).append(rank)
        self.hosts, self.members = list(members), list(members.values())
        self.own = self.hosts.index(own.host)
        self._place = self.members[self.own].index(ranks.rank)
        self.copies = min(config.replicas, len(self.hosts) - 1)
        if self.copies < config.replicas:
            count = f"{len(self.hosts)} node(s)"
            warn_once(f"this job has {count}, so local checkpoints get {self.copies} copies on other nodes")
        self._check_apart()

    @property
    def is_leader(self) -> bool:
        """The one rank that looks after this node's directory."""
        return self._place == 0

    def keepers(self, node: int) -> list[int]:
        """The other nodes that keep this one's copies."""
        return [(node + distance) % len(self.hosts) for distance in range(1, self.copies + 1)]

    def directory(self, node: int, checkpoint: str) -> PeerDirectory:
        members = self.members[node]
        address = self._addresses[members[self._place % len(members)]]
        return PeerDirectory(address, checkpoint, self._secret, self._timeout)

    def close(self) -> None:
        self._server.close()

    def _listen(self) -> Address:
        os.makedirs(self.root.path, 0o700, exist_ok=True)
        status = os.lstat(self.root.path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise SaveError(f"{self.root.path} is a link, or belongs to another user")
        os.chmod(self.root.path, 0o700)
        ip = _own_ip()
        # Longer than the sender's limit, as a sync save's blocks come at the pace of its own disk.
        self._server = PeerServer(self.root.path, ip, self._secret, self._patience)
        return Address(socket.gethostname(), ip, self._server.port)

    def _check_apart(self) -> None:
        prefix = f".node-{hashlib.sha256(self._secret).hexdigest()[:8]}-"
        own = f"{prefix}{self.own}"

        def look() -> list[str]:
            for node in self.keepers(self.own):
                self.directory(node, "").connect().close()
            marks = [name for name in self.root.entries() or () if name.startswith(prefix) and name != own]
            return [self.hosts[int(name.removeprefix(prefix))] for name in marks]

        def refuse(others: list[str]) -> None:
            if others:
                raise ConfigError(f"it is shared with {others[0]}. Give a directory on each node's own disk")

        try:
            mark = functools.partial(self.root.write, own, b"") if self.is_leader else tuple
            self.ranks.on_each(mark, doing=self._doing)
            others = self.ranks.on_each(look, doing=self._doing)
            self.ranks.on_each(lambda: refuse(others), doing=self._doing, raises=ConfigError)
        finally:
            if self.is_leader:
                self.root.remove(own)


def _own_ip() -> str:
    """On the job's interface: the one that gloo or NCCL is told to use, or that leads to the rendezvous."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        name = os.environ.get(variable, "").split(",")[0].removeprefix("=")
        with socket.socket() as any_socket, contextlib.suppress(OSError):  # no interface has that exact name
            return socket.inet_ntoa(
                fcntl.ioctl(any_socket, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]
            )
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # sends nothing
        return route.getsockname()[0]
