"""`TrainerRun`: the one owner of a job's saving, resuming, retention and local tier."""

import concurrent.futures
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..dcp.reader import load_state
from ..distributed.ranks import Ranks
from ..engine.node_ranks import count_ranks_on_node
from ..engine.resources import IoResources
from ..errors import ConfigError, LoadError, SaveError
from ..local.save import LocalSave
from ..local.tier import LocalTier
from ..patching import switch_state
from ..resume_check.check import check, say_no_resume_check
from ..resume_check.parts import AskForState, Load
from ..runs.choice import Choice, ResumeRequest
from ..runs.resume import resume
from ..runs.steps import step_and_run
from ..saving.checkpointer import Checkpointer
from ..saving.reserving import reserve_alone, reserve_for
from ..stores import store_at
from ..stores.posix import PosixStore
from ..stores.staged_directory import restore_replaced
from ..stores.unsynced import Pace
from ..timing.clock import Clock
from ..timing.record import Alert
from ..util.notices import warn_once
from ..util.paths import Location, absolute, parent_and_name
from .attempt import Attempt
from .checking import CheckedFiles, IsChosen
from .directory import RunDirectory, RunOptions
from .file_step import FileStep, Returns
from .open_step import opened
from .step import Step

T = TypeVar("T")


class TrainerRun:
    """An adapter tells it where its trainer saves, and when. It decides everything else.

    The order of calls is `resume`, `prepare`, and then after each training step `step` or `local_save_due`.
    All ranks make each call. `options` is asked every time, because a script may change them as it goes.
    """

    _checkpointer_class = Checkpointer

    def __init__(
        self,
        options: Callable[[], RunOptions],
        clock: Clock,
        resources: IoResources | None = None,
        *,
        is_asked_for: bool = False,
    ) -> None:
        """A run that `is_asked_for` by name raises where the switch would only warn."""
        self.config, self.clock = clock.config, clock
        self.checkpointer = self._checkpointer_class(clock.config, clock, resources)
        self.checkpointer.is_asked_for = is_asked_for
        self.saving: Step | None = None  # inside `step`
        self.loading: Attempt | None = None  # inside the `load` that `resume` calls
        self._options = options
        self._directories: dict[RunOptions, RunDirectory] = {}
        self._due: LocalSave | None = None
        self._last_saved: int | None = None
        self._has_counted_ranks = False
        self._paces = {is_local: Pace() for is_local in (False, True)}
        self._in_background: Step | None = None
        self._unchecked: Load | None = None

    @property
    def directory(self) -> RunDirectory:
        """Where the job saves. Asking for it raises if the settings can't work there."""
        if (options := self._options()) not in self._directories:
            self._directories[options] = RunDirectory(options, self.config)
        return self._directories[options]

    @property
    def has_local_tier(self) -> bool:
        return self._tier is not None

    def resume(
        self,
        load: Callable[[Choice | None], T],
        request: ResumeRequest,
        *,
        source: RunOptions | None = None,
        ranks: Ranks | None = None,
        preserve: Callable[[list[str]], str] = lambda paths: "",
        report: Callable[[Callable[[float], None]], object] = lambda log: log(0.0),
        log_directory: str | None = None,
        uses_local_tier: bool = True,
        is_checked: bool = True,
    ) -> T:
        """Call `load` with the checkpoint to take, and after damage with the next one. Logs the load.

        `source` is the run to load from, by default the job's own. A choice without a path means that there
        is nothing to resume from. `load` gets None where only the trainer can tell, as for its own URLs.
        `report` gets what logs the load, which takes the seconds of any loading that follows this call.
        `is_checked` is false for a load into something that the job does not train.
        """
        ranks, started, outer = ranks or Ranks(), time.monotonic(), self.loading
        source = source or self._options()
        catalog, attempts = source.catalog(self.config.timeout), list[Attempt]()

        def attempt(choice: Choice | None) -> T:
            self.loading = this = Attempt(catalog, choice)
            attempts[:] = [this]
            try:
                result = load(choice)
            finally:
                self.loading = outer
            this.check_was_loaded(request)
            return result

        if catalog:
            if ranks.is_first and isinstance(catalog.run, PosixStore):
                with contextlib.suppress(OSError):  # The job may only read this run.
                    restore_replaced(catalog.run.path)
            own, tier = (
                self.directory.catalog,
                self._tier if uses_local_tier and request.continues and ranks.size == Ranks().size else None,
            )
            result = resume(
                catalog,
                request,
                attempt,
                ranks=ranks,
                own=own,
                alert=self.alert,
                tier=tier,
                preserve=preserve,
            )
        else:
            result = attempt(None)
        if path := (last := attempts[0]).loaded_path:
            step = self._step_of(path, source) if last.step is None else last.step
            seconds = time.monotonic() - started
            report(
                lambda more_s: self.clock.report_load(
                    step, path, seconds + more_s, last.bytes_read, ranks, log_directory or self._log_directory
                )
            )
            if self.config.check_resume and is_checked:
                resources, log = self.checkpointer.resources, log_directory or self._log_directory
                self._unchecked = Load(
                    step, path, ranks, resources, request.continues, log, last.stores, last.shards
                )
        elif self.config.check_resume and is_checked and last.has_checkpoint:
            say_no_resume_check("the trainer has loaded this format by itself")
        return result

    def check_resume(self, ask: AskForState) -> None:
        """Before the first step, compare the state that `ask` returns with the last load. It never raises.

        It does nothing without the setting, without a load, and the second time.
        """
        load, self._unchecked = self._unchecked, None
        if load:
            check(load, ask)

    def cannot_check_resume(self, reason: str) -> None:
        self._unchecked = None
        if self.config.check_resume:
            say_no_resume_check(reason)

    def check_files(
        self,
        path: str,
        is_needed: IsChosen = lambda file: True,
        ranks: Ranks | None = None,
        *,
        is_kept: IsChosen = lambda file: False,
    ) -> CheckedFiles:
        """Check a checkpoint that the trainer is about to load by itself. Damage raises on every rank.

        `is_kept` says whether this rank will load a file through the result, into the CPU's memory.
        """
        (files := CheckedFiles(path, self.config.timeout)).check(ranks or Ranks(), is_needed, is_kept)
        self.note_load(path, files.nbytes)
        return files

    def ends_in_an_unknown_format(self, source: RunOptions) -> bool:
        """Whether the step that the trainer by itself would resume from is one that we can't judge."""
        catalog = source.catalog(self.config.timeout)
        look = catalog.ends_in_an_unknown_format if catalog else bool
        return Ranks().on_first(look, doing=f"resuming from {source.directory}", raises=LoadError)

    def load_state(self, state: dict[str, Any], path: Location) -> None:
        """`dcp.load` through our reader. Damage raises `DamagedCheckpointError` on every rank."""
        self.note_load(path, load_state(state, path, self.config))

    def note_load(self, path: Location, nbytes: int) -> None:
        """This rank has read `nbytes` of the checkpoint at `path`, which `resume` will log."""
        if self.loading:
            self.loading.loaded_path = os.fspath(path)
            self.loading.bytes_read += nbytes
            if self.config.check_resume and (store := store_at(path, self.config.timeout)):
                self.loading.stores[absolute(path)] = store

    def prepare(self, model: Any, nbytes: int, *, asynchronous: bool) -> None:
        """Before training, get memory ready for saves of about `nbytes` on this rank."""
        if self._tier:
            self._tier.expect(nbytes)
        if self._options().directory and self.directory.writes_shards:
            reserve_for(self.checkpointer, model, nbytes, asynchronous=asynchronous)

    def reserve(self, model: Any, nbytes: int) -> None:
        """Like `prepare` for async saves, where the ranks can't meet yet."""
        reserve_alone(self.checkpointer, model, nbytes, asynchronous=True)

    def note_training(self) -> None:
        """The job has trained a step, so that the local steps of any other job of this run are void."""
        if self._unchecked:
            self.cannot_check_resume("this job's first step began where fast-ckpt could not see it")
        if self._tier:
            self._tier.take_over()

    def local_save_due(self, step: int) -> bool:
        """Whether to call `step(step, local=True)` now. It implies `note_training`."""
        self.note_training()
        self._due, tier = None, self._tier
        # Both tiers copy the state into the same memory.
        if tier and step != self._last_saved and tier.is_due(step) and not self._is_saving_to_shared():
            self.wait()
            self._due = tier.save_at(step)
        return self._due is not None

    @contextlib.contextmanager
    def step(
        self,
        number: int,
        path: str | None = None,
        *,
        local: bool = False,
        ranks: Ranks | None = None,
        log_directory: str | None = None,
        overlaps: bool = False,
    ) -> Iterator[Step]:
        """Surround all that saves one checkpoint. It is timed, and committed when the block ends.

        `path` is by default the trainer's name for the step. Inner layers of a trainer may enter the same
        step again. A local step that fails gives an alert, and its error ends here. An async step that
        `overlaps` the one before it leaves the wait for that to its background thread.
        """
        outer, options = self.saving, self._options()
        # A checkpoint that is saved elsewhere is logged beside itself.
        log_directory = log_directory or (None if path else self._log_directory or None)
        path = path or os.path.join(options.directory or "", options.naming.name(number))
        if outer and (outer.is_local or outer.given_path == path):
            yield outer
            return
        due, self._due = self._due if local else None, None
        if local and not (due and due.step == number):
            raise ValueError(f"step {number} can be saved locally only after local_save_due has said so")
        with self.clock.timing(number, path, ranks=ranks, run_directory=log_directory) as timed:
            step = Step(timed, self.checkpointer, self.directory, due)
            try:
                self.saving, self._last_saved = step, number
                with timed.surviving():
                    if overlaps and self._in_background:
                        timed.follows = self._in_background.committed
                    else:
                        timed.watch.phases.wait_s += self._wait_for_background()
                    yield step
                    self._in_background = step if step.end() else self._in_background
                self.saving, step.has_ended = outer, True
            except BaseException:  # Unlike a `finally`, this also runs if the line above is cut short.
                self.saving, step.has_ended = outer, True
                raise

    @contextlib.contextmanager
    def file_step(
        self,
        number: int,
        path: str,
        returns: Returns,
        *,
        local: bool = False,
        log_directory: str | None = None,
    ) -> Iterator[FileStep]:
        """Like `step`, for a trainer that writes a directory of files, and must put them in its `folder`."""
        log_directory = log_directory or self._log_directory
        with self.step(number, absolute(path), local=local, log_directory=log_directory) as step:
            if not self._has_counted_ranks:  # Each file's save is one rank's, and so can't count them.
                self._has_counted_ranks = True
                count_ranks_on_node(step.timed.ranks, doing=f"saving {path}")
            files = FileStep(step, returns, self._paces[local])
            step.timed.on_failure.append(files.abort)
            files.begin()
            with opened(files):
                yield files
            files.end()

    def wait(self) -> None:
        """Until every step is committed. Raises a shared step's failure that nobody has seen yet."""
        self._wait_for_background()

    def close(self, abort: bool = False) -> None:
        """Commit what is pending, or with `abort` cancel it, and give back the memory."""
        if not abort:
            self.wait()
            self.directory.wait_for_deletions()
        self.checkpointer.close(abort)

    def close_local_tier(self) -> None:
        """Stop serving this node's copies, once the job will save no more."""
        if tier := vars(self).pop("_tier", None):
            tier.close()

    def step_of(self, choice: Choice) -> int:
        return choice.local_step or self._step_of(choice.path or "", self._options())

    def alert(self, alert: Alert) -> None:
        self.clock.report(alert, self._log_directory)

    @property
    def _log_directory(self) -> str:
        return os.fspath(self._options().directory or "")

    @functools.cached_property
    def _tier(self) -> LocalTier | None:
        """Collective at its first use. Under the switch alone, `local_dir` may be meant for other jobs."""
        if not self.config.local_dir:
            return None
        options, directory = self._options(), self.directory
        if not options.trains:  # The steps on these nodes may be a running job's.
            warn_once("this job does not train, so it neither reads nor changes local checkpoints")
            return None
        try:
            if options.why_no_local_tier:
                raise ConfigError(f"local_dir can't work here: {options.why_no_local_tier}")
            if not directory.catalog or not directory.writes_shards:
                raise ConfigError(
                    "local_dir needs a save directory that is a path, and our writer for torch_dist"
                )
            return LocalTier(self.checkpointer, directory.catalog, lambda: self._options().last_step)
        except ConfigError as error:
            if not switch_state.is_unasked() or self.checkpointer.is_asked_for:
                raise
            warn_once(f"{error}. This job makes no local checkpoints", key="no local tier")
        except SaveError as error:
            self.alert(Alert("Local checkpoint failed", f"This job makes none: {error}"))
        return None

    def _is_saving_to_shared(self) -> bool:
        if not (step := self._in_background) or step.is_local:
            return False
        return bool(Ranks().agree(None, not step.committed.done(), doing=f"saving {step.path}")[0])

    def _wait_for_background(self) -> float:
        """Returns the seconds that it took."""
        if not (step := self._in_background):
            return 0.0
        started = time.monotonic()
        concurrent.futures.wait([step.committed])
        self._in_background = None
        if not (step.is_local or step.committed.was_asked):
            step.committed.result()
        return time.monotonic() - started

    def _step_of(self, path: str, source: RunOptions) -> int:
        folder, name = parent_and_name(path)
        store = store_at(folder, self.config.timeout)
        step = source.naming.step(store, name) if store else None
        return (step_and_run(path)[0] if step is None else step) or 0
