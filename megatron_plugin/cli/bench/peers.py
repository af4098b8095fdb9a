"""Other writers. Each ends with fsync, as ours does."""

import os
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ...stores import files
from .apis import Action, Megatron, PlainDcp, has_current_device, is_installed
from .contender import Absent, Contender, State, rank_file

_TUNED_THREADS = 2
_FAST_PERSIST_BUFFER_BYTES = 64 << 20


def _synced(write: Callable[[str], object]) -> Callable[[str], Action]:
    def ready(directory: str) -> Action:
        def action() -> None:
            write(path := rank_file(directory, ".pt"))
            files.sync_file(path)

        return action

    return ready


def torch_save(state: State) -> Contender:
    return Contender("save", "torch.save", _synced(lambda path: torch.save(state, path)))


def lightning(state: State) -> Iterator[Contender | Absent]:
    if not is_installed("lightning"):
        yield Absent("file", "TorchCheckpointIO", "lightning is not installed")
        return
    from lightning.fabric.plugins import TorchCheckpointIO

    yield Contender(
        "file", "TorchCheckpointIO", _synced(lambda path: TorchCheckpointIO().save_checkpoint(state, path))
    )


def safetensors(state: State) -> Iterator[Contender | Absent]:
    if not is_installed("safetensors"):
        yield Absent("file", "safetensors", "safetensors is not installed")
        return
    from safetensors.torch import save_file

    yield Contender("file", "safetensors", _synced(lambda path: save_file(state, path)))


def fast_persist(state: State) -> Iterator[Contender | Absent]:
    """DeepSpeed's writer of `torch.save`'s zip, called as its `FastCheckpointEngine` calls it."""
    if not is_installed("deepspeed"):
        yield Absent("save", "DeepSpeed FastPersist", "deepspeed is not installed")
        return
    kept: list[Any] = []

    def ready(directory: str) -> Action:
        from deepspeed.io import FastFileWriter, FastFileWriterConfig
        from deepspeed.ops.op_builder import AsyncIOBuilder

        if not kept:
            handle = (
                AsyncIOBuilder()
                .load()
                .aio_handle(
                    block_size=8 << 20,
                    queue_depth=8,
                    single_submit=False,
                    overlap_events=True,
                    intra_op_parallelism=2,
                )
            )
            kept.extend(
                [
                    handle,
                    handle.new_cpu_locked_tensor(
                        _FAST_PERSIST_BUFFER_BYTES, torch.empty(0, dtype=torch.uint8)
                    ),
                ]
            )

        def write(path: str) -> None:
            config = FastFileWriterConfig(
                kept[0], kept[1], double_buffer=True, num_parallel_writers=1, writer_rank=0
            )
            writer = FastFileWriter(file_path=path, config=config)
            writer.save(state)
            writer.close()

        return _synced(write)(directory)

    yield Contender("save", "DeepSpeed FastPersist", ready)


def dcp_async(state: State) -> Iterator[Contender]:
    def default(directory: str) -> Action:
        return lambda: _awaiting(dcp.async_save(state, checkpoint_id=directory))

    yield Contender("async", "dcp.async_save", default)
    try:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    except ImportError:  # before torch 2.9
        return
    on_gpu = any(tensor.is_cuda for tensor in state.values())
    stager = DefaultStager(
        StagingOptions(on_gpu, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=on_gpu)
    )

    def tuned(directory: str) -> Action:
        writer = dcp.FileSystemWriter(directory, thread_count=_TUNED_THREADS)
        return lambda: _awaiting(dcp.async_save(state, storage_writer=writer, async_stager=stager))

    yield Contender("async", "dcp.async_save, tuned", tuned, close=stager.close)


def _awaiting(response: Any) -> Action:
    return getattr(response, "upload_completion", response).result


def check_can_share(state: State) -> None:
    """With a worker process. Running out of descriptors would fail the other contenders too."""
    if 2 * len(state) + len(os.listdir("/proc/self/fd")) > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise RuntimeError("it needs two descriptors per shard, more than the limit allows")


def _why_no_nvrx(api: PlainDcp) -> str | None:
    if not isinstance(api, Megatron) or api.compat.VERSION < (0, 20):
        return "it is measured with megatron-core 0.20 or later"
    return None if is_installed("nvidia_resiliency_ext") else "nvidia-resiliency-ext is not installed"


def nvrx(state: State, api: PlainDcp) -> Iterator[Contender | Absent]:
    if reason := _why_no_nvrx(api):
        yield Absent("async", "Megatron with NVRx", reason)
        return
    assert isinstance(api, Megatron)
    on_cpu, queues = all(tensor.is_cpu for tensor in state.values()), list[Any]()
    strategy = api.compat.StockSaveStrategy(
        thread_count=_TUNED_THREADS, cached_metadata=True, cpu_shm_mode=on_cpu
    )

    def ready(directory: str) -> Action:
        from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

        if not has_current_device():
            raise RuntimeError("it needs a GPU")
        check_can_share(state)
        queues[:] = queues or [AsyncCallsQueue(persistent=True, cpu_shm_mode=on_cpu)]
        sharded = api.sharded(state)

        def start() -> Action:
            request = api.compat.dist_checkpointing.save(
                sharded, directory, strategy, async_sharded_save=True, validate_access_integrity=False
            )
            queues[0].schedule_async_request(request)
            return lambda: queues[0].maybe_finalize_async_calls(blocking=True)

        return start

    yield Contender("async", "Megatron with NVRx", ready, close=lambda: [queue.close() for queue in queues])


def nvrx_local(state: State, api: PlainDcp) -> Iterator[Contender | Absent]:
    """Its sync save, as the async one needs a GPU. Only pairs of ranks can keep each other's copies."""
    if reason := _why_no_nvrx(api):
        yield Absent("local", "NVRx local", reason)
        return
    from nvidia_resiliency_ext.checkpointing.local.basic_state_dict import BasicTensorAwareStateDict
    from nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager import LocalCheckpointManager
    from nvidia_resiliency_ext.checkpointing.local.replication.strategies import CliqueReplicationStrategy

    paired = torch.distributed.get_world_size() % 2 == 0
    replication = CliqueReplicationStrategy.from_replication_params(1, 2) if paired else None

    def ready(directory: str) -> Action:
        manager = LocalCheckpointManager(root := rank_file(directory, ""), repl_strategy=replication)
        wrapped = BasicTensorAwareStateDict({})
        wrapped.state_dict = dict(state)  # the constructor takes only CUDA tensors

        def save() -> None:
            manager.save(wrapped, 1)
            for path in Path(root).rglob("*.pt"):
                files.sync_file(str(path))

        return save

    yield Contender("local", f"NVRx local, sync, {'replicated' if paired else 'no copy'}", ready)
