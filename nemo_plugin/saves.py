"""One record per save, although a save passes several layers, and may hold another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron_plugin import ranks
from megatron_plugin.config import FastCkptConfig
from megatron_plugin.engine.write_job import WriteJob
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.stopwatch import Phases
from megatron_plugin.timing.timed_save import TimedSave


class Saves:
    def __init__(self, trainer: Any, config: FastCkptConfig, after_each: Callable[[], None]) -> None:
        self.config = config
        self.current: TimedSave | None = None
        self._trainer, self._after_each = trainer, after_each
        self._clock = contextlib.ExitStack()

    @contextlib.contextmanager
    def timing(self, location: str, *, alone: bool = False) -> Iterator[TimedSave]:
        """The outermost layer owns the record, which is collective unless `alone`.

        A save inside another (the EMA weights, `always_save_nemo`) stops the other's clock meanwhile.
        """
        outer = self.current
        if outer and outer.path == location:
            yield outer
            return
        self._clock.close()
        timed = self.current = TimedSave(self._trainer.global_step, location, self.config)
        try:
            with self._clock:
                self._clock.enter_context(timed.blocking())
                yield timed
            if not timed.watch.asynchronous:  # or its queue concludes it
                timed.conclude(alone=alone)
        finally:
            self.current = outer
            if outer:
                self._clock.enter_context(outer.blocking())
        self._after_each()

    def timed_export(self, original: Any, model: Any, save_path: str, *args: Any, **kwargs: Any) -> Any:
        """Rank 0 writes a `.nemo` file, and the others may not come here at all."""
        if ranks.rank() != 0:
            return original(model, save_path, *args, **kwargs)
        with self.timing(str(save_path), alone=True):
            return original(model, save_path, *args, **kwargs)


def note_job(phases: Phases, job: WriteJob, *, started: float, ended: float) -> None:
    """Fill in the phases of a sync save: what came before its job is planning, and what came after commit."""
    reporter.effective_settings = job.settings
    phases.backend, phases.bytes, phases.written_at = job.backend, job.layout.nbytes, job.finished_at
    phases.stage_s, phases.write_s = job.stage_s, job.write_s
    phases.plan_s = max(0.0, job.finished_at - job.write_s - started)
    phases.commit_s = ended - job.finished_at
