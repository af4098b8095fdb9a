"""Tells a `TrainerRun` where and when one of torchtitan's managers saves and loads."""

import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer import dcp as titan

from ...dcp.stock_errors import like_stock
from ...dcp.writer import FastWriter
from ...run.directory import RunOptions
from ...run.step import Step
from ...run.trainer_run import TrainerRun
from ...runs.choice import Choice
from ...runs.namings import StepNaming
from ...saving.serving import served_store
from ...timing.clock import Clock
from ...util.paths import absolute
from . import live_state
from .initial_state import InitialState

_LATEST = -1
_SEED_STEP = 0  # torchtitan loads only the model from it
_ADAM_MOMENTS = 2


class TitanAdapter:
    """Each public method stands in for the manager's own, which it gets as `original`.

    It keeps no reference to the manager: torchtitan turns the collector off, and closes it in `__del__`.
    """

    def __init__(self, manager: Any, clock: Clock) -> None:
        self._options = _options_of(manager)
        self._local_path: str | None = None  # while a step of the local tier is being loaded
        self._loaded: list[str] = []  # The parts of the manager's state that its last load took.
        self.run = TrainerRun(lambda: self._options, clock)

    def save(self, original: Any, manager: Any, curr_step: int, last_step: bool = False) -> bool:
        """torchtitan calls this after every step. The result tells only of a save to the folder."""
        self._options = _options_of(manager)
        with like_stock():
            if manager._should_save(curr_step, last_step):
                return self._save_to_folder(original, manager, curr_step, last_step)
            if not manager.load_only and self.run.local_save_due(curr_step):
                with self.run.step(curr_step, local=True) as step:
                    is_async = manager.async_mode != "disabled"
                    step.save_state(manager._flattened_model_states_sd(), asynchronous=is_async)
        return original(manager, curr_step, last_step)

    def dcp_save(
        self,
        original: Any,
        manager: Any,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: str,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        step, is_async = self.run.saving, async_mode != "disabled"
        if not step or to_hf or not step.directory.writes_shards:
            theirs = original(
                manager, state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf
            )
            return _follow(step, theirs) if step and is_async else theirs
        if async_mode == "async_with_pinned_mem":
            response = _follow(step, self._stage_and_save(manager, state_dict, step))
        else:
            step.save_state(state_dict, asynchronous=is_async)
            response = step.committed if is_async else None
        if enable_garbage_collection:
            titan.GarbageCollector.collect("GC collection invoked by checkpointer.")
        return response

    def purge_stale_checkpoints(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        """torchtitan purges before it saves, and counts damaged steps. The run does so after the commit."""

    def load(self, original: Any, manager: Any, step: int = _LATEST) -> bool:
        self._options = _options_of(manager)
        named = None if step == _LATEST else step
        if named is not None and not _has_step(manager, named):
            return original(manager, step)  # This raises torchtitan's own error.
        source = dataclasses.replace(self._options, directory=absolute(manager.folder))
        may_fall_back_to_seed = named is None and _has_step(manager, _SEED_STEP)
        initial: InitialState | None = None

        def load_choice(choice: Choice | None) -> bool:
            nonlocal initial
            chosen = _step_of(choice) if choice else step
            if chosen == _SEED_STEP and initial:
                initial.restore()
            elif chosen > _SEED_STEP and may_fall_back_to_seed and not initial:
                initial = InitialState({k: part for k, part in manager.states.items() if k != titan.MODEL})
            self._local_path = choice.path if choice and choice.local_step else None
            try:
                return original(manager, chosen)
            finally:
                self._local_path = None

        with like_stock():
            request = source.request(named, self.run.config)
            was_loaded = self.run.resume(load_choice, request, source=source, preserve=_warn_of_stocks_search)
        # torchtitan calls the manager next only after a forward pass, which may change buffers.
        self.run.check_resume(lambda load: live_state.ask(manager, self._loaded, load))
        if self._options.trains:
            self._prepare(manager)
        return was_loaded

    def create_checkpoint_id(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> str:
        return self._local_path or original(manager, *args, **kwargs)

    def load_checkpoint(
        self, original: Any, manager: Any, states: dict[str, Any], checkpoint_id: str, **formats: bool
    ) -> None:
        if formats["from_hf"] or not self.run.loading or not served_store(checkpoint_id, self.run.config):
            self.run.cannot_check_resume("torchtitan loads this checkpoint with a reader of its own")
            original(manager, states, checkpoint_id, **formats)
            return
        self._loaded = list(states)
        state_dict = manager._flattened_model_states_sd(states)
        self.run.load_state(state_dict, absolute(checkpoint_id))
        if titan.MODEL in states:
            states[titan.MODEL].load_state_dict(state_dict)

    def close(self, original: Any, manager: Any) -> None:
        try:
            self.run.close()
        finally:
            original(manager)

    def _save_to_folder(self, original: Any, manager: Any, number: int, is_last: bool) -> bool:
        manager.maybe_wait_for_saving()  # An earlier save's failure is raised once, and not as this one's.
        if number != _SEED_STEP:
            self.run.note_training()
        try:
            with self.run.step(number) as step:
                step.holds_only_weights = is_last and manager.last_save_model_only
                return original(manager, number, is_last)
        except BaseException:
            manager.save_future = None  # Nothing would complete it, and `close` would wait for it forever.
            raise

    def _stage_and_save(self, manager: Any, state_dict: dict[str, Any], step: Step) -> Any:
        """torchtitan's stager copies beside the next forward pass, which blocks for less than our copy."""
        return dcp.async_save(
            state_dict,
            storage_writer=FastWriter(step.path, self.run.config)._stand_in_for(None),
            process_group=manager.pg,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=manager.stager,
        )

    def _prepare(self, manager: Any) -> None:
        model_parts, mode = manager.states[titan.MODEL].model, manager.async_mode
        # With torchtitan's stager, only local saves use our memory.
        copies_state = mode == "async" or (mode != "disabled" and self.run.has_local_tier)
        self.run.prepare(model_parts, sum(_bytes_by_weight(model_parts)), asynchronous=copies_state)


def _options_of(manager: Any) -> RunOptions:
    return RunOptions(
        None if manager.load_only else absolute(manager.folder),
        StepNaming(),
        keep=manager.keep_latest_k or None,
        is_exempt=manager.purge_exempt,
        # A generator in reinforcement learning has a manager without optimizers, only to load weights.
        trains=not manager.load_only and manager.states.get(titan.OPTIMIZER) is not None,
        last_step=_last_step(manager.states),
    )


def _last_step(states: dict[str, Any]) -> int | None:
    """The engine's option says where training ends, unless a controller feeds it instead of a data loader."""
    try:
        return int(states["train_state"].config.training.steps) if "dataloader" in states else None
    except (KeyError, AttributeError):  # The script has a loop of its own.
        return None


def _has_step(manager: Any, step: int) -> bool:
    return manager._storage.isdir(manager._create_checkpoint_id(step))


def _step_of(choice: Choice) -> int:
    """With nothing to resume from, torchtitan goes on to its initial load."""
    if choice.local_step:
        return choice.local_step
    return int(choice.name.removeprefix("step-")) if choice.name else _LATEST


def _follow(step: Step, response: Any) -> Any:
    """Return torch's response to an async save, with the step's commit in the place of its own end."""
    if isinstance(response, Future):
        step.finish_after(response)
        return step.committed
    step.finish_after(response.upload_completion)
    return titan.AsyncSaveResponse(response.staging_completion, step.committed)


def _bytes_by_weight(model_parts: list[Any]) -> Iterator[int]:
    for part in model_parts:
        for weight in part.parameters():
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            yield local.numel() * local.element_size() * (1 + _ADAM_MOMENTS * weight.requires_grad)


def _warn_of_stocks_search(damaged: list[str]) -> str:
    names = ", ".join(map(os.path.basename, damaged))
    return f"torchtitan alone takes the highest step: before a restart without fast-ckpt, move {names} away."
