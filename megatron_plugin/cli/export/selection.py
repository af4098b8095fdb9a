"""Chooses the tensors of an export to safetensors, and their names and dtypes."""

import collections
import os
import re
from collections.abc import Collection, Iterable

import torch

from ...errors import FastCkptError
from ...format.safetensors import CODES
from ...integrity.file_values import SavedTensor, TensorView
from ..contents import Contents
from ..source_file import SourceFile
from ..training_files import ZERO_3_MODEL
from .casting import ExportedTensor

# The keys in these files are transformers' own, and don't repeat from one shard to the next.
_MODEL_FILE = re.compile(r"model(-[0-9a-z-]+)?\.safetensors|pytorch_model(-[0-9a-z-]+)?\.bin")
_PREFIXES_SHOWN, _LEVELS_SHOWN = 12, 3


def select_tensors(source: Contents, prefix: str, dtype: torch.dtype | None) -> list[ExportedTensor]:
    """Return those whose names begin with `prefix`, in the order in which they are stored."""
    selected = renamed(source, prefix)
    for file in source.files:
        _refuse_unreadable(file, _completed(source, prefix), selected.values())
    if not source.tensors:
        raise FastCkptError(f"{source.place.path} holds no tensors")
    if not selected:
        raise FastCkptError(
            f"no tensor in {source.place.path} has the prefix {prefix!r}. These prefixes exist, with the "
            f"number of their tensors: {_common_prefixes(source.tensors)}"
        )
    tensors = []
    for key, saved in selected.items():
        _refuse_piece(saved)
        is_cast = saved.dtype.is_floating_point and saved.dtype in CODES
        tensors.append(ExportedTensor(key, dtype if dtype and is_cast else saved.dtype, saved))
    return tensors


def renamed(source: Contents, prefix: str) -> dict[str, SavedTensor]:
    """In a directory, `prefix` may begin with a file's name or leave it out."""
    prefix, selected = _completed(source, prefix), dict[str, SavedTensor]()
    labels = {part.data.path: part.prefix[:-1] for part in source.shards}
    labels |= {file.path: file.label for file in source.files}
    for key, tensor in source.tensors.items():
        path = tensor.store.path_of(tensor.file) if isinstance(tensor, TensorView) else tensor.store.path
        name = _new_name(labels[path], key, prefix)
        if name is not None and (other := selected.setdefault(name, tensor)) is not tensor:
            raise FastCkptError(
                f"{other.key} and {key} would both be named {name}. Begin --strip-prefix with the name of "
                "one file and a colon. Files of several ranks are not joined"
            )
    return selected


def left_out_notes(source: Contents, prefix: str, exported: int) -> list[str]:
    notes, prefix = [], _completed(source, prefix)
    if count := len(source.tensors) - exported:
        notes.append(f"{count} tensor(s) without the prefix {prefix!r} are left out")
    objects = [(part.prefix[:-1], part.prefix + key) for part in source.shards for key in part.index.objects]
    objects += [(file.label, key) for file in source.files for key in file.objects if key != file.label]
    if count := sum(bool(_new_name(label, key, prefix)) for label, key in objects):
        notes.append(f"safetensors holds only tensors: {count} pickled object(s) are left out")
    if labels := [file.label for file in source.files if file.label in file.objects]:
        notes.append(f"These files are left out: {', '.join(labels)}")
    return notes


def _completed(source: Contents, prefix: str) -> str:
    """`model` means `model.` where such keys exist, so that no name begins with a dot."""
    for longer in (f"{prefix}.", f"{prefix}:") if prefix else ():
        if any(key.startswith(longer) or f":{longer}" in key for key in source.tensors):
            return longer
    return prefix


def _new_name(label: str, key: str, prefix: str) -> str | None:
    in_file = key.removeprefix(f"{label}:") if label else key
    if not prefix:
        return in_file if _MODEL_FILE.fullmatch(label) else key
    # Otherwise `model.` would match the name of the file model.safetensors.
    name = key if prefix.startswith(f"{label}:") else in_file
    return name.removeprefix(prefix) if name.startswith(prefix) and name != prefix else None


def _refuse_unreadable(file: SourceFile, prefix: str, selected: Collection[SavedTensor]) -> None:
    if file.why_unlisted and (not prefix or not selected or _MODEL_FILE.fullmatch(file.label)):
        raise FastCkptError(f"the tensors of {file.path} can't be read: {file.why_unlisted}")
    for key in file.unusual_tensors:
        if _new_name(file.label, key, prefix):
            raise FastCkptError(
                f"safetensors can't hold {key}, a sparse, quantized, wrapped or hugely expanded tensor"
            )


def _refuse_piece(tensor: SavedTensor) -> None:
    if not isinstance(tensor, TensorView):
        return
    if (whole := tensor.layout.global_shape) not in (None, tensor.shape):
        raise FastCkptError(
            f"{tensor.key} is one rank's piece {tensor.shape} of a DTensor of shape {whole}. Files of "
            "several ranks are not joined: for verl's, use its model_merger"
        )
    if not tensor.count and ZERO_3_MODEL.fullmatch(os.path.basename(tensor.file)):
        raise FastCkptError(
            f"{tensor.key} is empty, as ZeRO stage 3 spreads the weights over the optimizer's files. "
            "DeepSpeed's zero_to_fp32.py joins them"
        )


def _common_prefixes(keys: Iterable[str]) -> str:
    """The shortest come first, so that each top-level group is shown."""
    counts = collections.Counter[tuple[int, str]]()
    for key in keys:
        ends = [match.end() for match in re.finditer("[.:]", key) if match.start() >= key.find(":")]
        counts.update(enumerate(key[:end] for end in ends[:_LEVELS_SHOWN]))
    shown = sorted(counts, key=lambda item: (item[0], -counts[item], item[1]))[:_PREFIXES_SHOWN]
    return ", ".join(f"{text} ({counts[level, text]})" for level, text in shown) or "none"
