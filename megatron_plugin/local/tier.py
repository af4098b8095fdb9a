"""One job's local tier: when to save there, and whether to resume from there.

The tier is an optimisation. A job never ends, resumes or restarts worse than it would without it.

After failures in a row, it skips 1, 3, 7 and up to 31 saves before it tries again. It makes no save while a
shared one is being written, because both use one snapshot's memory. A job with `--skip-train` neither reads
nor changes the tier. During a load, a node whose disk is full keeps the small files in `TMPDIR`, `/tmp` or
`/dev/shm`.
"""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..distributed.ranks import Ranks, attempt, some
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, describe
from ..format.trackers import Position
from ..runs.catalog import Catalog
from ..runs.choice import Choice
from ..saving.checkpointer import Checkpointer
from ..stores import reading_through
from ..timing.record import Alert
from ..util.notices import warn_once
from .candidates import Candidates, Findings
from .line import TOKEN_FILE, Base, Line, read_line
from .manifest import FAILED_LOAD_PREFIX, MARK_PREFIX, Manifest
from .nodes import Nodes
from .recovery import Recovery
from .save import LocalSave
from .space import STEPS_HELD, Space

T = TypeVar("T")
_MOST_SKIPPED = 31


class LocalTier:
    """Its methods are collective, unless they say otherwise.

    A job calls `find` and `begin` as it resumes, `expect` before it trains, and `take_over`, `is_due` and
    `save_at` after each step. `last_step` tells the step at which training will end, if that is known.
    """

    def __init__(self, shared: Checkpointer, run: Catalog, last_step: Callable[[], int | None]) -> None:
        config, ranks = shared.config, Ranks()
        self._shared, self._run, self._ranks, self._last_step = shared, run, ranks, last_step
        # Its failures must not reach a shared save, but its blocks are the same, so the state is held once.
        self._writer = Checkpointer(config, shared.clock, shared.resources)
        self.nodes = Nodes(config, self._on_first(run.run.identity), ranks)
        self._space, self._recovery = Space(self.nodes), Recovery(self.nodes)
        self._run_store = run.run.child("")  # which training waits for no longer than for a node
        self._run_store.timeout = self.nodes.root.timeout
        self._step_bytes, self._has_memory = 0, True
        self._is_uncommitted, self._failures, self._to_skip = False, 0, 0
        # The resume that is under way.
        self._findings: Findings | None = None
        self._found: Manifest | None = None
        self._rejected: dict[int, str] = {}  # why, by step
        self._reading = contextlib.ExitStack()
        # The line that it has begun or continued.
        self._line: Line | None = None
        self._mark = ""
        self._has_tried_taking_over = self._has_taken_over = False
        self._newest: str | None = None
        self._newest_base: Base | None = None  # only the first rank's is right

    def expect(self, nbytes: int) -> None:
        """From a guess at this rank's share, name the nodes that lack the room."""
        nodes, space, place = self.nodes, self._space, f"In {self._shared.config.local_dir}"
        shares = self._ranks.from_first(self._ranks.gather_to_first(nbytes))
        senders = [
            node for node in range(len(nodes.hosts)) if node == nodes.own or nodes.own in nodes.keepers(node)
        ]
        self._step_bytes = sum(shares[rank] for node in senders for rank in nodes.members[node])
        needed = STEPS_HELD * self._step_bytes
        space.reclaim_from_other_runs()
        short = self._from_all(lambda: space.memory_shortage(needed))
        self._has_memory = not short
        if short:
            text = f"{place}, {some(short)}. This job makes no local checkpoints."
            self._report(Alert("local_dir is too small", text))
            return
        if attempt(lambda: space.is_memory)[0]:
            self._shared.resources.set_aside(needed)
        if short := self._from_all(lambda: space.shortage(needed)):
            self._report(Alert("local_dir is too small", f"{place}, {some(short)}."))

    def take_over(self) -> None:
        """The job has trained a step, so the local steps of any other line are void from now on."""
        if not self._has_tried_taking_over:
            self._surviving("Starting", self._take_over)
            self._has_tried_taking_over = True

    def is_due(self, step: int) -> bool:
        """Not collective. No resume would take a local copy of the last step."""
        return step % self._shared.config.local_interval == 0 and step != self._last_step()

    def save_at(self, step: int) -> LocalSave | None:
        """The save to make, unless failures or a lack of memory stand against it. None may be pending."""
        if Position(step).name == self._newest or self._is_pausing():
            return None
        self._is_uncommitted = self._has_memory
        if not self._surviving(f"Step {step}", lambda: self._prepare(step)) or not self._has_memory:
            return None
        return LocalSave(step, self.nodes, self._writer, self._describe, self._committed)

    def find(self, shared: Choice | None, damaged: Mapping[str, str]) -> Choice | None:
        """The newest local step that continues the run beyond `shared`, ready to be loaded by its path."""
        self._reading.close()
        self._findings = self._survey(lambda held: held.after(shared, damaged, self._last_step()))
        self._found, self._shared.clock.steps_spared = None, None
        for manifest, holders, spared, notes in self._findings.candidates:
            if manifest.step in self._rejected:
                continue
            try:
                store = self._reading.enter_context(self._recovery.restored(manifest, holders))
            except DamagedCheckpointError as error:
                self._rejected[manifest.step] = str(error)
                continue
            self._reading.enter_context(reading_through(store))
            self._found, self._shared.clock.steps_spared = manifest, spared
            notes = [*(shared.notes if shared else []), *notes]
            return Choice(manifest.base, store.path, manifest.base_mark, notes, local_step=manifest.step)
        return None

    def reject(self, choice: Choice, reason: str) -> None:
        self._rejected[choice.local_step or 0] = reason

    def blame(self, step: int) -> None:
        """Note on this node that the step failed to load, in case the job dies of it. Not collective."""
        with contextlib.suppress(OSError):
            self._space.leave_mark(Position(step).name, FAILED_LOAD_PREFIX + self.nodes.job)

    def excuse(self, step: int) -> None:
        """Undo `blame`. Not collective."""
        self.nodes.root.remove(f"{Position(step).name}/{FAILED_LOAD_PREFIX}{self.nodes.job}")

    def begin(self, loaded: Choice | None) -> None:
        """The resume has ended. Says which local steps it did not take, and changes nothing yet."""
        self._reading.close()
        self._line, self._has_tried_taking_over, self._has_taken_over = None, False, False
        self._surviving("Resuming", lambda: self._begin(loaded))

    def close(self) -> None:
        """Not collective. The steps stay on the nodes."""
        self.nodes.close()
        self._space.wait()

    def _begin(self, loaded: Choice | None) -> None:
        found = self._found if loaded and loaded.local_step else None
        findings = self._findings or self._survey(Candidates.ignored)
        self._line, self._mark = self._on_first(
            lambda: (self._line_from(found), MARK_PREFIX + secrets.token_hex(8))
        )
        self._newest, self._newest_base = found.name if found else None, self._run.last_own

        def newer(reasons: dict[int, str]) -> list[str]:
            return [why for step, why in reasons.items() if not found or step > found.step]

        source = loaded.path if loaded and loaded.path else "this job's start"
        for title, reasons in (
            ("Local checkpoints are missing", [findings.loss] if findings.loss else newer(self._rejected)),
            ("Local checkpoints were passed over", newer(findings.refused)),
        ):
            if reasons:
                self._report(Alert(title, f"Going on from {source}: {some(reasons)}."))
        self._findings, self._rejected = None, {}

    def _survey(self, judge: Callable[[Candidates], Findings]) -> Findings:
        inventories = self._recovery.inventories()
        try:
            return self._on_first(
                lambda: judge(Candidates(self._run, dict(zip(self.nodes.hosts, inventories, strict=True))))
            )
        except LoadError as error:  # such as a token that can't be read
            return Findings([], {}, str(error))

    def _line_from(self, found: Manifest | None) -> Line:
        if found:
            base = (found.base, found.base_mark)
            return read_line(self._run.run, found.token) or Line(found.token, base, {})
        start, newest = self._run.last_own, self._run.newest()
        return Line(secrets.token_hex(16), start, {} if start[0] in newest else newest)

    def _take_over(self) -> None:
        if not self._line:
            self._begin(None)
        line, run = self._line, self._run_store
        assert line

        def announce() -> None:
            run.make()
            line.write(run)
            run.write(TOKEN_FILE, line.token.encode())

        if not self._newest:  # or the line goes on, under its token
            self._on_first(announce)
        self._space.keep_only(self._newest)
        self._space.claim(self._run.run.path, line.token)
        self._has_taken_over = True

    def _prepare(self, step: int) -> None:
        ranks, doing = self._ranks, f"saving step {step} locally"
        if not self._has_taken_over:
            self._take_over()
        # A step that a shared save has passed gives up its room, as do the files of a save that failed.
        if ranks.agree(None, ranks.is_first and self._newest_base != self._run.last_own, doing=doing)[0]:
            self._newest = None
        self._space.keep_only(self._newest)
        if self._has_memory:
            name = Position(step).name
            ranks.on_each(lambda: self._space.make_step(name, self._mark, self._step_bytes), doing=doing)

    def _surviving(self, what: str, action: Callable[[], None]) -> bool:
        """False, with an alert, if the action has failed on every rank."""
        try:
            action()
        except FastCkptError as error:
            if not error.is_on_every_rank:
                raise
            self._report(Alert("Local checkpoint failed", f"{what}: {error}"))
            return False
        return True

    def _is_pausing(self) -> bool:
        """Each failure may cost a wait, so after several in a row ever more saves are left out."""
        if self._is_uncommitted:
            self._is_uncommitted, self._failures = False, self._failures + 1
            self._to_skip = min(_MOST_SKIPPED, 2 ** (self._failures - 1) - 1)
        self._to_skip -= 1
        return self._to_skip >= 0

    def _describe(self, step: int, data_files: list[str], small_files: dict[str, int]) -> Manifest:
        assert self._line
        return Manifest(step, self._line.token, *self._run.last_own, data_files, small_files)

    def _committed(self, name: str) -> None:
        self._newest, self._newest_base = name, self._run.last_own
        self._is_uncommitted, self._failures = False, 0
        self._space.keep_only(name)
        if self._ranks.is_first and self._line and self._line.last_base != self._newest_base:
            # Once for each shared checkpoint, so that a resume can tell lost steps from none.
            self._line = self._line._replace(last_base=self._newest_base)
            try:
                self._line.write(self._run_store)
            except (OSError, FastCkptError) as error:
                warn_once(f"could not note a local step in its run: {describe(error)}", key="local line")

    def _from_all(self, complaint: Callable[[], str | None]) -> list[str]:
        complaints = self._ranks.gather_to_first(attempt(complaint)[0])
        return self._ranks.from_first(list(filter(None, complaints)))

    def _on_first(self, action: Callable[[], T]) -> T:
        return self._ranks.on_first(action, doing=f"the local tier of {self._run.run.path}", raises=LoadError)

    def _report(self, alert: Alert) -> None:
        self._shared.clock.report(alert, self._run.run.path)
