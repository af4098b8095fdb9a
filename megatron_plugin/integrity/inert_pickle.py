"""Unpickles a `torch.save` file into descriptions of its tensors and objects, running none of its code."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..format import unpickle
from ..format.archive import Archive, dtype_named

MAX_PICKLE_BYTES = 256 << 20
_MAX_DIMENSIONS = 64
_MAX_REBUILD_ARGUMENTS = 16


class Recorded:
    """Stands in for every class and function that the pickle names, and keeps what the pickle gives it."""

    origin: tuple[str, str] = ("", "")  # The module and the name.
    steps: list[tuple[str, object]]

    def __new__(cls, *arguments: object, **keywords: object) -> "Recorded":
        made = super().__new__(cls)
        made.steps = [("new", (arguments, keywords))]
        return made

    def __call__(self, *arguments: object) -> "Recorded":
        return Recorded(self, arguments)

    def __setstate__(self, state: object) -> None:
        self.steps.append(("state", state))

    def __setitem__(self, key: object, value: object) -> None:
        self.steps.append(("item", (key, value)))

    def append(self, value: object) -> None:
        self.steps.append(("append", value))

    add = append


class FileTensor(NamedTuple):
    """A view of a storage. For a DTensor, it describes the local tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    member: str  # of the zip, which holds its values
    offset: int = 0  # in elements, as the strides are
    strides: tuple[int, ...] = ()
    is_conjugate: bool = False
    is_negative: bool = False
    attributes: Recorded | None = None
    global_shape: tuple[int, ...] | None = None  # of a DTensor


def load_inert(archive: Archive) -> tuple[object, dict[str, FileTensor]]:
    """Return what was saved, and one tensor of each storage. A bad pickle may raise anything."""
    recipe = archive.records["data.pkl"]
    if recipe.nbytes > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle has {recipe.nbytes} bytes")
    archive.check_member("data.pkl")  # The names in a damaged one can't be trusted.
    content = b"".join(archive.pieces("data.pkl"))
    unpickle.check_bounds(content)
    made: dict[str, FileTensor] = {}
    return unpickle.load(content, functools.partial(_stand_in, made)), made


def is_tensor(value: object) -> bool:
    """It is also true for a sparse, quantized or wrapped tensor, which is no view of one storage."""
    if isinstance(value, Recorded):
        return value.origin[0].startswith("torch.") and value.origin[1].startswith("_rebuild_")
    return isinstance(value, FileTensor)


def _stand_in(made: dict[str, FileTensor], module: str, name: str) -> object:
    recorded = type("Recorded", (Recorded,), {"origin": (module, name)})

    def tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> FileTensor:
        dtype, *flags = rest[2:] if name.endswith("v3") else (storage[1], *rest[2:])
        if not isinstance(dtype, torch.dtype) or not isinstance(storage[2], str):
            raise ValueError("a tensor has no dtype or no storage")
        bits = flags[0] if flags and flags[0] else {}
        (offset,), member = _sizes([offset]), f"data/{storage[2]}"
        conjugate, negative = (bits.get(bit) is True for bit in ("conj", "neg"))
        made[member] = FileTensor(dtype, _sizes(shape), member, offset, _sizes(strides), conjugate, negative)
        return made[member]

    def with_attributes(inner: object, attributes: object) -> object:
        if not isinstance(inner, FileTensor):
            return recorded(inner, attributes)
        return inner._replace(attributes=Recorded(attributes)) if attributes else inner

    def subclass(rebuild: Callable[..., object], kind: object, parts: Any, attributes: object) -> object:
        if len(parts) > _MAX_REBUILD_ARGUMENTS:
            raise ValueError("a tensor is rebuilt from too many parts")
        inner = rebuild(*parts)
        if not isinstance(inner, FileTensor) and (local := _local_tensor(attributes)):
            return local._replace(global_shape=_sizes(parts[2]))
        return with_attributes(inner, attributes)

    if module == "torch" and (dtype := dtype_named(module, name)):
        return dtype
    known: dict[tuple[str, str], object] = {
        ("collections", "OrderedDict"): lambda *pairs: (
            recorded(*pairs) if pairs else collections.OrderedDict()
        ),
        ("collections", "defaultdict"): lambda *_: {},
        ("torch._utils", "_rebuild_tensor_v2"): tensor,
        ("torch._utils", "_rebuild_tensor_v3"): tensor,
        ("torch._tensor", "_rebuild_from_type_v2"): subclass,
        ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
        ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *rest: with_attributes(data, rest[2]),
    }
    return known.get((module, name), recorded)


def _local_tensor(attributes: object) -> FileTensor | None:
    """A class with slots, as DTensor is, has a pair of dicts as its state."""
    for state in attributes[:2] if type(attributes) is tuple else [attributes]:
        if type(state) is dict and isinstance(local := state.get("_local_tensor"), FileTensor):
            return local
    return None


def _sizes(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > _MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise ValueError("a tensor has an impossible shape, offset or strides")
    return tuple(sizes)
