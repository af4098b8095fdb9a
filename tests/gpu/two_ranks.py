"""`two_ranks DEVICE DIRECTORY SCENARIO...`: one of two ranks that save through NCCL, or through gloo.

Each scenario gets a directory and the device, and returns a note for the report.
"""

import contextlib
import errno
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

from megatron_plugin import FastLoadStrategy, FastReader, async_save_and_time, save_and_time
from megatron_plugin.distributed.pickles import PIECE_BYTES
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.errors import DamagedCheckpointError, SaveError
from tests.support import faults
from tests.support.checkpoints import read_index, save_file
from tests.support.sharded import UNVALIDATED, model, small_blocks, split, whole, without_gpu
from tests.support.tensors import Quantized, assert_same_bits, awkward_tensors, blank_like, random_bits

State = dict[str, torch.Tensor]
TIMEOUT_S = 4
_kept: list[Any] = []


def lasting(**settings: Any) -> Any:
    """A strategy whose memory is never unpinned, which might wait for a collective that is left open."""
    _kept.append(small_blocks(**settings))
    return _kept[-1]


def wait_for(*paths: Path) -> None:
    while not all(path.exists() for path in paths):
        time.sleep(0.02)


def on(device: torch.device, state: State) -> State:
    return {key: tensor.detach().to(device) for key, tensor in state.items()}


def awkward_on(device: torch.device) -> State:
    """Moving a view makes it dense, so some are made again there."""
    state = on(device, awkward_tensors())
    base = state["whole"]
    return state | {"shared": base, "offset": base[17:], "strided": base[::3, 1::2]}


def save_sync(state: Any, directory: Path, strategy: Any, **options: Any) -> None:
    save_and_time(state, directory, step=1, strategy=strategy, **options)


def save_async(state: Any, directory: Path, strategy: Any, **options: Any) -> None:
    async_save_and_time(state, directory, step=1, strategy=strategy, **options).wait()


def load(targets: State, directory: Path, strategy: Any = None) -> State:
    """With stock's reader, unless a strategy is given."""
    loaded = dist_checkpointing.load(whole(targets), str(directory), strategy, **UNVALIDATED)
    return {key: loaded[key] for key in targets}


def save_and_check(seed: int, directory: Path, device: torch.device) -> None:
    save_sync(split(on(device, model(seed))), directory, lasting())
    faults.assert_our_writer_ran(directory)
    assert_same_bits(load(on(device, blank_like(model(seed))), directory), model(seed))


def error_of(save: Callable[[], None], *expected: str) -> str:
    try:
        save()
    except SaveError as error:
        assert all(part in str(error) for part in expected), f"expected {expected} in: {error}"
        return str(error)
    raise AssertionError("the save succeeded")


def round_trip(directory: Path, device: torch.device) -> str:
    state = awkward_on(device) | {"on the CPU": torch.ones(3)}
    for backend, save in (("direct", save_sync), ("buffered", save_async)):
        save(whole(state), directory / backend, small_blocks(backend=backend), **UNVALIDATED)
        faults.assert_our_writer_ran(directory / backend)
        for reader in (None, FastLoadStrategy()):
            assert_same_bits(load(on(device, blank_like(state)), directory / backend, reader), state)
    return f"{len(state)} kinds of tensor, sync and async, came back to the bit from both readers."


def streams(directory: Path, device: torch.device) -> str:
    module, strategy = torch.get_device_module(device), small_blocks()
    weight, side = torch.zeros(1 << 22, device=device), module.Stream()
    strategy.prepare(split({"w": weight}))
    slot = strategy._checkpointer.resources.pool.first(1)[0].view(torch.uint8, (1,), 0)
    assert slot.is_pinned() == (device.type == "cuda"), "prepare() did not pin the staging memory"
    save_async(split({"w": weight}), directory, strategy)  # the next has no planning, which would wait
    weight.fill_(0)  # nor has it to load this kernel
    module.synchronize()
    with module.stream(side):
        if device.type == "cuda":
            torch.cuda._sleep(1 << 31)  # clock cycles
        weight.fill_(1)
    pending = async_save_and_time(split({"w": weight}), directory, step=2, strategy=strategy)
    with module.stream(side):
        weight.fill_(2)
    pending.wait()
    assert load({"w": torch.zeros(weight.shape)}, directory)["w"].eq(1).all()
    return "An async save saw another stream's unfinished work, and no later change."


