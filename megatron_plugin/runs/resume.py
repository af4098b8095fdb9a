"""The one resume loop: load the chosen checkpoint, and after damage the next one of its line."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import DamagedCheckpointError, LoadError, describe
from ..notices import warn
from ..ranks import Ranks
from ..timing.record import Alert
from ..timing.reporter import reporter
from .catalog import Catalog
from .choice import Choice, Wish, choose
from .replacing import replaced

T = TypeVar("T")


def resume(
    source: Catalog,
    wish: Wish,
    load: Callable[[Choice], T],
    *,
    ranks: Ranks,
    own: Catalog | None,
    alert: Callable[[Alert], None],
    preserve: Callable[[list[str]], str] = lambda paths: "",
) -> T:
    """Collective. `load` must raise `DamagedCheckpointError` on every rank or on none.

    `own` is the run that this job saves to: it learns what the job continues, and what is damaged in it.
    After a fallback, the first rank gives `preserve` the damaged paths, and its words join the alert.
    """
    damaged: dict[str, str] = {}  # only the first rank's is complete

    def on_first(action: Callable[[], Any]) -> Any:
        return ranks.on_first(action, doing=f"resuming from {source.run.path}", raises=LoadError)

    def conclude() -> str:
        if choice.name and source.fingerprint(choice.name) != choice.mark:  # a framework reads it in parts
            raise replaced(source.path(choice.name))
        _remember(source, own, {**damaged, **({choice.name: None} if choice.name else {})})
        if own and wish.continues and choice.name:
            own.continue_from(choice.name, choice.mark)
        return preserve([source.path(name) for name in damaged]) if choice.fell_back else ""

    try:
        while True:
            choice: Choice = on_first(lambda: choose(source, wish, damaged))
            try:
                result = load(choice)
                break
            except DamagedCheckpointError as error:
                if not choice.name or error.is_final:
                    raise
                damaged[choice.name] = str(error)
            gc.collect()  # the traceback's cycles hold the attempt's tensors, and two sets may not fit
    except DamagedCheckpointError as error:
        if not error.is_final:  # or a load inside this one, such as a teacher's, has said so
            error.is_final = True
            if ranks.is_first:
                _remember(source, own, dict(damaged))
            alert(Alert("Resume failed", str(error)))
            reporter.flush_before_failing()
        raise
    preserved = on_first(conclude)
    if choice.fell_back:
        text = f"Resuming from {choice.path}: {'; '.join(choice.notes)}. Nothing was deleted. {preserved}"
        alert(Alert("Fell back to the newest whole checkpoint", text.strip()))
    elif choice.notes:
        alert(Alert("Check the checkpoint trackers", "; ".join(choice.notes)))
    return result


def _remember(source: Catalog, own: Catalog | None, findings: dict[str, str | None]) -> None:
    """A run that this job only reads is never written to."""
    try:
        if own and own.run.identity() == source.run.identity():
            own.remember(findings)
    except (OSError, LoadError) as error:
        warn(f"could not note the damage in {source.run.path}: {describe(error)}")
