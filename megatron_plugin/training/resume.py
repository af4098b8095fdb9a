"""Chooses the checkpoint to resume from. Reads files and changes none."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import DamagedCheckpointError, LoadError, describe
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from ..runs.checkup import examine, run_config_problems
from ..runs.trackers import positions, read_tracker


class Choice(NamedTuple):
    position: Position | None  # None: nothing was ever committed here
    notes: list[str]  # what the user must be told
    fell_back: bool = False
    unusable: tuple[str, ...] = ()  # the directories that were passed over


def choose(
    run_directory: str, *, trackers: tuple[str, ...], rejected: Mapping[str, str], fallback: bool
) -> Choice:
    """`trackers` are in order of precedence. `rejected` holds the directories whose load met damage."""
    named: dict[str, Position] = {}
    troubles: list[str] = []
    for name in trackers:
        try:
            if position := read_tracker(run_directory, name):
                named[name] = position
        except DamagedCheckpointError as error:
            troubles.append(str(error))
    if not named and not troubles:
        if found := positions(run_directory):
            return Choice(None, [f"{run_directory} holds {found[0].name}, but no tracker: it is not resumed"])
        return Choice(None, [])

    def flaw(position: Position) -> str | None:
        directory = os.path.join(run_directory, position.name)
        return rejected.get(os.path.realpath(directory)) or _structural_flaw(directory)

    deciding = next(iter(named), None)
    # An unreadable tracker that ranks higher may have named a newer checkpoint than this one does.
    trusted = deciding and not (troubles and deciding != trackers[0])
    passed_over = set()
    if deciding and trusted:
        position = named[deciding]
        if not (reason := flaw(position)):
            if len(set(named.values())) > 1:
                troubles.append(
                    f"{STATE_TRACKER} names {named[STATE_TRACKER].name}, but {TEXT_TRACKER} names "
                    f"{named[TEXT_TRACKER].name}. {deciding} wins; to load another, pass --ckpt-step"
                )
            return Choice(position, troubles)
        troubles.append(f"{position.name}, which {deciding} names, is unusable: {reason}")
        passed_over.add(position)

    if not fallback:
        raise DamagedCheckpointError(
            f"cannot resume from {run_directory}: {'; '.join(troubles)}. Fallback is off"
        )
    # `release` is step 0, which is no place to fall back to.
    for position in (p for p in positions(run_directory) if p not in passed_over and not p.release):
        if not (reason := flaw(position)):
            unusable = tuple(os.path.realpath(os.path.join(run_directory, p.name)) for p in passed_over)
            return Choice(position, troubles, True, unusable)
        troubles.append(f"{position.name} is unusable: {reason}")
        passed_over.add(position)
    raise DamagedCheckpointError(f"there is no whole checkpoint in {run_directory}: {'; '.join(troubles)}")


def require_whole(run_directory: str, position: Position) -> None:
    """For a checkpoint that the user has named, where no other will do."""
    directory = os.path.join(run_directory, position.name)
    if reason := _structural_flaw(directory):
        raise DamagedCheckpointError(f"{directory}, which --ckpt-step names, is unusable: {reason}")


def _structural_flaw(directory: str) -> str | None:
    """What can be seen without reading the shards, whose CRCs the load checks."""
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return "its directory is missing"
    except OSError as error:
        raise LoadError(f"cannot list {directory}: {describe(error)}") from error
    if any(name.startswith("mp_rank_") for name in names):
        return None  # the legacy format, which Megatron loads by itself
    problems = examine(directory, contents=False).problems or run_config_problems(directory)
    return str(problems[0]) if problems else None
