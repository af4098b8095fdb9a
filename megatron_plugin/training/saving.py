"""Megatron's `save_checkpoint`, run with our writer, our queue and our clock."""

import builtins
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from megatron.training import async_utils, global_vars

from .. import ranks
from ..config import FastCkptConfig
from ..errors import LoadError
from ..notices import warn_once
from ..rebind import Overlay, rebound
from ..strategies import compat
from ..strategies.queue import SaveQueue
from ..strategies.save import FastSaveStrategy
from ..timing.record import SaveRecord
from ..timing.reporter import reporter
from ..timing.sinks import to_tensorboard
from ..timing.timed_save import TimedSave
from .publishing import Publishing
from .retention import Retention

_NVRX_REQUESTS = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
_ADAM_BYTES_PER_PARAMETER = 12  # an fp32 copy and two moments


def option(name: str) -> Any:
    """A checkpoint option. From 0.21 they live in the run's config rather than in its arguments."""
    run_config = getattr(global_vars, "_GLOBAL_RUN_CONFIG", None)
    if run_config is not None and compat.VERSION >= (0, 21):
        return getattr(run_config.checkpoint, name, None)
    return getattr(global_vars.get_args(), name, None)


def attach_sinks() -> None:
    reporter.steps_are_iterations = True
    if writer := global_vars.get_tensorboard_writer():
        reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=writer))


