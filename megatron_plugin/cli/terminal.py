"""Terminal output. Names from checkpoints and logs are shown, never taken as markup or control codes."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ..errors import printable

_WIDTH_OF_A_PIPE = 1000


def say(text: object = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(
            Text(printable(title)), justify="left" if column < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table)


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """On stderr, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        yield progress


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """One bar, and what to tell the bytes done and the bytes in all."""
    with progress_bar() as bar:
        task = bar.add_task(description)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
