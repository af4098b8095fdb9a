"""Exports whole tensors as safetensors files. Their index, which is written last, is the commit."""

import functools

from ...errors import FastCkptError
from ...integrity.block_threads import BlockThreads
from ...integrity.formats.base import Progress
from ...integrity.values import ValueReader
from ...stores.base import Storage
from ..source import Source
from . import safetensors_files
from .destination import ExportDestination


def export_safetensors(
    source: Source, destination: ExportDestination, progress: Progress, max_file_bytes: int
) -> None:
    store, tensors = destination.data, source.whole_tensors().values()
    if not tensors:
        raise FastCkptError(f"{source.place.path} holds no tensors")
    # The earlier index must stay true until the new one replaces it.
    earlier = {name for name in store.entries() or () if safetensors_files.MODEL_FILE.fullmatch(name)}
    files = safetensors_files.plan_files(tensors, max_file_bytes, taken=earlier)

    def write() -> None:
        done, total = 0, sum(tensor.nbytes for tensor in tensors)
        with BlockThreads(source.data, store, blocks=2) as threads:
            reader = ValueReader(threads, source.data)
            for name, in_file in files.items():
                create = functools.partial(destination.new_file, threads, store, name)
                for nbytes in safetensors_files.write_file(threads, reader, in_file, create):
                    progress(done := done + nbytes, total)
        if count := len(reader.without_crc):
            destination.notes.append(f"{count} tensor(s) have no CRC, and were copied unchecked")

    source.began.unless_replaced(write)
    index = safetensors_files.index(files)
    store.sync()

    def may_have_arrived() -> bool:
        if store.storage() not in (Storage.LOCAL, Storage.MEMORY):  # it may still be on its way
            return True
        return (
            store.exists(safetensors_files.INDEX_FILE)
            and store.read(safetensors_files.INDEX_FILE, len(index)) == index
        )

    with destination.committing(may_have_arrived):
        store.write(safetensors_files.INDEX_FILE, index)
    destination.nbytes += len(index)
    for name in earlier:
        store.remove(name)
    if count := len(source.index.objects):
        destination.notes.append(f"safetensors holds only tensors: {count} pickled object(s) are left out")
