"""Exports whole tensors as safetensors files. Their index, which is written last, is the commit."""

import functools
from collections.abc import Sequence

from ...integrity.block_threads import BlockThreads
from ...integrity.file_values import TensorReader
from ...integrity.formats.base import Progress
from ...stores.base import Storage
from ..contents import Contents
from . import safetensors_files
from .casting import CastingReader, ExportedTensor
from .destination import ExportDestination
from .model_config import CONFIG_FILE


def export_safetensors(
    source: Contents,
    tensors: Sequence[ExportedTensor],
    destination: ExportDestination,
    progress: Progress,
    *,
    max_file_bytes: int,
    config: bytes | None,
) -> None:
    store, saved = destination.data, [tensor.saved for tensor in tensors]
    # The earlier index must stay true until the new one replaces it.
    earlier = {name for name in store.entries() or () if safetensors_files.MODEL_FILE.fullmatch(name)}
    files = safetensors_files.plan_files(tensors, max_file_bytes, taken=earlier)

    def write() -> None:
        done, total = 0, sum(tensor.nbytes for tensor in tensors)
        unchecked = source.check_files(progress, only=saved)
        with BlockThreads(source.place.store, store, blocks=3) as threads:
            reader = CastingReader(checked := TensorReader(threads, saved))
            for name, in_file in files.items():
                create = functools.partial(destination.new_file, threads, store, name)
                for nbytes in safetensors_files.write_file(threads, reader, in_file, create):
                    progress(done := done + nbytes, total)
        if count := len(checked.without_crc):
            destination.notes.append(f"{count} tensor(s) have no CRC, and were copied unchecked")
        if unchecked:
            paths = ", ".join(file.path for file in unchecked)
            destination.notes.append(f"These files have no checksum, and were copied unchecked: {paths}")
        if keys := ", ".join(sorted(reader.overflowed)):
            destination.notes.append(f"The cast turned values that are too large into infinities in: {keys}")

    source.unless_replaced(write)
    if config is not None:
        destination.write(store, CONFIG_FILE, config)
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
