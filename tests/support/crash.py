"""Records file operations, and rebuilds what a kill or a power loss after any of them would leave."""

import contextlib
import fcntl
import os
import pickle
import threading
from dataclasses import dataclass, field

from .faults import intercept, path_of


@contextlib.contextmanager
def recording(root, journal):
    """All ranks and threads append to one journal, in the order in which their operations succeeded."""
    fd, threads = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT), threading.Lock()

    @contextlib.contextmanager
    def alone():
        """Or another thread could use a new name before the journal has it."""
        with threads:
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)

    def note(call):
        @alone()
        def run(real, target, *rest, dir_fd=None, **keywords):
            path = path_of(rest[0] if call == "symlink" else target)
            path = os.path.join(path_of(dir_fd), path) if dir_fd is not None else path
            result = real(target, *rest, **keywords, **({} if dir_fd is None else {"dir_fd": dir_fd}))
            details = {"pwrite": lambda: (bytes(rest[0][:result]), rest[1]), "symlink": lambda: (target,)}
            details["replace"] = details["rename"] = lambda: (os.path.relpath(rest[0], root),)
            if f"{path}/".startswith(f"{root}/") and (call != "open" or rest[0] & os.O_CREAT):
                os.write(fd, pickle.dumps((call, os.path.relpath(path, root), *details.get(call, tuple)())))
            return result

        return intercept(call, run, where=bool)

    with contextlib.ExitStack() as stack:
        for call in ("open", "pwrite", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir", "symlink"):
            stack.enter_context(note(call))
        yield lambda *mark: os.write(fd, pickle.dumps(("mark", *mark)))


def read_journal(journal):
    with open(journal, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)


@dataclass
class _Node:
    now: object  # a file's bytes, a directory's entries, or a link's target
    synced: object
    history: list = field(default_factory=list)  # a directory's changes since its last fsync


class Disk:
    def __init__(self):
        self._root = _Node({}, {})

    def _find(self, path):
        node = self._root
        for name in filter(lambda name: name not in ("", "."), path.split("/")):
            node = node.now[name]
        return node

    def _set(self, path, node):
        folder, name = self._find(os.path.dirname(path)), os.path.basename(path)
        folder.now = {key: value for key, value in (folder.now | {name: node}).items() if value}
        folder.history.append((name, node))

    def apply(self, call, path, *details):
        if call == "pwrite":
            node, (content, offset) = self._find(path), details
            node.now = node.now.ljust(offset, b"\0")[:offset] + content + node.now[offset + len(content) :]
        elif call == "fsync":
            node = self._find(path)
            node.synced, node.history = node.now, []
        elif call in ("replace", "rename"):
            self._set(details[0], self._find(path))
            self._set(path, None)
        elif call in ("unlink", "rmdir"):
            self._set(path, None)
        else:
            content = {"open": b"", "mkdir": {}}.get(call, *details[:1])
            self._set(path, _Node(content, content))

    def write_out(self, path, *, keeps_data, keeps_name, node=None):
        """`keeps_name()` decides for each change of a directory that was not synced whether it survives."""
        node = node or self._root
        if isinstance(node.now, str):
            path.symlink_to(node.now)
        elif isinstance(node.now, bytes):
            path.write_bytes(node.now if keeps_data else node.synced)
        else:
            path.mkdir()
            entries = node.synced | {name: child for name, child in node.history if keeps_name()}
            for name, child in entries.items():
                if child:
                    self.write_out(path / name, keeps_data=keeps_data, keeps_name=keeps_name, node=child)
