"""The files of a DCP directory: each rank's data files, and the `.metadata` that commits them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

from torch.distributed.checkpoint import WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta

from ..errors import SaveError
from ..format.metadata import DATA_SUFFIX, METADATA, data_file_name, new_storage_meta, tag_in
from ..saving.files import SaveFiles, SaveSite
from ..saving.plan import Place, Plan
from ..stores import files
from ..stores.base import CLAIM_SUFFIX, Commit, Store, Target
from ..util.notices import warn_once
from ..util.paths import is_url
from ..util.threads import within
from ..util.torch_private import storage_info


class DcpFiles(SaveFiles):
    """Only a directory's first save uses torch's own names, so that no save overwrites another's files.

    The first rank commits `companions` with `.metadata`. None stands for a file that must not exist.
    """

    def __init__(self, site: SaveSite, companions: Mapping[str, bytes | None]) -> None:
        self.path, self.directory = site.store.path, site.store
        self.data_files: Collection[str] = ()  # of all ranks, on the first rank
        self.metadata: Callable[[], bytes] = bytes  # makes the content of `.metadata`
        self.claims: list[str] = []
        self._site, self._companions = site, companions
        self._commit: Commit | None = None

    def claim(self, *, is_busy: bool) -> bool:
        if is_busy or not self.directory.takes_claims:
            return False
        if self._site.rank:  # This rank's directory may be another than the first rank's.
            return not self.directory.exists(data_file_name(self._site.rank, 0))
        self.claims = [f".{files.token()}{CLAIM_SUFFIX}"]
        return self.directory.claim(self.claims[0])

    def assign_names(self, plan: Plan, tag: int | None) -> None:
        self.names = data_file_names(self._site.rank, len(plan.layout.file_sizes), tag)
        counts = enumerate(plan.file_counts)
        self.data_files = [name for rank, count in counts for name in data_file_names(rank, count, tag)]
        if plan.metadata:
            storage_meta = self._site.storage_meta or storage_meta_for(self.path)
            self.metadata = functools.partial(plan.metadata.content, storage_meta, tag)

    def stage(self) -> None:
        contents = {**self._companions, METADATA: self.metadata()}
        self._commit = self.directory.commit(contents, self.data_files, [*self.names, *self.claims])
        self._commit.stage()

    def publish(self, crcs: Sequence[int]) -> bool:
        commit, self._commit = self._commit, None  # A repeated save keeps this object, but needs no commit.
        assert commit
        if lacks_files := commit.publish(may_lack_files=self._site.may_lack_files):
            warn_once(
                f"a rank has saved into a directory of its own, so {self.path} is a whole checkpoint "
                "only once those are merged. Until then it is not checked, resumed from or counted by keep",
                key="directories apart",
            )
        return lacks_files

    def discard(self, *, with_data_files: bool) -> None:
        if self._commit:
            self._commit.discard()
        if with_data_files:
            has_its_claim = all(map(self.directory.exists, self.claims))
            for name in self.data_files:
                if has_its_claim or tag_in(name):  # Otherwise the name may be another save's by now.
                    self.directory.remove(name)

    def release(self) -> None:
        for name in self.claims:
            self.directory.remove(name)

    def remove_earlier(self) -> None:
        for name in set(self.directory.entries() or ()) - set(self.names):
            if name.startswith(f"__{self._site.rank}_") and name.endswith(DATA_SUFFIX):
                self.directory.remove(name)

    def probe_sharing(self, earlier: Self, target: Target, *, is_written: bool) -> None:
        probe, old = f".link.{files.token()}{files.TEMPORARY_SUFFIX}", earlier.names[0]
        with contextlib.ExitStack() as cleanup:
            if not is_written:
                old = f".source{probe}"
                earlier.directory.create(old, 0, target._replace(backend="buffered")).abandon()
                cleanup.callback(earlier.directory.remove, old)
            cleanup.callback(self.directory.remove, probe)
            self._link(probe, earlier.directory, old)

    def share(self, earlier: Self, number: int, nbytes: int) -> None:
        """A hard link will do, because no data file is ever changed."""
        self._link(self.names[number], earlier.directory, old := earlier.names[number])
        if self.directory.size(self.names[number]) != nbytes:
            raise SaveError(f"{earlier.directory.path_of(old)} has changed since it was written")

    def sync_shared(self) -> None:
        """Each file's count of names has changed."""
        for path in map(self.directory.path_of, self.names):
            within(self.directory.timeout, path, functools.partial(files.sync_file, path))

    def _link(self, name: str, source: Store, source_name: str) -> None:
        if not self.directory.link(name, source, source_name):
            raise SaveError(f"it takes no hard links from {source.path}")


def data_file_names(rank: int, count: int, tag: int | None) -> list[str]:
    return [data_file_name(rank, file, tag) for file in range(count)]


def storage_meta_for(path: str) -> StorageMeta:
    return new_storage_meta(path if is_url(path) else Path(path))


def locate(ranks: list[tuple[list[WriteItem], list[Place]]]) -> list[tuple[MetadataIndex, object]]:
    """Return the `storage_data` for each rank's items and their places."""
    empty, locations = list[tuple[MetadataIndex, object]](), list[tuple[MetadataIndex, object]]()
    for rank, (items, places) in enumerate(ranks):
        names = {file: data_file_name(rank, file) for file in {file for file, _, _ in places}}
        for item, (file, offset, length) in zip(items, places, strict=True):
            # An empty shard may have a real one's offsets, and so its index. The last entry wins.
            is_empty = item.tensor_data and not all(item.tensor_data.chunk.sizes)
            (empty if is_empty else locations).append((item.index, storage_info(names[file], offset, length)))
    return empty + locations
