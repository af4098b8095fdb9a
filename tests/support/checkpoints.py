"""Looks into checkpoints at rest."""

from pathlib import Path

from megatron_plugin.format.index import parse_index
from megatron_plugin.integrity import checkup
from megatron_plugin.stores.posix import PosixStore


def read_index(directory, **options):
    path = Path(directory, ".metadata")
    return parse_index(path.read_bytes(), str(path), **options)


def examine(path, **options):
    return checkup.examine(PosixStore(Path(path).parent), Path(path).name, **options)
