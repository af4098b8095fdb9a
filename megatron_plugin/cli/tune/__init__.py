"""`fast-ckpt tune`: searches the settings on the user's storage, and writes a config file."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ...config import FILE_VARIABLE, values
from ...errors import FastCkptError
from ...stores import files
from ...timing.record import format_bytes
from ..options import typed
from ..terminal import progress_bar, say, show_table
from .search import DEFAULT, MIN_PAIRS, Outcome, OutOfTime, Settings, search
from .trials import StorageTrials, storage_trials

_ROWS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        help="an existing directory on the checkpoints' storage, or a bucket's URL",
    )
    parser.add_argument(
        "--seconds", type=typed(values.duration), default=60.0, metavar="N", help="time limit (default: 60)"
    )
    parser.add_argument(
        "--ranks", type=typed(values.count), default=1, metavar="N", help="ranks per node (default: 1)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("fast_ckpt_tuned.yaml"),
        metavar="FILE",
        help="the config file to write, as JSON if it ends in .json (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    output = Path(os.path.realpath(arguments.output))
    if (output.exists() and not output.is_file()) or not os.access(f"{output.parent}/", os.W_OK):
        raise FastCkptError(f"cannot write {arguments.output}: give a file's name in a writable directory")
    deadline = time.monotonic() + arguments.seconds
    with storage_trials(arguments.directory, arguments.ranks, deadline) as trials, _showing_time(trials):
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
        try:
            with contextlib.suppress(OutOfTime):
                trials.calibrate()
            outcome = search(trials, trials.backends()) if trials.seconds_left() > 0 else Outcome()
        finally:
            signal.signal(signal.SIGTERM, previous)
        if len(outcome.timings) < 2:
            raise FastCkptError(f"{arguments.seconds:g} s is too short to compare anything: raise --seconds")
        _show_timings(trials, outcome, arguments.ranks)
    verdict = _verdict(outcome)
    comment = f"fast-ckpt tune --ranks {arguments.ranks}: {verdict}"
    files.replace_durably(str(output), _content(outcome.best, comment, as_json=output.suffix == ".json"))
    say()
    say(verdict, "bold")
    if not outcome.searched_all:
        say("The time ran out before every setting was tried: raise --seconds.", "yellow")
    say(f"To use it: export {FILE_VARIABLE}={shlex.quote(str(output))}")
    return 0


@contextlib.contextmanager
def _showing_time(trials: StorageTrials) -> Iterator[None]:
    total, done = trials.seconds_left(), threading.Event()
    with progress_bar() as bar:
        task = bar.add_task("Trying settings", total=total)

        def tick() -> None:
            while not done.wait(0.2):
                bar.update(task, completed=total - trials.seconds_left())

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _as_typed(settings: Settings) -> dict[str, object]:
    chosen = {name: value or "auto" for name, value in settings._asdict().items()}
    return chosen | ({"block_size": f"{settings.block_size >> 20}MiB"} if settings.block_size else {})


def _content(settings: Settings, comment: str, *, as_json: bool) -> bytes:
    if as_json:
        return f"{json.dumps(_as_typed(settings), indent=2)}\n".encode()
    return "".join([f"# {comment}\n", *(f"{k}: {v}\n" for k, v in _as_typed(settings).items())]).encode()


def _show_timings(trials: StorageTrials, outcome: Outcome, ranks: int) -> None:
    medians = {settings: statistics.median(seconds) for settings, seconds in outcome.timings.items()}
    ranked = sorted(medians, key=medians.__getitem__)
    marks = {outcome.challenger: "challenger", DEFAULT: "default"}
    rows = [
        (
            marks.get(settings, ""),
            *_as_typed(trials.resolve(settings)).values(),
            len(outcome.timings[settings]),
            f"{ranks * trials.nbytes / 1e9 / medians[settings]:.2f}",
        )
        for settings in ranked
        if settings in marks or settings in ranked[:_ROWS_SHOWN]
    ]
    say(f"The fastest of {len(ranked)} settings, saving {ranks} x {format_bytes(trials.nbytes)} with fsync:")
    show_table(("", *Settings._fields, "trials", "GB/s"), rows, text_columns=2)


def _verdict(outcome: Outcome) -> str:
    if outcome.challenger == DEFAULT:
        return "Keeping the default: nothing was faster twice in a row."
    if len(outcome.pairs) < MIN_PAIRS:
        return "Keeping the default: the time was too short to confirm a gain."
    measured = f"{outcome.gain:.2f}x the default's speed in {len(outcome.pairs)} fresh pairs of saves"
    if outcome.best == DEFAULT:
        return f"Keeping the default: the challenger had {measured}, which is within the noise."
    changes = ", ".join(
        f"{name}={value}" for name, value in _as_typed(outcome.best).items() if value != "auto"
    )
    return f"Chose {changes}: {measured}."
