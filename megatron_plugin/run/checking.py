"""The check of a checkpoint that a trainer's own code is about to load."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ..distributed.ranks import Ranks
from ..engine import budget
from ..errors import DamagedCheckpointError, LoadError
from ..format.manifest import STEP_MANIFEST
from ..integrity.checkup import check_share
from ..integrity.formats.step import read_step_manifest
from ..integrity.formats.torch_file import is_zip
from ..stores.posix import PosixStore
from ..torchfiles.image import FileImage
from ..util.notices import warn_once
from ..util.paths import absolute, parent_and_name

IsChosen = Callable[[str], bool]  # It gets a file's path.
_MEMORY_SHARE = 0.5  # of what is free, for all ranks of a node


class CheckedFiles:
    """The ranks share the files. Each keeps in memory those that it will load, and so reads them only once.

    The others stay in the page cache, where the trainer's own loader finds them.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._images: dict[str, FileImage] = {}
        self.nbytes = 0  # that this rank has read

    def check(self, ranks: Ranks, is_needed: IsChosen, is_kept: IsChosen) -> None:
        """Damage raises on every rank."""
        to_keep, room = list[str](), _MEMORY_SHARE * budget.free_memory() / budget.local_ranks()

        def is_mine(file: str, number: int) -> bool:
            nonlocal room
            if number % ranks.size != ranks.rank or not is_needed(file):
                return False
            if is_kept(file) and (size := _size_if_loadable(file)) and size < room:
                room -= size
                to_keep.append(file)
                return False
            return True

        def check() -> None:
            folder, name = parent_and_name(self._path)
            found = check_share(PosixStore(folder, self._timeout), name, is_mine)
            for problem in found.problems:
                if (
                    problem.file == self._path
                    or problem.file.endswith(STEP_MANIFEST)
                    or is_needed(problem.file)
                ):
                    raise DamagedCheckpointError(str(problem))
            images = self._images = self._read(to_keep)
            for file in (*found.unchecked_files, *(path for path in images if not images[path].has_checksum)):
                warn_once(f"{file} has no checksum, so it is loaded unchecked", key="no checksum")
            self.nbytes = found.nbytes + sum(image.size for image in images.values())

        ranks.on_each(check, doing=f"checking {os.path.basename(self._path)}", raises=LoadError)

    def torch_load(self, file: Any, *args: Any, **options: Any) -> Any:
        """Stands in for `torch.load`. `file` is a path, or a file that has one."""
        if image := self._take(getattr(file, "path", file)):
            return image.torch_load(*args, **options)
        return torch.load(file, *args, **options)

    def safetensors(self, path: Any) -> dict[str, torch.Tensor] | None:
        """The file's tensors on the CPU, or None if the library must load it."""
        return image.safetensors() if (image := self._take(path)) else None

    def _take(self, path: Any) -> FileImage | None:
        return self._images.pop(absolute(path), None) if isinstance(path, str | os.PathLike) else None

    def _read(self, files: list[str]) -> dict[str, FileImage]:
        step = PosixStore(self._path, self._timeout)
        manifest = read_step_manifest(step) if files and step.exists(STEP_MANIFEST) else None
        crcs = {step.path_of(name): it.crc for name, it in manifest.members.items()} if manifest else {}
        return {
            file: FileImage(PosixStore(folder, self._timeout), name, crcs.get(file))
            for file in files
            for folder, name in [os.path.split(file)]
        }


def _size_if_loadable(path: str) -> int:
    """Zero for a file that is missing or in another format, which the usual check then reports or accepts."""
    try:
        return os.path.getsize(path) if path.endswith(".safetensors") or is_zip(path) else 0
    except OSError:
        return 0
