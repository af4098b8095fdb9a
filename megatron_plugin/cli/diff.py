"""`fast-ckpt diff`: how two checkpoints' whole tensors differ, however each was sharded.

"max abs" is the largest `abs(a - b)` where both are finite, and "max rel" divides each difference by
`max(abs(a), abs(b))`. A NaN equals a NaN, and `-0.0` equals `0.0`. A tensor whose dtype changed is still
compared by value, but one whose shape changed is not. In a directory of files, keys are named `FILE:key`. A
DTensor in a file compares by its local tensor, and sparse and wrapped tensors compare as objects. Objects
that are sharded differently are compared only where their shards match.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..format.container import ALIGNMENT
from ..format.layout import round_up
from ..integrity.block_threads import BLOCK_BYTES, BlockThreads
from ..integrity.file_values import SavedTensor, TensorReader
from ..integrity.values import Span, WholeTensor
from .contents import Contents
from .terminal import progress, say, show_json, show_table

_STEP = 1 << 15  # elements that a thread holds in double precision at once

Pair = tuple[SavedTensor, SavedTensor]


@dataclass
class _Difference:
    differing: int = 0
    non_finite: int = 0  # of those, where either value is NaN or Inf
    max_abs: float | None = None  # None until two finite numbers differ
    max_rel: float | None = None

    def add(self, other: "_Difference") -> None:
        self.differing += other.differing
        self.non_finite += other.non_finite
        if other.max_abs is not None and other.max_rel is not None:
            self.max_abs = max(self.max_abs or 0, other.max_abs)
            self.max_rel = max(self.max_rel or 0, other.max_rel)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a checkpoint's directory or file, or a Megatron run")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizer and RNG state")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Exit status: 0 the same, 1 different, 2 could not compare."


def run(arguments: argparse.Namespace) -> int:
    a, b = (Contents(path, weights_only=arguments.weights_only) for path in (arguments.a, arguments.b))
    a.add_lightning_state()
    b.add_lightning_state()
    document = a.unless_replaced(lambda: b.unless_replaced(lambda: _compare(a, b)))
    if arguments.json:
        show_json(document)
    else:
        _show(document, {file.label for file in a.files})
    return 0 if document["same"] else 1


def _compare(a: Contents, b: Contents) -> dict[str, Any]:
    old, new = a.tensors, b.tensors
    both = [(old[key], new[key]) for key in old if key in new]
    pairs = [(x, y) for x, y in both if x.shape == y.shape]
    with progress("checking") as report:
        unchecked = [file for side in (a, b) for file in side.check_files(report)]
    with BlockThreads(a.place.store, b.place.store, blocks=3) as threads:
        differences, without_crc = _compare_values(threads, pairs)
        objects, objects_not_compared = _compare_objects(threads, a, b)
    without_crc |= {key for file in unchecked for key in file.tensors} & {x.key for x, _ in pairs}
    both.sort(key=lambda pair: pair[0].key)
    old_objects, new_objects = (
        {name for part in side.parts for name in part.objects.values()} for side in (a, b)
    )
    changes = {
        "removed": sorted((old.keys() - new.keys()) | (old_objects - new_objects)),
        "added": sorted((new.keys() - old.keys()) | (new_objects - old_objects)),
        "shapes": [
            {"key": x.key, "a": list(x.shape), "b": list(y.shape)} for x, y in both if x.shape != y.shape
        ],
        "dtypes": [{"key": x.key, "a": _dtype(x), "b": _dtype(y)} for x, y in both if x.dtype != y.dtype],
        "values": [
            {"key": key, "elements": old[key].count, **vars(differences[key])} for key in sorted(differences)
        ],
        "objects": sorted(objects),
    }
    files = [*a.files, *b.files]
    as_bytes = {file.path: file.why_unlisted for file in files if file.why_unlisted}
    as_bytes |= {key: "it is no plain view of a storage" for file in files for key in file.unusual_tensors}
    return {
        "same": not any(changes.values()),
        "a": a.place.path,
        "b": b.place.path,
        **changes,
        "tensors_compared": len(pairs),
        "objects_not_compared": sorted(old_objects & new_objects & objects_not_compared),
        "tensors_without_crc": len(without_crc),
        "files_without_checksum": sorted({file.path for file in unchecked}),
        "files_not_compared": sorted(a.unread() | b.unread()),
        "compared_as_bytes": as_bytes,
    }


def _compare_values(threads: BlockThreads, pairs: list[Pair]) -> tuple[dict[str, _Difference], set[str]]:
    """Also return the keys of the DCP tensors that have no CRC."""
    for pair in pairs:
        for tensor in pair:
            if isinstance(tensor, WholeTensor):
                tensor.check_is_covered()
    differences: dict[str, _Difference] = {}
    done, total = 0, sum(x.nbytes for x, _ in pairs)
    old, new = TensorReader(threads, (x for x, _ in pairs)), TensorReader(threads, (y for _, y in pairs))

    def compare(
        window: list[tuple[Span, Span]], left: memoryview, right: memoryview, memory: memoryview
    ) -> list[tuple[Span, _Difference]]:
        old.fill(left, [x for x, _ in window], memory)
        new.fill(right, [y for _, y in window], memory)
        return [(x, _difference(x.values(left), y.values(right))) for x, y in window]

    with progress("comparing") as report:
        for results in threads.map(compare, _windows(pairs)):
            for span, difference in results:
                done += (span.stop - span.start) * span.tensor.dtype.itemsize
                if difference.differing:
                    differences.setdefault(span.tensor.key, _Difference()).add(difference)
            report(done, total)
    return differences, old.without_crc | new.without_crc


def _compare_objects(threads: BlockThreads, a: Contents, b: Contents) -> tuple[set[str], set[str]]:
    """Return the names of those that differ, and of those with a key that has no counterpart."""
    # An object in DCP's shards is hashed in another way than one in a file.
    old, new = ({key: type(part) for part in side.parts for key in part.objects} for side in (a, b))
    matched = {key for key in old if old[key] is new.get(key)}
    names = {key: name for part in (*a.parts, *b.parts) for key, name in part.objects.items()}

    def digests(side: Contents) -> dict[str, object]:
        found = (part.digests(threads, sorted(matched & part.objects.keys())) for part in side.parts)
        return {key: digest for in_part in found for key, digest in in_part.items()}

    before, after = digests(a), digests(b)
    differing = {names[key] for key in matched if before[key] != after[key]}
    return differing, {names[key] for key in names.keys() - matched}


def _windows(pairs: list[Pair]) -> Iterator[list[tuple[Span, Span]]]:
    window, at = list[tuple[Span, Span]](), 0
    for x, y in pairs:
        start, size = 0, max(x.dtype.itemsize, y.dtype.itemsize)
        while start < x.count:
            # A tensor that fits a block is not split, so that each of its shards takes one read.
            if at == BLOCK_BYTES or (at and BLOCK_BYTES - at < x.count * size <= BLOCK_BYTES):
                yield window
                window, at = [], 0
            stop = min(x.count, start + (BLOCK_BYTES - at) // size)
            window.append((Span(x, start, stop, at), Span(y, start, stop, at)))
            start, at = stop, round_up(at + (stop - start) * size, ALIGNMENT)
    if window:
        yield window


def _bits(values: torch.Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy().view("u8" if values.nbytes % 8 == 0 else "u1")


def _difference(x: torch.Tensor, y: torch.Tensor) -> _Difference:
    result = _Difference()
    if x.dtype == y.dtype and np.array_equal(_bits(x), _bits(y)):
        return result
    for part, other in zip(x.split(_STEP), y.split(_STEP), strict=True):
        if x.dtype == y.dtype and x.dtype in (torch.int64, torch.uint64):
            result.add(_of_wide_integers(part.numpy(), other.numpy()))
            continue
        wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
        try:
            numbers = part.to(wide).numpy(), other.to(wide).numpy()
        except RuntimeError:  # a packed dtype, whose elements are not numbers
            rows = [t.view(torch.uint8).view(len(t), -1) for t in (part, other)]
            result.differing += int((rows[0] != rows[1]).any(1).sum()) if x.dtype == y.dtype else len(part)
        else:
            result.add(_of_numbers(*numbers))
    return result


def _of_numbers(x: np.ndarray, y: np.ndarray) -> _Difference:
    """A NaN equals a NaN, and -0.0 equals 0.0."""
    parts = [values.view(np.float64) for values in (x, y)]
    unequal = (parts[0] != parts[1]) & ~(np.isnan(parts[0]) & np.isnan(parts[1]))
    unequal = unequal[::2] | unequal[1::2] if x.dtype.kind == "c" else unequal
    finite = unequal & np.isfinite(x) & np.isfinite(y)
    differing, count = int(np.count_nonzero(unequal)), int(np.count_nonzero(finite))
    if not count:
        return _Difference(differing, differing)
    x, y = (x, y) if count == len(x) else (x[finite], y[finite])
    with np.errstate(over="ignore"):
        distance = np.minimum(np.abs(x - y), sys.float_info.max)
        relative = distance / np.maximum(np.abs(x), np.abs(y))
    return _Difference(differing, differing - count, float(distance.max()), float(relative.max()))


def _of_wide_integers(x: np.ndarray, y: np.ndarray) -> _Difference:
    """A double would round a small difference away."""
    high, low = np.maximum(x, y)[x != y], np.minimum(x, y)[x != y]
    if not len(high):
        return _Difference()
    distance = high.view(np.uint64) - low.view(np.uint64)
    relative = distance / np.maximum(np.abs(high.astype(float)), np.abs(low.astype(float)))
    return _Difference(len(high), 0, int(distance.max()), float(relative.max()))


def _dtype(tensor: SavedTensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _show(found: dict[str, Any], plain_files: set[str]) -> None:
    say(f"A is {found['a']}, and B is {found['b']}", "dim")
    for key in found["removed"]:
        say(f"only in A: {key}", "red")
    for key in found["added"]:
        say(f"only in B: {key}", "green")
    for kind in ("shape", "dtype"):
        for change in found[f"{kind}s"]:
            say(f"{kind} of {change['key']}: {change['a']} in A, {change['b']} in B", "yellow")
    for key in found["objects"]:
        say(f"{'file' if key in plain_files else 'pickled object'} {key}: its bytes differ", "yellow")
    rows = [
        (
            value["key"],
            *("" if value[name] is None else f"{value[name]:.3g}" for name in ("max_abs", "max_rel")),
            f"{value['differing']} of {value['elements']}",
            value["non_finite"] or "",
        )
        for value in found["values"]
    ]
    if rows:
        show_table(("tensor", "max abs", "max rel", "differing", "NaN or Inf"), rows)
    if names := found["objects_not_compared"]:
        text = f"{len(names)} pickled object(s) are sharded differently, or in other formats"
        say(f"{text}, and were not compared: {', '.join(names)}", "dim")
    if names := found["files_not_compared"]:
        say(f"Not compared: {', '.join(names)}", "dim")
    for name, reason in found["compared_as_bytes"].items():
        say(f"{name} was compared only by its bytes: {reason}", "yellow")
    if paths := found["files_without_checksum"]:
        say(f"These files have no checksum: {', '.join(paths)}", "yellow")
    if count := found["tensors_without_crc"]:
        say(f"{count} tensor(s) have no CRC, so damage to them would show as a difference.", "yellow")
    compared = found["tensors_compared"]
    if found["same"]:
        say(f"same: {compared} tensor(s) have equal values", "green")
    else:
        text = f"different: values differ in {len(rows)} of the {compared} tensor(s) that were compared"
        say(text + (f", and in {len(found['objects'])} object(s)" if found["objects"] else ""), "red")
