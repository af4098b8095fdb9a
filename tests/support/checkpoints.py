"""Looks into checkpoints at rest, and saves single files."""

from pathlib import Path

from megatron_plugin import FastCkptConfig
from megatron_plugin.format.index import parse_index
from megatron_plugin.integrity import checkup
from megatron_plugin.saving.checkpointer import Checkpointer
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.torchfiles.torch_file import save_torch_file


def save_file(value, path):
    config = FastCkptConfig(block_size="64KiB")
    save_torch_file(Checkpointer(config), value, PosixStore(path, config.timeout))


def read_index(directory, **options):
    path = Path(directory, ".metadata")
    return parse_index(path.read_bytes(), str(path), **options)


def examine(path, **options):
    return checkup.examine(PosixStore(Path(path).parent), Path(path).name, **options)
