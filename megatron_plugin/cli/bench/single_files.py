"""One `torch.save` or safetensors file for each rank, as Trainer, Lightning, DeepSpeed and verl have them."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...saving.checkpointer import Checkpointer
from ...stores import files
from ...stores.posix import PosixStore
from ...torchfiles.contents import FileContents, save_alone
from ...torchfiles.image import FileImage
from ...torchfiles.safetensors_file import SafetensorsContents
from ...torchfiles.torch_file import TorchFileContents
from . import floors, limits, peers
from .apis import Action, PlainDcp, is_installed
from .contender import Absent, Contender, Lineup, State, blank, input_directory, rank_file, state_bytes

ZIP, SAFETENSORS = "ours", "ours, safetensors"
_SUFFIXES = {ZIP: ".ckpt", SAFETENSORS: ".safetensors"}


def saves(state: State, api: PlainDcp, scratch: str) -> Lineup:
    checkpointer, nbytes = Checkpointer(api.config), state_bytes(state)

    def ready(name: str, directory: str) -> Action:
        return functools.partial(_save, checkpointer, name, state, rank_file(directory, _SUFFIXES[name]))

    def read_back(name: str, directory: str) -> State:
        path = rank_file(directory, _SUFFIXES[name])
        return {key: value.to(state[key].device) for key, value in _stock_load(path).items()}

    def ours(name: str) -> Contender:
        has_reader = name == ZIP or is_installed("safetensors")
        reads = functools.partial(read_back, name) if has_reader else None
        return Contender("file", name, functools.partial(ready, name), reads)

    device = Contender("file", "device limit", lambda directory: limits.raw_write(directory, nbytes))
    return {
        "ours": lambda: map(ours, _SUFFIXES),
        "lightning": lambda: peers.lightning(state),
        "torch.save": lambda: _in_group("file", [peers.torch_save(state)]),
        "safetensors": lambda: peers.safetensors(state),
        "fastpersist": lambda: _in_group("file", peers.fast_persist(state)),
        "limits": lambda: [device, *_in_group("file", floors.saves(state))],
    }


def loads(state: State, api: PlainDcp, scratch: str) -> Lineup:
    """Each file is cold, and is loaded into new memory on the CPU, as `torch.load` does."""
    folder, loaded = input_directory(scratch), dict[str, State]()
    paths = {name: rank_file(folder, suffix) for name, suffix in _SUFFIXES.items()}
    for name, path in paths.items():
        _save(Checkpointer(api.config), name, state, path)
    # A step's manifest has this CRC.
    crc, store = files.crc_of(paths[SAFETENSORS]), PosixStore(folder, api.config.timeout)

    def our_load(path: str) -> Any:
        if path == paths[ZIP]:
            return FileImage(store, os.path.basename(path), None).torch_load("cpu", weights_only=True)
        return FileImage(store, os.path.basename(path), crc).safetensors()

    def contender(name: str, path: str, load: Callable[[str], State]) -> Contender:
        def ready(_: str) -> Action:
            loaded.clear()
            limits.warm_free_memory(state_bytes(state))
            limits.set_file_cache(path, warm=False)
            return lambda: loaded.update(state=load(path))

        def result(_: str) -> State:
            return {key: value.to(state[key].device) for key, value in loaded.pop("state").items()}

        return Contender("file load", name, ready, result)

    def library() -> Iterator[Contender | Absent]:
        if is_installed("safetensors"):  # It maps the file, and reads nothing until a value is used.
            yield contender("safetensors", paths[SAFETENSORS], lambda path: _cloned(_stock_load(path)))
        else:
            yield Absent("file load", "safetensors", "safetensors is not installed")

    def raw(_: str) -> Action:
        limits.set_file_cache(paths[ZIP], warm=False)
        return limits.raw_read(folder, [paths[ZIP]])

    return {
        "ours": lambda: [contender(name, path, our_load) for name, path in paths.items()],
        "torch.save": lambda: [contender("torch.load", paths[ZIP], _stock_load)],
        "safetensors": library,
        "limits": lambda: [
            Contender("file load", "device limit", raw),
            *_in_group("file load", floors.loads(state, blank(state), folder)),
        ],
    }


def _save(checkpointer: Checkpointer, name: str, state: State, path: str) -> None:
    def take() -> FileContents:
        return TorchFileContents(state) if name == ZIP else SafetensorsContents(state, {"format": "pt"})

    save_alone(checkpointer, take, PosixStore(path, checkpointer.config.timeout))


def _stock_load(path: str) -> State:
    if path.endswith(_SUFFIXES[ZIP]):
        return torch.load(path, "cpu", weights_only=True)
    from safetensors.torch import load_file

    return load_file(path)


def _cloned(state: State) -> State:
    return {key: value.clone() for key, value in state.items()}


def _in_group(group: str, entries: Any) -> Iterator[Contender | Absent]:
    for entry in entries:
        if isinstance(entry, Contender):
            entry.group = group
        yield entry._replace(group=group) if isinstance(entry, Absent) else entry
