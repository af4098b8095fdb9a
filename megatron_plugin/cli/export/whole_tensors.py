"""Exports whole tensors as safetensors files. Their index, which is written last, is the commit."""

import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from ...config import FastCkptConfig
from ...errors import FastCkptError
from ...format import safetensors
from ...integrity.readers import BLOCK_BYTES, Readers
from ...integrity.scan import Progress
from ...integrity.values import Span, ValueReader, WholeTensor
from ...stores.base import Storage
from ..source import Source
from .destination import Destination, NewFile

_MODEL_FILE = re.compile(r"model(-[0-9]+-of-[0-9]+(-[0-9a-f]{8})?)?\.safetensors")


class _Window(NamedTuple):
    """One block of a file."""

    file: NewFile
    start: int
    header: bytes  # the part that lies here
    spans: list[Span]


def export_safetensors(
    source: Source, destination: Destination, config: FastCkptConfig, progress: Progress, max_file_bytes: int
) -> None:
    store, groups = destination.data, _groups(_storable(source), max_file_bytes)
    earlier = {name for name in store.entries() or () if _MODEL_FILE.fullmatch(name)}
    names = [f"model-{n + 1:05d}-of-{len(groups):05d}{safetensors.SUFFIX}" for n in range(len(groups))]
    if earlier.intersection(names):  # the earlier index must stay true until the new one replaces it
        tagged = f"-{secrets.token_hex(4)}{safetensors.SUFFIX}"
        names = [name.replace(safetensors.SUFFIX, tagged) for name in names]
    files = dict(zip(names, groups, strict=True))
    source.began.unless_replaced(lambda: _write(source, destination, config, progress, files))

    weight_map = {tensor.key: name for name, group in files.items() for tensor in group}
    index = safetensors.index(weight_map, sum(tensor.nbytes for group in groups for tensor in group))
    store.sync()

    def may_have_arrived() -> bool:
        if store.storage() not in (Storage.LOCAL, Storage.MEMORY):  # it may still be on its way
            return True
        return (
            store.exists(safetensors.INDEX_FILE) and store.read(safetensors.INDEX_FILE, len(index)) == index
        )

    with destination.committing(may_have_arrived):
        store.write(safetensors.INDEX_FILE, index)
    destination.nbytes += len(index)
    for name in earlier:
        store.remove(name)
    if count := len(source.index.objects):
        destination.notes.append(f"safetensors holds only tensors: {count} pickled object(s) are left out")


def _storable(source: Source) -> list[WholeTensor]:
    tensors = list(source.whole_tensors().values())
    if not tensors:
        raise FastCkptError(f"{source.place.path} holds no tensors")
    for tensor in tensors:
        if not safetensors.code_of(tensor.dtype) or tensor.key == safetensors.RESERVED_KEY:
            raise FastCkptError(f"safetensors can't hold {tensor.key}, a tensor of {tensor.dtype}")
        tensor.check_is_covered()
    return tensors


def _groups(tensors: list[WholeTensor], max_bytes: int) -> list[list[WholeTensor]]:
    groups, nbytes = list[list[WholeTensor]](), 0
    for tensor in tensors:
        nbytes += tensor.nbytes
        if not groups or nbytes > max_bytes or len(groups[-1]) == safetensors.MAX_TENSORS_PER_FILE:
            groups.append([])
            nbytes = tensor.nbytes
        groups[-1].append(tensor)
    # The format allows no padding, so only this order aligns every element.
    return [sorted(group, key=lambda tensor: -tensor.dtype.itemsize) for group in groups]


def _write(
    source: Source,
    destination: Destination,
    config: FastCkptConfig,
    progress: Progress,
    files: dict[str, list[WholeTensor]],
) -> None:
    done, total = 0, sum(tensor.nbytes for group in files.values() for tensor in group)
    with Readers(config, source.data, destination.data, blocks=2) as readers:
        reader = ValueReader(readers, source.data)

        def write(window: _Window, block: memoryview, memory: memoryview) -> int:
            length = min(BLOCK_BYTES, window.file.size - window.start)
            block[: len(window.header)] = window.header
            reader.fill(block, window.spans, memory)
            window.file.write(block[:length], window.start)
            return length - len(window.header)

        for name, group in files.items():
            header = safetensors.header({tensor.key: (tensor.dtype, tensor.shape) for tensor in group})
            size = len(header) + sum(tensor.nbytes for tensor in group)
            file = destination.new_file(readers, destination.data, name, size)
            windows = list(_windows(file, header, group))
            # A file whose space is reserved has its full size at once. Without its header it doesn't open.
            for turn in [windows] if file.target.in_order else [windows[1:], windows[:1]]:
                for nbytes in readers.map(write, turn):
                    progress(done := done + nbytes, total)
    if count := len(reader.without_crc):
        destination.notes.append(f"{count} tensor(s) have no CRC, and were copied unchecked")


def _windows(file: NewFile, header: bytes, tensors: list[WholeTensor]) -> Iterator[_Window]:
    spans: dict[int, list[Span]] = {start: [] for start in range(0, file.size, BLOCK_BYTES)}
    position = len(header)
    for tensor in tensors:
        start, size = 0, tensor.dtype.itemsize
        while start < tensor.count:
            at = position % BLOCK_BYTES
            stop = min(tensor.count, start + (BLOCK_BYTES - at) // size)
            spans[position - at].append(Span(tensor, start, stop, at))
            start, position = stop, position + (stop - start) * size
    for start, inside in spans.items():
        yield _Window(file, start, header[start : start + BLOCK_BYTES], inside)
