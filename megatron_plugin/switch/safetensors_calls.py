"""Stand-ins for the calls that write safetensors files."""

import contextvars
import os
from typing import Any

from ..dcp.hugging_face import write_files_with
from ..distributed.ranks import Ranks
from ..patching.arguments import by_name
from ..run.open_step import open_step
from ..saving.checkpointer import Checkpointer
from ..stores.posix import PosixStore
from ..timing.clock import timing_now
from ..torchfiles.contents import save_alone
from ..torchfiles.safetensors_file import SafetensorsContents
from ..util.paths import is_url
from . import saves

_is_exporting = contextvars.ContextVar("exporting", default=False)


def save_file(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Outside a trainer's save, the library's own function is all that runs."""
    if not (open_step() or _is_exporting.get()):
        return original(*args, **kwargs)
    given = by_name(original, args, kwargs)
    state, path, metadata = given.pop("tensors"), given.pop("filename"), given.pop("metadata", None)
    save = files.save_safetensors if (files := open_step()) else _save_alone
    if given or not save(state, path, metadata):
        original(*args, **kwargs)


def save_hf_weights(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For Megatron Bridge. Each file is committed by itself, and all of them get one record."""
    path = by_name(original, args, kwargs).get("path")
    if open_step() or not path or is_url(path):
        return original(*args, **kwargs)
    with saves.timing(path, Ranks()):
        token = _is_exporting.set(True)
        try:
            _note_our_writer()
            return original(*args, **kwargs)
        finally:
            _is_exporting.reset(token)


def write_data(original: Any, writer: Any, plan: Any, planner: Any) -> Any:
    """For DCP's `HuggingFaceStorageWriter`. Torch's own thread for an async save is left alone."""
    if not timing_now() or is_url(writer.path):
        return original(writer, plan, planner)
    _note_our_writer()
    return write_files_with(_save_alone, original, writer, plan, planner)


def _save_alone(state: Any, path: Any, metadata: Any) -> bool:
    config = saves.clock().config
    if config.backend == "stock" or not SafetensorsContents.fits(state, metadata):
        return False
    if not (contents := SafetensorsContents(state, metadata)).can_be_copied:
        return False
    save_alone(_checkpointer(), lambda: contents, PosixStore(os.fspath(path), config.timeout))
    return True


def _note_our_writer() -> None:
    """The record names the slowest kind of writer, which a rank without a file must not make stock."""
    if (timed := timing_now()) and timed.config.backend != "stock":
        timed.watch.phases.note_no_file()


@saves.per_thread
def _checkpointer() -> Checkpointer:
    return Checkpointer(saves.clock().config, saves.clock())