def single_file(directory: Path, device: torch.device) -> str:
    state, path = awkward_on(device), directory / f"{dist.get_rank()}.ckpt"
    save_file(state, path)
    loaded = torch.load(path, weights_only=True)
    assert {tensor.device for tensor in loaded.values()} == {device}
    assert_same_bits(loaded, state)
    return "`torch.load` gave back the values and their device."


def fp8_weight(seed: int, device: torch.device) -> torch.Tensor:
    """Larger than a block, and the same on both ranks."""
    if device.type == "cpu":
        return Quantized(random_bits((512, 256), torch.int8, seed))
    import transformer_engine.pytorch as te

    torch.manual_seed(seed)
    with (getattr(te, "quantized_model_init", None) or te.fp8_model_init)(enabled=True):
        return te.Linear(256, 512, bias=False, params_dtype=torch.bfloat16, device="cuda").weight


@torch.no_grad()
def fp8(directory: Path, device: torch.device) -> str:
    weight = fp8_weight(1, device)
    assert type(weight) not in (torch.Tensor, torch.nn.Parameter), "the weight is not quantized"
    expected = {"w": weight.dequantize()}
    assert expected["w"].any()
    for save in (save_sync, save_async):
        save(whole({"w": weight}), path := directory / save.__name__, small_blocks())
        faults.assert_our_writer_ran(path)
        assert_same_bits(load(on(device, blank_like(expected)), path), expected)
        loaded = load({"w": fp8_weight(2, device)}, path, FastLoadStrategy())["w"]
        is_plain = type(loaded) is torch.Tensor  # Megatron puts one in an fp8 target's place
        assert_same_bits({"w": loaded if is_plain else loaded.dequantize()}, expected)
    return f"A {type(weight).__name__} was saved dequantized, and loaded as a target."


