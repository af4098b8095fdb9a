"""Reads and checks the part of Megatron's state that is not sharded."""

import contextlib

from ..distributed.ranks import attempt
from ..errors import DamagedCheckpointError
from ..format import table
from ..format.archive import in_memory
from ..format.index import MAX_METADATA_BYTES, Index, parse_abridged
from ..format.metadata import ENDING_BYTES, METADATA, abridged_table_reach
from ..format.names import COMMON_FILE, COMMON_KEY
from ..stores import Store


def read_common(store: Store, index: Index | None, has_file: bool) -> bytes | None:
    """None if Megatron must load it itself, as from a file of its own. That file is still checked."""
    extent = index.objects.get(COMMON_KEY) if index and not has_file else None
    if not has_file and not (extent and not extent.transformed):
        return None
    name = extent.file if extent else COMMON_FILE
    try:
        with contextlib.closing(store.open(name)) as file:
            content = file.read(extent.offset, extent.length) if extent else file.read(0, file.size)
        in_memory(content).check()
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"the common state in {store.path_of(name)} is damaged: {error}"
        ) from error
    return bytes(content) if extent else None


def read_only_common(store: Store) -> bytes | None:
    """Like `read_common`, but of our own `.metadata` it reads only the end.

    That goes unchecked until the shards are loaded, but a wrong place would hold no intact container.
    """
    if store.exists(COMMON_FILE):
        return read_common(store, None, has_file=True)
    content = attempt(lambda: read_common(store, _abridged_index(store), has_file=False))[0]
    if content is None:
        index = parse_abridged(store.read_metadata(), store.path_of(METADATA))
        return read_common(store, index, has_file=False)
    return content


def _abridged_index(store: Store) -> Index | None:
    reach = abridged_table_reach(store.read(METADATA, ENDING_BYTES, tail=True))
    if not reach or reach > MAX_METADATA_BYTES:
        return None
    return table.decode(memoryview(store.read(METADATA, reach, tail=True))[:-ENDING_BYTES])
