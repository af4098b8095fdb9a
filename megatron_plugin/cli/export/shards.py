"""Exports a checkpoint in its own format, by copying its files' pages."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator

from ...errors import FastCkptError, describe
from ...format import names
from ...format.index import Extent
from ...format.layout import PAGE, round_up
from ...format.metadata import DATA_SUFFIX, METADATA, data_file_name, new_tag
from ...format.pickle_graph import without_entries
from ...format.reindex import new_metadata
from ...integrity.block_threads import BLOCK_BYTES, BlockOutput, BlockThreads
from ...integrity.formats.base import Progress
from ...integrity.scan import FileBlock, Scan, blocks_of, requests_by_file
from ...stores import Store
from ...stores.files import TEMPORARY_SUFFIX
from ...stores.lock import LOCK_FILE
from ..source import Source
from .destination import ExportDestination

# They belong to one save, so they change together with `.metadata`.
_COMPANIONS = (
    *(names.FORMAT_FILE, names.COMMON_FILE, names.LIGHTNING_STATE),
    *(names.TRAIN_STATE, names.RUN_CONFIG, names.INTEGRITY_FILE),
)
_WITH_TRAINING_STATE = (names.COMMON_FILE, names.LIGHTNING_STATE)


def export_shards(
    source: Source, destination: ExportDestination, progress: Progress, *, weights_only: bool
) -> None:
    def write() -> tuple[dict[str, bytes | None], list[str]]:
        with BlockThreads(source.data, destination.data) as threads:
            copy = _ShardCopy(source, destination, threads, weights_only)
            companions = copy.companions()
            metadata = copy.data_files(progress)
            source.began.unless_replaced(tuple)  # before anything in DST is replaced
            copy.other_files(source.place.store, destination.checkpoint, set())
        return companions | {METADATA: metadata}, copy.names

    contents, data_files = source.began.unless_replaced(write)
    destination.nbytes += sum(len(content or b"") for content in contents.values())
    destination.data.make()
    commit = destination.data.commit(contents, data_files, data_files)
    commit.stage()
    # A commit that fails removes its files, unless `.metadata` may have arrived.
    with destination.committing(may_have_arrived=lambda: destination.data.exists(data_files[0])):
        commit.publish()
    destination.point_trackers()


class _ShardCopy:
    def __init__(
        self, source: Source, destination: ExportDestination, threads: BlockThreads, weights_only: bool
    ) -> None:
        self.names: list[str] = []
        self._source, self._destination, self._threads = source, destination, threads
        self._weights_only, self._tag = weights_only, new_tag()
        self._present = set(source.data.entries() or ())
        listed = source.index.file_ends.keys()
        unlisted = {name for name in self._present - listed if name.endswith(DATA_SUFFIX)}
        # Stock leaves one for each writer thread without work, and its manifest has their hashes too.
        self._empty = {name for name in unlisted if not weights_only and not source.data.size(name)}
        # No file that a committed `.metadata` names may be written over.
        is_free = (listed | self._empty).isdisjoint(destination.data.entries() or ())
        is_usual = all(name.endswith(DATA_SUFFIX) and "/" not in name for name in listed)
        self._is_exact = is_free and is_usual and not weights_only
        self._keeps_hashes = self._is_exact and unlisted == self._empty
        if not self._is_exact:
            source.refuse_compressed()
        # Where each block goes, by its id: the new file, the offset there, and which of its bytes.
        self._places: dict[int, tuple[BlockOutput, int, range]] = {}

    def companions(self) -> dict[str, bytes | None]:
        store, contents = self._source.data, dict[str, bytes | None].fromkeys(_COMPANIONS)
        for name in self._present.intersection(_COMPANIONS):
            contents[name] = content = store.read(name, store.size(name))
            if self._weights_only and name in _WITH_TRAINING_STATE:
                contents[name] = self._weights_of(content, name)
        if contents[names.INTEGRITY_FILE] and not self._keeps_hashes:
            contents[names.INTEGRITY_FILE] = None
            self._destination.notes.append(
                f"{names.INTEGRITY_FILE} is left out, as the files that it lists change"
            )
        return contents

    def data_files(self, progress: Progress) -> bytes:
        """Returns the `.metadata` that lists them."""
        source, index, moved = self._source, self._source.index, dict[Extent, Extent]()
        if self._weights_only and (common := index.objects.get(names.COMMON_KEY)):
            moved[common] = self._write_common_state(common)
            index = dataclasses.replace(
                index, objects={k: e for k, e in index.objects.items() if e != common}
            )
        blocks = list[FileBlock]()
        for name, requests in requests_by_file(index).items():
            size = source.data.size(name)
            in_file = list(blocks_of(requests, size, PAGE))
            blocks += self._place_as_is(in_file, size) if self._is_exact else self._pack(in_file, moved)
        scan = Scan(self._threads, source.data, on_block=self._write_block)
        if count := scan.run(blocks, progress).unchecked:
            self._destination.notes.append(f"{count} item(s) have no CRC, and were copied unchecked")
        if self._is_exact:
            for name in self._empty:
                self._destination.write(self._destination.data, name, b"")
                self.names.append(name)
            return source.metadata
        return new_metadata(source.index, source.annotations, moved.__getitem__)

    def other_files(self, folder: Store, target: Store, above: set[str]) -> None:
        """Such as a tokenizer, or NeMo's `context/`. They have no CRC."""
        if (identity := folder.identity()) in above:
            return
        is_data = folder.path == self._source.data.path
        for name, entry in sorted((folder.entries() or {}).items(), key=lambda pair: pair[0] == METADATA):
            is_shards = name in (METADATA, *_COMPANIONS) or name.endswith(DATA_SUFFIX)
            if (is_data and (is_shards or name in self._source.index.file_ends)) or _is_leftover(name):
                continue
            if self._weights_only and (is_data or not above) and self._source.leaves_out(name):
                continue
            inner, copy = folder.child(name), target.child(name)
            if entry.is_directory:
                self._refuse_link_around(inner)
                if inner.identity() != copy.identity():
                    self._refuse_link_out(target, name)
                    self.other_files(inner, copy, above | {identity})
            elif entry.is_link and inner.identity() == os.path.join(target.identity(), name):
                continue  # DST's file is the original
            elif (size := folder.size(name)) <= BLOCK_BYTES:
                self._destination.write(target, name, folder.read(name, size))
            else:
                self._copy_large(folder, name, size, target)

    def _refuse_link_around(self, folder: Store) -> None:
        inside = os.path.join(folder.identity(), "")
        if os.path.join(self._destination.checkpoint.identity(), "").startswith(inside):
            raise FastCkptError(f"{folder.path} links to a directory that holds DST")

    def _refuse_link_out(self, target: Store, name: str) -> None:
        entry, copy = (target.entries() or {}).get(name), target.child(name)
        if entry and entry.is_link and copy.path != self._destination.data.path:
            raise FastCkptError(
                f"{copy.path} is a link, and the files in {copy.identity()} would be replaced. Remove it"
            )

    def _copy_large(self, folder: Store, name: str, size: int, target: Store) -> None:
        target.remove(name)
        output = self._destination.new_file(self._threads, target, name, size)
        with self._threads.files(folder).use(name) as file:

            def copy(start: int, memory: memoryview) -> None:
                output.write(file.read_block(memory, start, min(BLOCK_BYTES, size - start)), start)

            for _ in self._threads.map(copy, range(0, size, BLOCK_BYTES)):
                pass
        target.sync()

    def _place_as_is(self, blocks: list[FileBlock], size: int) -> Iterator[FileBlock]:
        """Add the pages that hold no item. A page that two blocks share is written from the first."""
        name, end = blocks[0].file, 0
        file = self._new_data_file(name, size)
        for block in [*blocks, FileBlock(name, size, size, [])]:
            starts = range(end, block.start, BLOCK_BYTES)
            between = [FileBlock(name, at, min(at + BLOCK_BYTES, block.start), []) for at in starts]
            for new in [*between, block] if block.requests else between:
                self._places[id(new)] = file, end, range(end - new.start, new.stop - new.start)
                end = max(end, new.stop)
                yield new

    def _pack(self, blocks: list[FileBlock], moved: dict[Extent, Extent]) -> list[FileBlock]:
        """Place the blocks one after the other, and note in `moved` where their items then lie."""
        lengths, at = [round_up(block.stop - block.start) for block in blocks], 0
        file = self._new_data_file(blocks[0].file, sum(lengths))
        for block, length in zip(blocks, lengths, strict=True):
            self._places[id(block)] = file, at, range(length)
            for extent in (request.extent for request in block.requests):
                if extent.offset >= block.start:
                    moved[extent] = Extent(file.name, at + extent.offset - block.start, extent.length)
            at += length
        return blocks

    def _new_data_file(self, like: str, size: int) -> BlockOutput:
        rank = re.match(r"__([0-9]{1,9})_", like)
        name = data_file_name(int(rank[1]) if rank else 0, len(self.names), self._tag)
        self.names.append(like if self._is_exact else name)
        return self._destination.new_file(self._threads, self._destination.data, self.names[-1], size)

    def _write_block(self, block: FileBlock, memory: memoryview) -> None:
        file, at, part = self._places[id(block)]
        if not self._is_exact:
            for start, stop in _gaps(block, part.stop):  # They may hold what is being left out.
                memory[start:stop] = bytes(stop - start)
        if part or not file.size:
            file.write(memory[part.start : part.stop], at)

    def _write_common_state(self, extent: Extent) -> Extent:
        with contextlib.closing(self._source.data.open(extent.file)) as file:
            content = self._weights_of(bytes(file.read(extent.offset, extent.length)), names.COMMON_KEY)
        output = self._new_data_file("", len(content))
        output.write(content, 0)
        return Extent(output.name, 0, len(content))

    def _weights_of(self, container: bytes, name: str) -> bytes:
        try:
            return without_entries(container, self._source.leaves_out)[0]
        except Exception as error:
            raise FastCkptError(
                f"the training state can't be taken out of {name} in {self._source.place.path}: "
                f"{describe(error)[:200]}"
            ) from error


def _gaps(block: FileBlock, length: int) -> Iterator[tuple[int, int]]:
    end = 0
    for extent in (request.extent for request in block.requests):
        if end < (start := extent.offset - block.start):
            yield end, start
        end = max(end, start + extent.length)
    if end < length:
        yield end, length


def _is_leftover(name: str) -> bool:
    return name.endswith(TEMPORARY_SUFFIX) or name in (LOCK_FILE, f"{METADATA}.tmp")
