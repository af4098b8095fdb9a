"""One checkpoint's directory on this node, which holds only some of its files."""

from collections.abc import Collection, Hashable, Mapping

from . import files
from .base import Target
from .input_file import InputFile
from .peer import PeerDirectory
from .peer_server import make_private
from .posix import PosixStore


class NodeStore(PosixStore):
    """It is new for each save, and a manifest marks it as whole, so its own commit has no rules."""

    def __init__(
        self, path: str, timeout: float | None, elsewhere: Mapping[str, PeerDirectory] | None = None
    ) -> None:
        super().__init__(path, timeout)
        self.data_files: list[str] = []  # of all ranks, once the first has staged its commit
        self._elsewhere = elsewhere or {}

    def child(self, name: str) -> "NodeStore":
        inside = {
            file.removeprefix(f"{name}/"): peer.child(name)
            for file, peer in self._elsewhere.items()
            if file.startswith(f"{name}/")
        }
        return NodeStore(self.path_of(name), self.timeout, inside)

    def make(self) -> Hashable:
        self._bounded("", make_private)
        return super().make()

    def claim(self, name: str) -> bool:
        """No other save uses this directory, so it needs no file that says so."""
        return True

    def create(self, name: str, size: int, target: Target) -> files.NewFile:
        return files.NewFile(self.path_of(name), direct=target.backend == "direct", reserve=size, mode=0o600)

    def open(self, name: str, *, uncached: bool = False) -> InputFile:
        return (
            self._elsewhere[name].open(name)
            if name in self._elsewhere
            else super().open(name, uncached=uncached)
        )

    def commit(
        self, contents: Mapping[str, bytes | None], data_files: Collection[str], own_files: Collection[str]
    ) -> "_SmallFiles":
        self.data_files = sorted(data_files)
        return _SmallFiles({self.path_of(name): content for name, content in contents.items() if content})


class _SmallFiles:
    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self._contents = contents

    def stage(self) -> None:
        for path, content in self._contents.items():
            files.replace_durably(path, content)

    def publish(self, *, may_lack_files: bool = False) -> bool:
        """The tier does that. Other ranks' files belong on their own nodes, so none is lacking."""
        return False

    def discard(self) -> None:
        """The tier removes the directory."""
