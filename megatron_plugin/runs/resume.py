"""The one resume loop: load the chosen checkpoint, and after damage the next one of its line."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from ..distributed.ranks import Ranks, attempt
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, describe
from ..timing.record import Alert
from ..timing.reporter import reporter
from ..util.notices import warn
from .catalog import Catalog
from .choice import NAMED, Choice, ResumeRequest, choose
from .replacing import replaced

T = TypeVar("T")


class NearerTier(Protocol):
    """Holds steps that are newer than the run's own. All methods but `blame` and `excuse` are collective."""

    def find(self, shared: Choice | None, damaged: Mapping[str, str]) -> Choice | None: ...

    def reject(self, choice: Choice, reason: str) -> None: ...

    def blame(self, step: int) -> None: ...

    def excuse(self, step: int) -> None: ...

    def begin(self, loaded: Choice | None) -> None: ...


def resume(
    source: Catalog,
    request: ResumeRequest,
    load: Callable[[Choice], T],
    *,
    ranks: Ranks,
    own: Catalog | None,
    alert: Callable[[Alert], None],
    tier: NearerTier | None = None,
    preserve: Callable[[list[str]], str] = lambda paths: "",
) -> T:
    """Collective. `load` must raise `DamagedCheckpointError` on every rank or on none.

    `own` is the run that this job saves to: it learns what the job continues, and what is damaged in it.
    After a fallback, the first rank gives `preserve` the damaged paths, and its words join the alert.
    """
    damaged: dict[str, str] = {}  # only the first rank's is complete
    blamed: dict[int, type[Exception]] = {}  # the local steps that failed to load on this rank, and how

    def on_first(action: Callable[[], Any]) -> Any:
        return ranks.on_first(action, doing=f"resuming from {source.run.path}", raises=LoadError)

    def next_choice() -> Choice:
        try:
            shared = on_first(lambda: choose(source, request, damaged))
        except DamagedCheckpointError:
            if nearer and (local := nearer.find(None, damaged)):
                return local
            raise
        return (nearer and nearer.find(shared, damaged)) or shared

    def load_local(tier: NearerTier, step: int) -> Any:
        """Whatever goes wrong, on any rank, is raised on all as an error of ours."""
        result, error = attempt(lambda: load(choice))
        if isinstance(error, DamagedCheckpointError) and error.is_final:  # of a load inside this one
            raise error
        if error:
            blamed[step] = type(error)
            tier.blame(step)
        if isinstance(error, DamagedCheckpointError) or (
            isinstance(error, FastCkptError) and error.is_on_every_rank
        ):
            raise error
        ranks.agree(error, doing=f"loading local step {step}", raises=LoadError)
        return result

    def conclude() -> str:
        loaded = None if choice.local_step else choice.name
        if loaded and source.fingerprint(loaded) != choice.mark:  # a framework reads it in parts
            raise replaced(source.path(loaded))
        _remember(source, own, {**damaged, **({loaded: None} if loaded else {})})
        if own and request.continues and choice.name:
            own.continue_from(choice.name, choice.mark)
        return preserve([source.path(name) for name in damaged]) if choice.fell_back else ""

    is_own_resume = tier and request.continues and request.no_fallback != NAMED
    nearer = tier if is_own_resume and on_first(lambda: _is_same(own, source)) else None
    failure = ""
    try:
        while True:
            choice = next_choice()
            if failure and not choice.path:  # the model holds a part of what failed to load
                raise DamagedCheckpointError(f"there is nothing else to resume from: {failure}")
            try:
                result = (
                    load_local(nearer, choice.local_step) if nearer and choice.local_step else load(choice)
                )
                break
            except Exception as error:
                is_damage = isinstance(error, DamagedCheckpointError) and not error.is_final
                if nearer and choice.local_step and not getattr(error, "is_final", False):
                    nearer.reject(choice, failure := str(error))
                elif is_damage and choice.name:
                    damaged[choice.name] = failure = str(error)
                else:
                    # If shared storage fails in the same way, the fault is the job's, such as a wrong option.
                    for step, kind in blamed.items():
                        if nearer and kind is type(error):
                            nearer.excuse(step)
                    raise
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
    if tier and request.continues:
        tier.begin(choice)
    if choice.fell_back:
        text = f"Resuming from {choice.path}: {'; '.join(choice.notes)}. Nothing was deleted. {preserved}"
        alert(Alert("Fell back to the newest whole checkpoint", text.strip()))
    elif choice.notes:
        alert(Alert("Check the checkpoint trackers", "; ".join(choice.notes)))
    return result


def _is_same(own: Catalog | None, source: Catalog) -> bool:
    return own is not None and own.run.identity() == source.run.identity()


def _remember(source: Catalog, own: Catalog | None, findings: dict[str, str | None]) -> None:
    """A run that this job only reads is never written to."""
    try:
        if own and _is_same(own, source):
            own.remember(findings)
    except (OSError, LoadError) as error:
        warn(f"could not note the damage in {source.run.path}: {describe(error)}")
