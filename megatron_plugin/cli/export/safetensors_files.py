"""Writes whole tensors as safetensors files, block by block, and the index of several such files."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping

from ...errors import FastCkptError
from ...format.layout import PAGE
from ...format.safetensors import ALIGNMENT, CODES, RESERVED_KEY, SUFFIX, header
from ...integrity.block_threads import BLOCK_BYTES, BlockOutput, BlockThreads
from ...integrity.values import Span, WholeTensor
from .casting import CastingReader, ExportedTensor

INDEX_FILE = f"model{SUFFIX}.index.json"
MODEL_FILE = re.compile(r"model(-[0-9]+-of-[0-9]+(-[0-9a-f]{8})?)?\.safetensors")
_MAX_TENSORS_PER_FILE = 20_000  # The library refuses a header over 100 MB.


def plan_files(
    tensors: Collection[ExportedTensor], max_bytes: int, taken: Collection[str]
) -> dict[str, list[ExportedTensor]]:
    """Share the tensors out among files, none of whose names is `taken`."""
    groups, nbytes = list[list[ExportedTensor]](), 0
    for tensor in tensors:
        if tensor.dtype not in CODES or tensor.key == RESERVED_KEY:
            raise FastCkptError(f"safetensors can't hold {tensor.key}, a tensor of {tensor.dtype}")
        if isinstance(tensor.saved, WholeTensor):
            tensor.saved.check_is_covered()
        nbytes += tensor.nbytes
        if not groups or nbytes > max_bytes or len(groups[-1]) == _MAX_TENSORS_PER_FILE:
            groups.append([])
            nbytes = tensor.nbytes
        groups[-1].append(tensor)
    stems = [f"model-{n + 1:05d}-of-{len(groups):05d}" for n in range(len(groups))]
    tag = f"-{secrets.token_hex(4)}" if any(stem + SUFFIX in taken for stem in stems) else ""
    # The format allows no padding, so only this order aligns every element.
    return {
        stem + tag + SUFFIX: sorted(group, key=lambda tensor: -tensor.dtype.itemsize)
        for stem, group in zip(stems, groups, strict=True)
    }


def write_file(
    threads: BlockThreads,
    reader: CastingReader,
    tensors: list[ExportedTensor],
    create: Callable[[int], BlockOutput],
) -> Iterator[int]:
    """Yield the bytes of values in each block that is written. `create` gets the file's size."""
    first_bytes = _header(tensors)
    file = create(len(first_bytes) + sum(tensor.nbytes for tensor in tensors))
    spans = _spans_by_block(tensors, len(first_bytes), file.size)

    def write(start: int, block: memoryview, uncast: memoryview, memory: memoryview) -> int:
        head, length = first_bytes[start : start + BLOCK_BYTES], min(BLOCK_BYTES, file.size - start)
        block[: len(head)] = head
        reader.fill(block, spans[start], uncast, memory)
        file.write(block[:length], start)
        return length - len(head)

    starts = list(spans)
    # A file whose space is reserved has its full size at once. Without its header it doesn't open.
    for turn in [starts] if file.target.in_order else [starts[1:], starts[:1]]:
        yield from threads.map(write, turn)


def index(files: Mapping[str, list[ExportedTensor]]) -> bytes:
    nbytes = sum(tensor.nbytes for tensors in files.values() for tensor in tensors)
    weight_map = {tensor.key: name for name, tensors in files.items() for tensor in tensors}
    document = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _header(tensors: list[ExportedTensor]) -> bytes:
    """Where alignment allows, the file then ends on a page."""
    entries = [(tensor.key, tensor.dtype, tensor.shape) for tensor in tensors]
    return header(entries, {"format": "pt"}, lambda size: 0 if size % ALIGNMENT else -size % PAGE)


def _spans_by_block(tensors: list[ExportedTensor], position: int, file_size: int) -> dict[int, list[Span]]:
    """The values begin at `position`. A block goes by its offset in the file."""
    spans: dict[int, list[Span]] = {start: [] for start in range(0, file_size, BLOCK_BYTES)}
    for tensor in tensors:
        start, size = 0, tensor.dtype.itemsize
        while start < tensor.count:
            at = position % BLOCK_BYTES
            stop = min(tensor.count, start + (BLOCK_BYTES - at) // size)
            spans[position - at].append(Span(tensor, start, stop, at))
            start, position = stop, position + (stop - start) * size
    return spans
