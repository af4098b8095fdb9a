"""Lists the tensors of a `torch.save` file, and finds its counters, without running its pickle."""

import collections
import functools
import itertools
import pickletools
from typing import Any, NamedTuple

import torch

from ..format import unpickle
from ..format.archive import Archive, dtype_named
from ..stores.base import Input

_MAX_PICKLE_BYTES = 256 << 20
_MAX_NAME_LENGTH = 1000


class FileTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    member: str  # of the zip, which holds its values


class _Anything:
    """Stands in for every class and function that the pickle names."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


def file_tensors(archive: Archive) -> dict[str, FileTensor]:
    """Those in dicts, lists and tuples by dotted name, others by member. A bad pickle may raise anything."""
    recipe = archive.records["data.pkl"]
    if recipe.nbytes > _MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle has {recipe.nbytes} bytes")
    archive.check_member("data.pkl")  # The names in a damaged one can't be trusted.
    content = b"".join(archive.pieces("data.pkl"))
    unpickle.check_bounds(content)
    tensors, seen, made = {}, set(), dict[str, FileTensor]()
    pending: list[tuple[str, Any]] = [("", unpickle.load(content, functools.partial(_stand_in, made)))]
    while pending:
        name, value = pending.pop()
        if isinstance(value, FileTensor):
            tensors[name.removeprefix(".")] = value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                label = str(key)[:_MAX_NAME_LENGTH] if isinstance(key, str | int) else "?"
                pending.append((f"{name}.{label}"[-_MAX_NAME_LENGTH:], item))
    named = {tensor.member for tensor in tensors.values()}
    return tensors | {member: tensor for member, tensor in made.items() if member not in named}


def number_after(file: Input, key: str) -> int | None:
    """The whole number that is saved under `key`, if there is one."""
    offset, nbytes, _ = file.archive(0, file.size).records["data.pkl"]
    pickled = bytes(file.read(offset, min(nbytes, _MAX_PICKLE_BYTES)))
    values = (value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name)
    number = next((b for a, b in itertools.pairwise(values) if a == key), None)
    return number if isinstance(number, int) else None


def _tensor(storage: Any, shape: Any, dtype: object = None) -> FileTensor:
    dtype, key = dtype or storage[1], storage[2]
    if not isinstance(dtype, torch.dtype) or not isinstance(key, str) or len(shape) > 64:
        raise ValueError("a tensor has no dtype, no storage or no shape")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise ValueError("a tensor has an impossible shape")
    return FileTensor(dtype, tuple(shape), f"data/{key}")


def _stand_in(made: dict[str, FileTensor], module: str, name: str) -> object:
    def tensor(storage: Any, shape: Any, dtype: object = None) -> FileTensor:
        found = _tensor(storage, shape, dtype)
        made[found.member] = found
        return found

    def with_attributes(rebuild: object, kind: object, parts: Any, attributes: object) -> object:
        if type(parts[0]) is not tuple:  # a wrapper or a sparse tensor, which has no storage of its own
            return _Anything()
        has_dtype = len(parts) > 6 and isinstance(parts[6], torch.dtype)
        return tensor(parts[0], parts[2], parts[6] if has_dtype else None)

    if module == "torch" and (dtype := dtype_named(module, name)):
        return dtype
    known = {
        ("collections", "OrderedDict"): lambda *_: collections.OrderedDict(),
        ("collections", "defaultdict"): lambda *_: {},
        ("torch._utils", "_rebuild_tensor_v2"): lambda storage, _, shape, *rest: tensor(storage, shape),
        ("torch._utils", "_rebuild_tensor_v3"): lambda data, _, shape, *rest: tensor(data, shape, rest[3]),
        ("torch._tensor", "_rebuild_from_type_v2"): with_attributes,
        ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
        ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    }
    return known.get((module, name)) or type("Anything", (_Anything,), {})
