"""Lists the tensors of a `torch.save` file without running its pickle or reading their values."""

import collections
import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..engine import unpickle
from ..engine.container import STORAGE_CLASSES
from ..engine.input_file import InputFile

_MAX_PICKLE_BYTES = 256 << 20
_MAX_NAME_LENGTH = 1000
_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()}


class FileTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class _Anything:
    """Stands in for every class and function that the pickle names."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


def file_tensors(path: Path) -> dict[str, FileTensor]:
    """Those inside dicts, lists and tuples, by dotted name. A malformed pickle may raise anything."""
    with contextlib.closing(InputFile(str(path.parent), path.name)) as file:
        recipe = file.archive(0, file.size).records["data.pkl"]
        if recipe.nbytes > _MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle has {recipe.nbytes} bytes")
        content = bytes(file.read(recipe.offset, recipe.nbytes))
    unpickle.check_bounds(content)
    tensors, seen = {}, set()
    pending: list[tuple[str, Any]] = [("", unpickle.load(content, _stand_in))]
    while pending:
        name, value = pending.pop()
        if isinstance(value, FileTensor):
            tensors[name.removeprefix(".")] = value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                label = str(key)[:_MAX_NAME_LENGTH] if isinstance(key, str | int) else "?"
                pending.append((f"{name}.{label}"[-_MAX_NAME_LENGTH:], item))
    return tensors


def _tensor(dtype: object, shape: Any) -> FileTensor:
    if not isinstance(dtype, torch.dtype) or len(shape) > 64:
        raise ValueError("a tensor has no dtype or no shape")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise ValueError("a tensor has an impossible shape")
    return FileTensor(dtype, tuple(shape))


def _stand_in(module: str, name: str) -> object:
    if module == "torch" and isinstance(dtype := _DTYPES.get(name, vars(torch).get(name)), torch.dtype):
        return dtype
    known = {
        ("collections", "OrderedDict"): lambda *_: collections.OrderedDict(),
        ("collections", "defaultdict"): lambda *_: {},
        ("torch._utils", "_rebuild_tensor_v2"): lambda storage, _, shape, *rest: _tensor(storage[1], shape),
        ("torch._utils", "_rebuild_tensor_v3"): lambda storage, _, shape, *rest: _tensor(rest[3], shape),
        ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
        ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    }
    return known.get((module, name)) or type("Anything", (_Anything,), {})