class _TimedSave(TimedSave):
    """Holds back calls that read the tracker, until every rank knows that rank 0 has written it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held: list[Callable[[], object]] = []

    def held(self, function: Callable[..., object]) -> Callable[..., None]:
        return lambda *args, **kwargs: self._held.append(functools.partial(function, *args, **kwargs))

    def conclude(self, *, alone: bool = False) -> SaveRecord:
        self.watch.mark_durable()
        with self.watch.blocking():
            while self._held:
                self._held.pop(0)()
        return super().conclude(alone=alone)


class Saving:
    """Each public method takes the place of one of Megatron's functions, which it gets as `original`."""

    def __init__(self, config: FastCkptConfig) -> None:
        self._config = config
        self._strategy = FastSaveStrategy(config)
        self._queue = self._strategy._queue = SaveQueue(self._make_stock_queue)
        self._retention = Retention(config.keep)
        self._timed: _TimedSave | None = None
        self._scheduled = False  # whether the queue concludes the save that is being timed
        self._deferred_finish: Callable[[], Any] | None = None

    @property
    def busy(self) -> bool:
        return self._timed is not None

    def train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if option("async_save") and option("save") and self._config.keep_staging:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            nbytes = _expected_bytes(given["model"], given["optimizer"])
            self._strategy._reserve(nbytes, pinned=torch.cuda.is_initialized())
        return original(*args, **kwargs)

    def save_checkpoint_and_time(self, original: Any, iteration: int, *args: Any, **kwargs: Any) -> Any:
        return self._time(iteration, lambda: original(iteration, *args, **kwargs))

    def save_checkpoint(self, original: Any, iteration: int, *args: Any, **kwargs: Any) -> Any:
        """Some saves come here directly: the final one up to 0.17, and those during set-up."""
        return self._time(iteration, lambda: self._save(original, iteration, *args, **kwargs))

    def report_to_one_logger(self, original: Any, duration: float, *args: Any, **kwargs: Any) -> Any:
        """Up to 0.17.1 Megatron reads its timer after resetting it."""
        return original(duration or (self._timed.watch.blocked_s if self._timed else 0.0), *args, **kwargs)

    def start_queue(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._config.backend == "stock" or option("ckpt_format") != "torch_dist":
            original(*args, **kwargs)
            stock = async_utils._async_calls_queue
            self._queue = self._strategy._queue = SaveQueue(lambda: stock)
        async_utils._async_calls_queue = self._queue

    def reset_queue(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """For an in-process restart. Megatron's own function needs NVRx."""
        self._strategy.close(abort=True)
        async_utils._async_calls_queue = None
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

    def _make_stock_queue(self) -> Any:
        async_utils._async_calls_queue = None
        try:
            return async_utils._get_async_calls_queue()
        except ImportError:
            return None
        finally:
            async_utils._async_calls_queue = self._queue

    def _time(self, iteration: int, save: Callable[[], Any]) -> Any:
        if self._timed:
            return save()
        attach_sinks()
        path = os.path.join(option("save") or "", f"iter_{iteration:07d}")
        timed = self._timed = _TimedSave(
            iteration,
            path,
            self._config,
            asynchronous=bool(option("async_save")),
            run_directory=option("save"),
        )
        self._scheduled = False
        try:
            with timed.blocking():
                result = save()
        finally:
            self._timed = None
        if not self._scheduled:
            timed.conclude()
        return result

    def _save(self, original: Any, iteration: int, *args: Any, **kwargs: Any) -> Any:
        timed = self._timed
        assert timed
        publishing = Publishing(timed, self._retention, option("save"), option("save_retain_interval"))
        requests: list[Any] = []
        names = original.__globals__

        def checkpoint_name(*args: Any, **kwargs: Any) -> str:
            name = names["get_checkpoint_name"](*args, **kwargs)
            if not publishing.directory:  # the first one that Megatron asks for is the one that it saves
                timed.path = publishing.directory = str(
                    names["get_checkpoint_name"](*args, **kwargs | {"return_base_dir": True})
                )
            return name

        def make_directory(name: str, check_parent: bool = True) -> None:
            try:
                names["ensure_directory_exists"](name, check_parent)
            except OSError:
                # Only rank 0 makes a checkpoint's own directory. The writer tries again, and tells all.
                if check_parent:
                    raise

        def save_shards(state: Any, directory: str, given: Any, **options: Any) -> Any:
            return self._strategy._save_whole(state, directory, given, timed.watch.phases, **options)

        def importer(name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                return publishing.imported(builtins.__import__(name, *args, **kwargs))
            except ImportError:
                if name != _NVRX_REQUESTS:
                    raise
                # Imported even where it is not used. Only this one call of this one function sees it.
                return Overlay(None, AsyncRequest=compat.Request)

        replacements = publishing.replacements(names)
        if wandb_utils := names.get("wandb_utils"):  # up to 0.20, the last rank uploads the tracker
            upload = timed.held(wandb_utils.on_save_checkpoint_success)
            replacements["wandb_utils"] = Overlay(wandb_utils, on_save_checkpoint_success=upload)
        save_checkpoint = rebound(
            original,
            importer=importer,
            get_checkpoint_name=checkpoint_name,
            ensure_directory_exists=make_directory,
            dist_checkpointing=Overlay(compat.dist_checkpointing, save=save_shards),
            schedule_async_save=requests.append,
            **replacements,
        )
        try:
            result = save_checkpoint(iteration, *args, **kwargs)
        except (OSError, LoadError) as error:
            if publishing.started:  # the other ranks wait in Megatron's last barrier
                ranks.agree(error, doing=f"saving {timed.path}", timeout=None)
            raise
        if timed.watch.phases.backend == "stock" and self._config.backend != "stock":
            warn_once("this kind of checkpoint is written by Megatron's own code, and only timed")
        if requests:
            requests[-1].add_finalize_fn(timed)
            self._scheduled = True
            async_utils._async_calls_queue = self._queue
            for request in requests:
                async_utils.schedule_async_save(request)
        else:
            timed.watch.mark_durable()
        return result


def _expected_bytes(model: Any, optimizer: Any) -> int:
    """A guess at this rank's share of a checkpoint. The pool grows if it is short."""
    from megatron.core import parallel_state

    with_adam = optimizer is not None and not option("no_save_optim") and option("save_optim") is not False
    dense_ranks = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    expert_ranks = parallel_state.get_expert_data_parallel_world_size()
    return sum(
        weight.numel()
        * (weight.element_size() + _ADAM_BYTES_PER_PARAMETER * (with_adam and weight.requires_grad))
        // max(1, dense_ranks if getattr(weight, "allreduce", True) else expert_ranks)
        for chunk in model
        for weight in chunk.parameters()
    )