@contextlib.contextmanager
def adding_at_most(nbytes: int, device: torch.device) -> Iterator[None]:
    """Of the memory that torch takes on the GPU."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    yield
    if device.type == "cuda":
        assert (added := torch.cuda.max_memory_allocated() - before) <= nbytes, f"it added {added} bytes"


def replicas(directory: Path, device: torch.device) -> str:
    state = on(device, model(1, rows=200_000))
    save_sync(whole(state), directory, lasting())
    size, targets = sum(tensor.nbytes for tensor in state.values()), on(device, blank_like(state))
    with mock.patch("socket.gethostname", lambda: f"node{dist.get_rank()}"):
        with adding_at_most(16 << 20, device):
            loaded = dist_checkpointing.load(whole(targets), str(directory), strategy := FastLoadStrategy())
        assert_same_bits({key: loaded[key] for key in state}, state)
        dcp.load(targets := on(device, blank_like(state)), storage_reader=(reader := FastReader(directory)))
        assert_same_bits(targets, state)
        assert 0.4 * size < strategy.nbytes < 0.6 * size and 0.4 * size < reader.nbytes < 0.6 * size
        dist.barrier()
        if dist.get_rank() == 0:
            extent = read_index(directory).tensors["big"].chunks[0, 0].extent
            faults.flip_bit(directory / extent.file, extent.offset + extent.length // 2)
        Ranks().agree(None, doing="waiting for the damage")
        try:
            dist_checkpointing.load(whole(targets), str(directory), strategy)
        except DamagedCheckpointError:
            return "As two nodes, each rank read half and got the rest from the other. Damage raised on both."
    raise AssertionError("a damaged checkpoint loaded")


def pickles(directory: Path, device: torch.device) -> str:
    ranks, values = Ranks(), [bytes([number]) * (40 << 20) for number in range(2)]
    with adding_at_most(2 * PIECE_BYTES, device):
        assert ranks.gather_to_first(values[ranks.rank]) == (values if ranks.is_first else [])
        assert ranks.scatter_from_first(values if ranks.is_first else []) == values[ranks.rank]
        assert ranks.from_first(values[ranks.rank]) == values[0]
    return "Pickles of 40 MiB were gathered, scattered and broadcast."


def failing_rank(directory: Path, device: torch.device) -> str:
    for save in (save_sync, save_async):
        path, state = directory / save.__name__, split(on(device, model(1)))
        with faults.failing("pwrite", errno.ENOSPC) if dist.get_rank() == 1 else contextlib.nullcontext():
            error_of(lambda: save(state, path, small_blocks()), "rank 1 (", "ENOSPC")  # noqa: B023
        assert not (path / ".metadata").exists()
        dist.barrier()
        save_and_check(2, path, device)
    return "Both ranks raised, naming rank 1 and ENOSPC. The next save worked."


def hung_storage(directory: Path, device: torch.device) -> str:
    released, state = threading.Event(), split(on(device, model(1)))
    with faults.before_writes(released.wait) if dist.get_rank() == 1 else contextlib.nullcontext():
        error_of(lambda: save_sync(state, directory / "a", lasting(timeout=TIMEOUT_S)), "rank 1 (")
    released.set()
    assert not (directory / "a/.metadata").exists()
    save_and_check(2, directory / "b", device)
    return "Both ranks raised, naming rank 1. The next save worked."


def hung_rank(directory: Path, device: torch.device) -> str:
    state, gave_up = split(on(device, model(1))), directory / "gave up"
    if dist.get_rank() == 0:
        strategy = lasting(timeout=TIMEOUT_S)
        error_of(lambda: save_sync(state, directory / "a", strategy), "no answer from rank 1 (")
        gave_up.touch()  # no CUDA call comes first: it might wait for the collective
    else:
        wait_for(gave_up)
        Ranks().agree(None, doing="joining the all-reduce that rank 0 has left open")
    gradient = torch.full((1 << 16,), 1.0 + dist.get_rank(), device=device)
    dist.all_reduce(gradient)
    assert gradient.eq(3).all()
    save_and_check(2, directory / "b", device)
    return "Rank 0 timed out, naming rank 1. Training's communicator worked afterwards."


def dead_rank(directory: Path, device: torch.device) -> str:
    def die() -> None:
        directory.with_suffix(".killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    save_and_check(1, directory, device)
    before = {path: path.read_bytes() for path in (directory / ".metadata", *directory.glob("*.distcp"))}
    state = split(on(device, model(2)))
    dist.barrier()
    with faults.before_writes(die) if dist.get_rank() == 1 else contextlib.nullcontext():
        strategy = lasting(timeout=TIMEOUT_S)
        error_of(lambda: save_sync(state, directory, strategy), "no answer from rank 1 (")
    assert {path: path.read_bytes() for path in before} == before
    return "Rank 0 raised, naming rank 1. The checkpoint that it was replacing is unchanged."


def main(kind: str, root: Path, names: list[str]) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    dist.all_reduce(torch.ones(1, device=device))  # as training has, before its first save
    with without_gpu() if kind == "cpu" else contextlib.nullcontext():
        for name in names:
            (root / name).mkdir(exist_ok=True)
            print(f"Scenario {name}")
            note = globals()[name](root / name, device)
            gc.collect()  # unpins its strategies' memory
            (root / f"{name}.{dist.get_rank()}.passed").write_text(note)
            if name != "dead_rank":
                wait_for(*(root / f"{name}.{rank}.passed" for rank in range(dist.get_world_size())))


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    # Never the usual exit, which may wait for a collective that can't end.
    try:
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
