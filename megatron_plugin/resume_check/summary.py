"""Joins all ranks' findings, and puts them in a few lines."""

import collections
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from .findings import Findings, Problem
from .parts import LiveState

_GROUPS_SHOWN = 6
_RANKS_SHOWN = 4


class Summary(NamedTuple):
    tensors: int  # How many were compared, or are missing.
    values: int
    mismatches: int
    differences: str
    notes: str
    bytes_read: int


def summarize(by_rank: Iterable[Findings], state: LiveState, *, continues: bool) -> Summary:
    joined, ranks, size = Findings(), collections.defaultdict[str, set[int]](set), 0
    for size, own in enumerate(by_rank, 1):
        joined.saved |= own.saved
        joined.values |= own.values
        joined.unsaved |= own.unsaved
        joined.skipped |= own.skipped
        joined.bytes_read += own.bytes_read
        for name, boxes in own.held.items():
            joined.held.setdefault(name, set()).update(boxes)
        for name, problem in own.problems.items():
            joined.note(name, *problem)
            ranks[name].add(size - 1)
    for name, count in joined.saved.items():
        if 0 < (held := sum(math.prod(sizes) for _, sizes in joined.held.get(name, ()))) < count:
            joined.note(name, Problem.MISSING, f"the ranks hold {held} of {count} elements")
        elif name not in joined.held or held < count:
            joined.note(name, Problem.MISSING)

    patterns = [*state.not_loaded.values(), *state.not_compared.values()]

    def counted(names: Iterable[str]) -> set[str]:
        return {name for name in names if not any(re.search(pattern, name) for pattern in patterns)}

    problems = {name: joined.problems[name] for name in counted(joined.problems)}
    not_loaded, not_compared = list(state.not_loaded), list(state.not_compared)
    # A job that takes only weights may have no place for some, such as those of another task's head.
    unused = set() if continues else {name for name in problems if problems[name][0] is Problem.MISSING}
    problems = {name: problem for name, problem in problems.items() if name not in unused}
    skipped = counted(joined.skipped) - problems.keys()
    notes = {
        "Not loaded, as asked": not_loaded + _grouped(unused),
        "Not compared": not_compared + _grouped(skipped),
        "Not in the checkpoint": _grouped(counted(joined.unsaved)),
    }
    details = {name: detail for name, (_, detail) in problems.items()}
    differences = {
        kind.value: _grouped(
            [n for n in problems if problems[n][0] is kind], details, ranks if size > 1 else {}
        )
        for kind in Problem
    }
    return Summary(
        tensors=len(counted(joined.saved) - unused - skipped),
        values=len(counted(joined.values)),
        mismatches=len(problems),
        differences=_sentences(differences),
        notes=_sentences(notes),
        bytes_read=joined.bytes_read,
    )


def _sentences(lists: Mapping[str, list[str]]) -> str:
    return " ".join(f"{heading}: {'; '.join(items)}." for heading, items in lists.items() if items)


def _grouped(
    names: Collection[str],
    details: Mapping[str, str] | None = None,
    ranks: Mapping[str, set[int]] | None = None,
) -> list[str]:
    """Names that differ only in their numbers share a group. Too many groups merge by their two ends."""
    groups: dict[str, list[str]] = {}
    for ends in (None, (3, 1), (2, 1), (1, 1), (1, 0)):
        groups = {}
        for name in sorted(names):
            groups.setdefault(_pattern(name, ends), []).append(name)
        if len(groups) <= _GROUPS_SHOWN:
            break
    lines = []
    for pattern, members in itertools.islice(groups.items(), _GROUPS_SHOWN):
        where = sorted({rank for name in members for rank in (ranks or {}).get(name, ())})
        example = f"{len(members)} of them, such as {members[0]}" if len(members) > 1 else ""
        remarks = ", ".join(filter(None, (example, (details or {}).get(members[0]), _on_ranks(where))))
        lines.append((pattern if example else members[0]) + (f" ({remarks})" if remarks else ""))
    rest = sum(map(len, list(groups.values())[_GROUPS_SHOWN:]))
    return [*lines, f"and {rest} more"] if rest else lines


def _pattern(name: str, ends: tuple[int, int] | None) -> str:
    words = re.sub(r"(?<![A-Za-z0-9])[0-9]+|(?<=[A-Za-z])[0-9]+(?=\.)", "*", name).split(".")
    if ends and len(words) > sum(ends):
        words = [*words[: ends[0]], "*", *words[len(words) - ends[1] :]]
    return ".".join(words)


def _on_ranks(ranks: list[int]) -> str:
    if len(ranks) > _RANKS_SHOWN:
        return f"on {len(ranks)} ranks from rank {ranks[0]}"
    return f"on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""
