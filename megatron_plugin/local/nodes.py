"""The job's nodes: who is where, who keeps whose copies, and how to reach them."""

import contextlib
import errno
import hashlib
import os
import secrets
import socket
import stat
from collections.abc import Iterator

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..errors import ConfigError, FastCkptError, SaveError
from ..stores.link import Address
from ..stores.peer import PeerDirectory
from ..stores.peer_server import PeerServer
from ..stores.posix import PosixStore
from ..util.notices import warn_once
from ..util.threads import within
from . import addresses

ROOT_PREFIX = f"fast-ckpt-{os.getuid()}-"
# A stalled disk or peer holds up training, and staging memory that the next save needs.
_LONGEST_WAIT_S = 30.0


class Nodes:
    """Collective to make. It raises on every rank: `ConfigError` for a shared directory, or `SaveError`."""

    def __init__(self, config: FastCkptConfig, run_identity: str, ranks: Ranks) -> None:
        self.ranks, self._timeout = ranks, min(_LONGEST_WAIT_S, config.timeout / 2)
        self._doing = f"setting up local_dir={config.local_dir}"
        digest = hashlib.sha256(os.fsencode(run_identity)).hexdigest()[:16]
        self.root = PosixStore(os.path.join(config.local_dir or "", ROOT_PREFIX + digest), self._timeout)
        self._patience = config.timeout
        self._secret = ranks.from_first(secrets.token_bytes(32))
        self.job = hashlib.sha256(self._secret).hexdigest()[:8]  # a name that no other job has
        ip = self._own_ip()
        own = ranks.on_each(lambda: self._listen(ip), doing=self._doing)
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
        try:
            self._check_apart()
        except FastCkptError:
            self.close()
            raise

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

    def make_root(self) -> None:
        """Make this node's directory if need be, for this user alone."""

        def make() -> None:
            os.makedirs(self.root.path, 0o700, exist_ok=True)
            status = os.lstat(self.root.path)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
                raise SaveError(f"{self.root.path} is a link, or belongs to another user")
            os.chmod(self.root.path, 0o700)

        within(self._timeout, self.root.path, make)

    def _own_ip(self) -> str:
        def look() -> tuple[str | None, str]:
            named = addresses.named_ip()
            return named, named or addresses.routed_ip()

        ranks, host = self.ranks, socket.gethostname()
        named, ip = ranks.on_each(lambda: within(self._timeout, host, look), doing=self._doing)
        ips = ranks.from_first(dict(ranks.gather_to_first((host, ip))))
        others = [other for name, other in ips.items() if name != host]
        return ranks.on_each(lambda: named or addresses.reachable_ip(ip, others), doing=self._doing)

    def _listen(self, ip: str) -> Address:
        with _unless_full():
            self.make_root()
        # Longer than the sender's limit, as a sync save's blocks come at the pace of its own disk.
        self._server = PeerServer(self.root.path, ip, self._secret, self._patience)
        return Address(socket.gethostname(), ip, self._server.port)

    def _check_apart(self) -> None:
        prefix = f".node-{self.job}-"
        own = f"{prefix}{self.own}"

        def mark() -> None:
            if self.is_leader and self.root.exists(""):
                with _unless_full():
                    self.root.write(own, b"")

        def look() -> list[str]:
            for node in self.keepers(self.own):
                self.directory(node, "").connect().close()
            marks = [name for name in self.root.entries() or () if name.startswith(prefix) and name != own]
            return [self.hosts[int(name.removeprefix(prefix))] for name in marks]

        def refuse(others: list[str]) -> None:
            if others:
                raise ConfigError(f"it is shared with {others[0]}. Give a directory on each node's own disk")

        try:
            self.ranks.on_each(mark, doing=self._doing)
            others = self.ranks.on_each(look, doing=self._doing)
            self.ranks.on_each(lambda: refuse(others), doing=self._doing, raises=ConfigError)
        finally:
            if self.is_leader:
                self.root.remove(own)


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    """A node whose disk is full can still resume from the others."""
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
