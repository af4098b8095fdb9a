"""One rank of `slow_storage`: slow_storage_jobs.py TRAINER PLACE SCRATCH

A job makes a first save, three on fast storage, three on slow storage, and a last one that it waits for.
A save's stall is the time in its call and in every poll until the next save. The six in the middle count.
"""

import functools
import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

SYNC_DELAY_S = 0.2
IS_SLOW = [False, False, False, False, True, True, True, False]
INTERVAL = 12
STEPS = INTERVAL * len(IS_SLOW)
# While a save is pending, a step sleeps, as it would wait for a GPU. Later steps sleep longer.
STEP_S = 0.2


class Stopwatch:
    def __init__(self, slow: Path) -> None:
        self.saves: list[dict[str, Any]] = []
        self.is_pending: Callable[[], object] = bool
        self._slow, self._began_at, self._step = slow, 0.0, None

    def saving(self, function: Callable[..., Any], step: Callable[[], Any] = object) -> Callable[..., Any]:
        """Calls with the same `step()` are one save."""
        timed = self.polling(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (now := step()) != self._step:
                self._step = now
                self._begin()
            return timed(*args, **kwargs)

        return call

    def polling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if dist.is_initialized():
                dist.barrier()  # A rank that is ahead of the others is not waiting for a save.
            started = time.perf_counter()
            result = function(*args, **kwargs)
            if self.saves:
                self.saves[-1]["stall_s"] += time.perf_counter() - started
            return result

        return call

    def stepping(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.is_pending():
                time.sleep(STEP_S + self.saves[-1]["pending_s"] / 3)
                self.saves[-1]["pending_s"] = time.perf_counter() - self._began_at
            return function(*args, **kwargs)

        return call

    def _begin(self) -> None:
        if self.is_pending():
            raise RuntimeError(
                f"save {len(self.saves)} took over {INTERVAL} steps, so its stall is not known"
            )
        is_slow = IS_SLOW[min(len(self.saves), len(IS_SLOW) - 1)]
        if is_slow:
            self._slow.touch()
        else:
            self._slow.unlink(missing_ok=True)
        self.saves.append({"slow": is_slow, "stall_s": 0.0, "pending_s": 0.0})
        self._began_at = time.perf_counter()


def slow_down_the_disk(slow: Path) -> None:
    def delayed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if slow.exists():
            time.sleep(SYNC_DELAY_S)
        return function(*args, **kwargs)

    for name in ("fsync", "fdatasync", "rename", "replace"):
        setattr(os, name, functools.partial(delayed, getattr(os, name)))


def megatron(place: str, scratch: Path, watch: Stopwatch) -> None:
    from megatron.training import async_utils, training

    from examples.megatron import run_on_cpu

    watch.is_pending = lambda: not async_utils.is_empty_async_queue()
    training.train_step = watch.stepping(training.train_step)
    training.save_checkpoint_and_time = watch.saving(training.save_checkpoint_and_time)
    training.maybe_finalize_async_save = watch.polling(training.maybe_finalize_async_save)
    options = f"--fast-ckpt --async-save --train-iters {STEPS} --save-interval {INTERVAL} --wandb-project="
    script, places = str(run_on_cpu.pretrain_script()), [f"--save={place}", f"--load={place}"]
    sys.argv = [script, *run_on_cpu.pretrain_arguments(scratch), *options.split(), *places]
    runpy.run_path(script, run_name="__main__")


def bridge(place: str, scratch: Path, watch: Stopwatch) -> None:
    from megatron.bridge.training import train

    from examples.bridge import pretrain as example
    from nemo_plugin.bridge import FastCheckpointManager as Manager

    def save(manager: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        start(manager, context, *args, **kwargs)
        watch.is_pending = context.state.async_calls_queue.get_num_unfinalized_calls

    start, finalize = watch.saving(Manager.save), watch.polling(Manager.finalize_async_saves)
    Manager.save, Manager.finalize_async_saves = save, finalize
    train.train_step = watch.stepping(train.train_step)
    manager = "nemo_plugin.bridge.FastCheckpointManager"
    options = {"save": place, "load": place, "save_interval": INTERVAL, "async_save": True}
    configuration = example.configuration(str(scratch), custom_manager_class=manager, **options)
    configuration.train.train_iters, configuration.logger.wandb_project = STEPS, None
    example.pretrain(configuration, example.forward_step)


def nemo2(place: str, scratch: Path, watch: Stopwatch) -> None:
    from nemo import lightning as nl
    from nemo.collections import llm
    from nemo.utils.callbacks.dist_ckpt_io import AsyncFinalizableCheckpointIO as Io

    from examples.nemo2 import train as example
    from nemo_plugin import FastCheckpointCallback

    arguments = example.train_arguments(place, STEPS, [FastCheckpointCallback()], ckpt_async_save=True)
    trainer, callback = arguments["trainer"], nl.ModelCheckpoint
    trainer.val_check_interval = INTERVAL
    watch.is_pending = lambda: trainer.strategy.checkpoint_io.async_calls_queue.get_num_unfinalized_calls()
    nl.MegatronStrategy.training_step = watch.stepping(nl.MegatronStrategy.training_step)
    callback._save_checkpoint = watch.saving(callback._save_checkpoint, lambda: trainer.global_step)
    Io.maybe_finalize_save_checkpoint = watch.polling(Io.maybe_finalize_save_checkpoint)
    llm.train(**arguments)


def own_loop(watch: Stopwatch, start: Callable[[int], object], poll: Callable[[], object]) -> None:
    start, poll, step = watch.saving(start), watch.polling(poll), watch.stepping(dist.barrier)
    for number in range(len(IS_SLOW)):
        start(number)
        for _ in range(INTERVAL):
            step()
            poll()


def megatron_core(place: str, scratch: Path, watch: Stopwatch) -> None:
    from megatron.core import dist_checkpointing
    from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

    dist.init_process_group("gloo")
    queue, share = AsyncCallsQueue(persistent=False), (0, dist.get_rank(), dist.get_world_size())

    def start(number: int) -> None:
        state = {"weight": dist_checkpointing.ShardedTensor.from_rank_offsets("weight", weight, share)}
        request = dist_checkpointing.save(state, f"{place}/core/step-{number}", async_sharded_save=True)
        queue.schedule_async_request(request)

    weight, watch.is_pending = torch.randn(1 << 20), queue.get_num_unfinalized_calls
    own_loop(watch, start, queue.maybe_finalize_async_calls)


def torch_dcp(place: str, scratch: Path, watch: Stopwatch) -> None:
    import torch.distributed.checkpoint as dcp

    def start(number: int) -> None:
        futures.append(dcp.async_save(state, checkpoint_id=f"{place}/dcp/step-{number}"))

    def poll() -> None:
        if futures and futures[0].done():
            futures.pop().result()

    state, futures = {f"weight{dist.get_rank()}": torch.randn(1 << 20)}, list[Any]()
    watch.is_pending = futures.__len__
    own_loop(watch, start, poll)
    dist.destroy_process_group()


JOBS = {
    "megatron": {"Megatron-LM": megatron},
    "bridge": {"Bridge": bridge},
    "nemo2": {"NeMo 2": nemo2},
    "switch": {"`dist_checkpointing.save`, in NVRx's queue": megatron_core, "`dcp.async_save`": torch_dcp},
}


def main(trainer: str, place: str, scratch: Path) -> None:
    if "://" not in place:
        slow_down_the_disk(scratch / "slow")
    figures = {}
    for name, job in JOBS[trainer].items():
        job(place, scratch, watch := Stopwatch(scratch / "slow"))
        figures[name] = watch.saves[1 : len(IS_SLOW) - 1]
    (scratch / f"seconds.{os.environ['RANK']}").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
