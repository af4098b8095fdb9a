"""Megatron's `save_checkpoint`, run with our writer, our queue and our clock."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.training import async_utils, training

from ..patching.arguments import by_name
from ..patching.rebind import Overlay
from . import internals
from .job import Job


class Saving:
    """Each public method takes the place of one of Megatron's functions, which it gets as `original`."""

    def __init__(self, job: Job) -> None:
        self._job, self._run, self._queue = job, job.run, job.run.queue
        self._queue.make_stock_queue = internals.new_stock_queue
        self._deferred_finish: Callable[[], Any] | None = None

    def train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        option, given = self._job.option, by_name(original, args, kwargs)
        self._job.reach_buckets(saves=True)
        saves_optimizer = not option("no_save_optim") and option("save_optim") is not False
        with_adam = saves_optimizer and given["optimizer"] is not None
        self._run.prepare_for(given["model"], with_adam=with_adam, asynchronous=bool(option("async_save")))
        return original(*args, **kwargs)

    def after_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Not Megatron's own non-persistent schedule, after which an exit makes no shared save."""
        self._run.note_training()
        exits = original(*args, **kwargs)
        if self._run.has_local_tier and not exits:
            given = by_name(original, args, kwargs)
            given.pop("callback_manager", None)  # Its callbacks expect a checkpoint in --save.
            if self._run.local_save_due(given["iteration"]):
                with self._run.step(given["iteration"], local=True):
                    training.save_checkpoint_and_time(**given, non_persistent_ckpt=True)
        return exits

    def save_checkpoint_and_time(self, original: Any, iteration: int, *args: Any, **kwargs: Any) -> Any:
        with self._job.begin_call().step(iteration):
            return original(iteration, *args, **kwargs)

    def save_checkpoint(self, original: Any, iteration: int, *args: Any, **kwargs: Any) -> Any:
        """Some saves come here directly: the final one up to 0.17, and those during set-up."""
        requests, result = list[Any](), None
        with self._job.begin_call().step(iteration) as step:
            if step.is_local:
                kwargs["non_persistent_ckpt"] = False
            with self._run.publishing(original, requests.append) as save:
                result = save(iteration, *args, **kwargs)
            if requests:
                step.finish_with(requests[-1])
                internals.set_queue(self._queue)
                for request in requests:
                    async_utils.schedule_async_save(request)
            elif not step.is_local:
                step.timed.watch.mark_durable()
        return result

    def report_to_one_logger(self, original: Any, duration: float, *args: Any, **kwargs: Any) -> Any:
        """Up to 0.17.1 Megatron reads its timer after resetting it."""
        step = self._run.saving
        return original(duration or (step.timed.watch.blocked_s if step else 0.0), *args, **kwargs)

    def start_queue(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._run.config.backend == "stock" or self._job.option("ckpt_format") != "torch_dist":
            original(*args, **kwargs)
            self._queue.take_over(internals.current_queue())
        internals.set_queue(self._queue)

    def reset_queue(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """For an in-process restart. Megatron's own function needs NVRx."""
        self._run.close(abort=True)
        internals.set_queue(None)
        try:
            original(*args, **kwargs)
        except ImportError:
            return

    def finalize(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if self._deferred_finish and not self._queue.get_num_unfinalized_calls():
                finish, self._deferred_finish = self._deferred_finish, None
                finish()

    def wandb_writer(self, original: Any) -> Any:
        """Megatron ends the W&B run before it finalizes the last save, so that is put off until after."""
        writer = original()
        if not writer or not self._queue.get_num_unfinalized_calls():
            return writer

        def finish_later(*args: Any, **kwargs: Any) -> None:
            self._deferred_finish = functools.partial(writer.finish, *args, **kwargs)

        return Overlay(writer, finish=finish_later)
