"""What each shard costs in memory, in calls, and in the GIL's time. All is counted, and nothing timed."""

import gc
import sys
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

from megatron_plugin import FastLoadStrategy, FastSaveStrategy, save_and_time
from megatron_plugin.engine import blocks
from megatron_plugin.format.container import tensor_frame
from megatron_plugin.format.layout import lay_out
from megatron_plugin.mcore.load import load_checked
from tests.support.sharded import whole

pytestmark = pytest.mark.usefixtures("one_rank")


def shards(count):
    return whole({f"layer{n}.weight": torch.ones(4) for n in range(count)})


def first_save(state, directory):
    save_and_time(state, directory, step=1, strategy=FastSaveStrategy())


def calls_of(action, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: event in ("call", "c_call") and calls.append(event))
    try:
        action(*arguments)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_first_save_takes_little_memory_for_each_shard(tmp_path):
    first_save(shards(1), tmp_path / "warm")
    state = shards(5000)
    gc.collect()
    tracemalloc.start()
    try:
        first_save(state, tmp_path / "many")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / len(state) < 2000  # of 2,684, which would be 256 MiB for 100,000


def test_ten_times_the_shards_make_at_most_ten_times_the_calls(tmp_path):
    def save_and_load(count):
        state, directory = shards(count), tmp_path / str(count)
        return calls_of(first_save, state, directory) + calls_of(
            load_checked, state, directory, FastLoadStrategy()
        )

    save_and_load(1)
    assert save_and_load(2000) <= 10 * save_and_load(200)


@pytest.mark.parametrize(("beside_training", "is_busy"), [(True, True), (True, False), (False, True)])
def test_sealing_leaves_a_busy_training_loop_most_of_the_gil(monkeypatch, beside_training, is_busy):
    clock = SimpleNamespace(now=0.0, held=0.0)

    def crc32(content, crc=0):
        assert len(content) <= 5 * 1024 or not beside_training  # or zlib-ng would let go of the GIL
        clock.now, clock.held = clock.now + len(content) / 1e9, clock.held + len(content) / 1e9
        return 0

    def sleep(seconds):
        clock.now += seconds + is_busy * 1.01 * sys.getswitchinterval()

    monkeypatch.setattr(blocks, "crc32", crc32)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.held, sleep=sleep)
    monkeypatch.setattr(blocks, "time", fake)
    layout = lay_out([tensor_frame(torch.float32, (64, 128))] * 360, 1, 4 << 20)
    sealer, memory = blocks.Sealer(layout, beside_training=beside_training), memoryview(bytearray(4 << 20))
    for block in layout.blocks:
        sealer.seal(block, memory)
    assert clock.held < 0.12 * clock.now if beside_training and is_busy else clock.held == clock.now
