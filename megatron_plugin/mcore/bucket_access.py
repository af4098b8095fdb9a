"""Lets Megatron's checkpoint modules reach buckets. Its datasets and other modules stay as they are.

Those modules open their small files themselves, so they get a replacement for Multi-Storage Client.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

from ..config import FastCkptConfig
from ..dcp.reader import FastReader
from ..errors import ConfigError, LoadError, SaveError, describe
from ..patching.patch import substitute
from ..patching.rebind import Overlay
from ..stores import bucket_at, why_unserved
from ..util.paths import Location, is_url
from . import compat
from .bucket_files import client_like

_CORE = "megatron.core.dist_checkpointing"
_CORE_MODULES = [f"{_CORE}.{name}" for name in ("core", "serialization", "validation", "strategies.common")]
_opened: set[str] = set()


def open_core(config: FastCkptConfig) -> None:
    """`dist_checkpointing.save` and `load` look at the directory before they call any strategy."""
    if not _opened:
        _open(_CORE_MODULES, config)
        compat.wrap_reader_choice(functools.partial(_reader, config))


def open_trainer(
    modules: Iterable[str], directories: Iterable[Location | None], config: FastCkptConfig
) -> None:
    """For a trainer's own checkpoint modules, if one of its directories is in a bucket."""
    urls = [directory for directory in directories if directory and is_url(directory)]
    for url in urls:
        if not bucket_at(url) and not compat.msc_client():
            raise ConfigError(why_unserved(url))
    if any(map(bucket_at, urls)):
        _open(modules, config)


def check_saving_to(directory: Location | None, config: FastCkptConfig, *, writes_shards: bool) -> None:
    """Fails now if the first save would. Not collective."""
    if not directory or not (store := bucket_at(directory, config.timeout)):
        return
    if not writes_shards and not compat.msc_client():
        raise ConfigError(
            f"fast-ckpt saves to {store.path} only in the torch_dist format, and not with backend=stock. "
            "Anything else needs Megatron's Multi-Storage Client"
        )
    try:
        if writes_shards:
            store.check_writable()
    except (OSError, LoadError) as error:
        raise SaveError(f"no checkpoint can be saved to {store.path}: {describe(error)}") from None


def _open(modules: Iterable[str], config: FastCkptConfig) -> None:
    client = client_like(compat.msc_client, config.timeout)
    stand_ins = {
        "maybe_msc": client,
        "MultiStorageClientFeature": Overlay(None, is_enabled=lambda: True, import_package=lambda: client),
    }
    for name in (set(modules) - _opened) & sys.modules.keys():
        _opened.add(name)
        for key in stand_ins.keys() & vars(sys.modules[name]).keys():
            substitute(sys.modules[name], key, stand_ins[key])


def _reader(config: FastCkptConfig, original: Any, directory: Location, *args: Any, **kwargs: Any) -> Any:
    store = bucket_at(directory)
    # A stock strategy keeps the real client's reader, which knows every scheme of ours but az://.
    if store and (store.path.startswith("az:") or not compat.msc_client()):
        return FastReader(directory, config)
    return original(directory, *args, **kwargs)
