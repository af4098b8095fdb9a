"""Passes records to the trainer's loggers other than W&B, which has a sink of its own."""

import collections
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from ...errors import describe
from ...timing.record import Event, Record
from ...timing.reporter import reporter
from ...timing.wandb_service import survive_service_exit
from ...timing.wandb_sink import active_run
from ...util.notices import warn_once

_FLUSH_S = 2.0


class Loggers:
    """Delivers on the training thread: Lightning's loggers are not safe to call from two."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._events: collections.deque[Event] = collections.deque()
        if trainer.is_global_zero:
            reporter.attach("the trainer's loggers", self._events.append)
        survive_service_exit(active_run())  # Lightning starts its loggers' runs before `setup`

    def deliver(self, *, save: bool = False) -> None:
        if not self._events:
            return
        events = [self._events.popleft() for _ in range(len(self._events))]
        for logger in self._trainer.loggers:
            try:
                if isinstance(logger, WandbLogger) and logger.experiment is active_run():
                    continue
                for record in (event for event in events if isinstance(event, Record)):
                    logger.log_metrics(record.metrics(), step=record.step)
                if save:
                    logger.save()
            except Exception as error:
                name = type(logger).__name__
                warn_once(f"logging to {name} failed, training goes on: {describe(error)}", key=name)

    def deliver_all(self) -> None:
        reporter.flush(_FLUSH_S)
        self.deliver(save=True)
