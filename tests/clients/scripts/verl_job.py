"""verl's Megatron helpers, called as its checkpoint manager calls them. MODE is `sync` or `async`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import job
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from verl.utils.megatron.dist_checkpointing import load_dist_checkpointing, save_dist_checkpointing

TRACKER = "latest_checkpointed_iteration.txt"


def without_gpu() -> None:
    """Megatron's queues and its fully parallel load ask for a CUDA device, wherever the tensors are."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.empty, torch.empty_like = on_cpu(torch.empty), on_cpu(torch.empty_like)


def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def async_queue() -> Any:
    try:
        from megatron.core.dist_checkpointing.strategies.base import async_calls  # The one that verl uses.
    except ImportError:
        from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

        return AsyncCallsQueue(persistent=False)
    return async_calls


class Worker:
    """Data-parallel weights, a share of the optimizer's state, and a Python object on each rank."""

    def __init__(self, action: str) -> None:
        self.weights = job.network(action).state_dict()
        self.moments = torch.randn(64) + dist.get_rank()
        self.step = 0

    def train_step(self) -> None:
        self.step += 1
        for tensor in (*self.weights.values(), self.moments):
            tensor.add_(self.step)

    def parts(self) -> dict[str, dict[str, Any]]:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        sharded = ShardedTensor.from_rank_offsets
        return {
            "model": {key: sharded(key, value, replica_id=rank) for key, value in self.weights.items()},
            "optimizer": {"moments": sharded("moments", self.moments, (0, rank, ranks)), "step": self.step},
            "extra": {"rng_state": ShardedObject("rng_state", [self.step, rank], (ranks,), (rank,))},
        }

    def values(self) -> dict[str, Any]:
        return {
            name: {key: getattr(value, "data", value) for key, value in part.items()}
            for name, part in self.parts().items()
        }


def directory(run: Path, step: int, part: str) -> str:
    path = run / f"global_step_{step}" / "actor" / part / "dist_ckpt"
    path.mkdir(parents=True, exist_ok=True)
    return str(path)


def save(worker: Worker, run: Path, queue: Any) -> None:
    step = worker.step
    requests = [
        save_dist_checkpointing(part, directory(run, step, name), bool(queue), {"chained": True})
        for name, part in worker.parts().items()
    ]

    def write_tracker() -> None:
        if dist.get_rank() == 0:
            (run / TRACKER).write_text(str(step))

    if queue:
        requests[-1].add_finalize_fn(write_tracker)
        for request in requests:
            queue.schedule_async_request(request)
    else:
        assert requests == [None] * len(requests)
        write_tracker()


def resume(worker: Worker, run: Path) -> dict[str, Any]:
    step, loaded = int((run / TRACKER).read_text()), {}
    for name, part in worker.parts().items():
        state = load_dist_checkpointing(part, directory(run, step, name))
        loaded[name] = {key: state[key] for key in part}
    return loaded


def main() -> None:
    options = job.arguments()
    without_gpu()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    worker = Worker(options.action)
    if options.action == "resume":
        job.leave_values(resume(worker, options.run), options.values)
    else:
        queue = async_queue() if options.mode == "async" else None
        for step in job.STEPS:
            worker.train_step()
            if step == job.LAST_SAVE:
                job.leave_values(worker.values(), options.values)
            if step % job.INTERVAL == 0:
                save(worker, options.run, queue)
            elif queue:
                queue.maybe_finalize_async_calls(blocking=step == job.STEPS[-1])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
