"""`fast-ckpt diff`: how two checkpoints' whole tensors differ, however each was sharded."""

import argparse
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..engine.reader import CheckedReader, Request
from ..format.container import ALIGNMENT
from ..format.layout import round_up
from ..format.names import COMMON_KEY
from ..integrity.block_threads import BLOCK_BYTES, BlockThreads, OpenFiles
from ..integrity.values import Span, ValueReader, WholeTensor
from .source import Source, object_name
from .terminal import progress, say, show_json, show_table

_STEP = 1 << 15  # elements that a thread holds in double precision at once

Pair = tuple[WholeTensor, WholeTensor]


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
    parser.add_argument("a", metavar="A", help="a checkpoint, or a run, which means its newest")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizer and RNG state")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Exit status: 0 the same, 1 different, 2 could not compare."


def run(arguments: argparse.Namespace) -> int:
    a, b = (Source(path, weights_only=arguments.weights_only) for path in (arguments.a, arguments.b))
    document = a.began.unless_replaced(lambda: b.began.unless_replaced(lambda: _compare(a, b)))
    (show_json if arguments.json else _show)(document)
    return 0 if document["same"] else 1


def _compare(a: Source, b: Source) -> dict[str, Any]:
    old, new = a.whole_tensors(), b.whole_tensors()
    both = [(old[key], new[key]) for key in old if key in new]
    pairs = [(x, y) for x, y in both if x.shape == y.shape]
    differences, without_crc = _compare_values(a, b, pairs)
    both.sort(key=lambda pair: pair[0].key)
    # The common state holds the job's arguments, such as its paths.
    objects = sorted((a.index.objects.keys() & b.index.objects.keys()) - {COMMON_KEY})
    unmatched = {object_name(key) for key in a.index.objects.keys() ^ b.index.objects.keys()}
    changes = {
        "removed": sorted((old.keys() - new.keys()) | (a.object_names - b.object_names)),
        "added": sorted((new.keys() - old.keys()) | (b.object_names - a.object_names)),
        "shapes": [
            {"key": x.key, "a": list(x.shape), "b": list(y.shape)} for x, y in both if x.shape != y.shape
        ],
        "dtypes": [{"key": x.key, "a": _dtype(x), "b": _dtype(y)} for x, y in both if x.dtype != y.dtype],
        "values": [
            {"key": key, "elements": old[key].count, **vars(differences[key])} for key in sorted(differences)
        ],
        "objects": _differing_objects(a, b, objects),
    }
    return {
        "same": not any(changes.values()),
        "a": a.place.path,
        "b": b.place.path,
        **changes,
        "tensors_compared": len(pairs),
        "objects_not_compared": sorted(a.object_names & b.object_names & unmatched),
        "tensors_without_crc": without_crc,
    }


def _compare_values(a: Source, b: Source, pairs: list[Pair]) -> tuple[dict[str, _Difference], int]:
    for pair in pairs:
        for tensor in pair:
            tensor.check_is_covered()
    differences: dict[str, _Difference] = {}
    done, total = 0, sum(x.nbytes for x, _ in pairs)
    with BlockThreads(a.data, b.data, blocks=3) as threads, progress("comparing") as report:
        old, new = ValueReader(threads, a.data), ValueReader(threads, b.data)

        def compare(
            window: list[tuple[Span, Span]], left: memoryview, right: memoryview, memory: memoryview
        ) -> list[tuple[Span, _Difference]]:
            old.fill(left, [x for x, _ in window], memory)
            new.fill(right, [y for _, y in window], memory)
            return [(x, _difference(_values(x, left), _values(y, right))) for x, y in window]

        for results in threads.map(compare, _windows(pairs)):
            for span, difference in results:
                done += (span.stop - span.start) * span.tensor.dtype.itemsize
                if difference.differing:
                    differences.setdefault(span.tensor.key, _Difference()).add(difference)
            report(done, total)
    return differences, len(old.without_crc | new.without_crc)


def _differing_objects(a: Source, b: Source, keys: list[str]) -> list[str]:
    with BlockThreads(a.data, b.data) as threads:
        old, new = threads.files(a.data), threads.files(b.data)

        def differs(key: str, _: memoryview) -> bool:
            return _digests(a, old, key) != _digests(b, new, key)

        found = zip(keys, threads.map(differs, keys), strict=True)
        return sorted({object_name(key) for key, is_different in found if is_different})


def _digests(source: Source, files: OpenFiles, key: str) -> dict[str, bytes]:
    """Hash an object's pickle and storages. The container's other members depend on the writer."""
    reader, request, digests = CheckedReader(source.data), Request(key, source.index.objects[key], None), {}
    with reader.naming(request), files.use(request.extent.file) as file:
        archive = reader.check_alone(file, request)
        for member in archive.records:
            if member == "data.pkl" or member.startswith("data/"):
                digest = hashlib.sha256()
                for piece in archive.pieces(member):
                    digest.update(piece)
                digests[member] = digest.digest()
    return digests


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


def _values(span: Span, memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=span.tensor.dtype, count=span.stop - span.start, offset=span.at)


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


def _dtype(tensor: WholeTensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _show(found: dict[str, Any]) -> None:
    say(f"A is {found['a']}, and B is {found['b']}", "dim")
    for key in found["removed"]:
        say(f"only in A: {key}", "red")
    for key in found["added"]:
        say(f"only in B: {key}", "green")
    for kind in ("shape", "dtype"):
        for change in found[f"{kind}s"]:
            say(f"{kind} of {change['key']}: {change['a']} in A, {change['b']} in B", "yellow")
    for key in found["objects"]:
        say(f"pickled object {key}: its bytes differ", "yellow")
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
    if count := len(found["objects_not_compared"]):
        say(f"{count} pickled object(s) are sharded differently, and were not compared.", "dim")
    if count := found["tensors_without_crc"]:
        say(f"{count} tensor(s) have no CRC, so damage to them would show as a difference.", "yellow")
    compared = found["tensors_compared"]
    if found["same"]:
        say(f"same: {compared} tensor(s) have equal values", "green")
    else:
        text = f"different: values differ in {len(rows)} of the {compared} tensor(s) that were compared"
        say(text + (f", and in {len(found['objects'])} object(s)" if found["objects"] else ""), "red")
