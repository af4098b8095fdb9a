"""Whatever the bytes are: a clear error or the right values, in bounded time and memory."""

import io
import os
import pickle
import random
import resource
import struct
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import DamagedCheckpointError, FastCkptConfig, FastWriter
from megatron_plugin.engine.read_job import ReadJob
from megatron_plugin.engine.reader import Request
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.format.index import Extent
from megatron_plugin.stores.posix import PosixStore
from tests.support import faults
from tests.support.checkpoints import examine, read_index
from tests.support.ranks import on_ranks


def mutated(content, rng, hot):
    """Damage aimed at the head and the tail, where the structure is."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice([rng.randrange(hot), -rng.randrange(1, hot), rng.randrange(hot * 999)]) % max(
            len(content), 1
        )
        kind = rng.randrange(6)
        if kind < 2 and content:
            content[at] ^= 1 << rng.randrange(8)
        elif kind == 2:
            content[at : at + 4] = struct.pack("<I", rng.choice([0, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF]))
        elif kind == 3:
            content[at : at + 64] = bytes(64)
        elif kind == 4:
            del content[at : rng.choice([at + 1, len(content)])]
        else:
            content[at:at] = rng.randbytes(rng.randrange(1, 9))
    return bytes(content)


def limit_memory():
    with open("/proc/self/statm") as status:
        used = int(status.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def assert_memory_bounded(before_kib):
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 200 << 10


def fuzz_containers(_, directory):
    rng, outcomes = random.Random(2026), {"error": 0, "right": 0}
    resources, before = IoResources(FastCkptConfig(block_size="64KiB", writers=2)), limit_memory()
    for tensor in (torch.randn(6, 5), torch.randn(150, 200), torch.randn(6, 5).t()):
        dcp.save({"t": tensor}, storage_writer=FastWriter(directory / "ours", resources.config))
        (extent,) = (
            chunk.extent for chunk in read_index(str(directory / "ours")).tensors["t"].chunks.values()
        )
        torch.save(tensor, stocks := io.BytesIO())
        for intact in ((directory / "ours" / extent.file).read_bytes()[: extent.length], stocks.getvalue()):
            for _ in range(500):
                damaged, target = mutated(intact, rng, 700), torch.zeros(tensor.shape)
                # The intact one comes first, so that the damaged one also meets the shortcut for repeats.
                (directory / "data").write_bytes(intact + damaged)
                requests = [
                    Request("intact", Extent("data", 0, len(intact)), tuple(tensor.shape)),
                    Request(
                        "t", Extent("data", len(intact), len(damaged)), tuple(tensor.shape), [(target, None)]
                    ),
                ]
                try:
                    ReadJob(resources, PosixStore(directory)).run(requests)
                except DamagedCheckpointError as error:
                    assert str(error).startswith(f"t in {directory}/data is damaged: ")
                    outcomes["error"] += 1
                else:
                    assert target.equal(tensor)
                    outcomes["right"] += 1
    assert_memory_bounded(before)
    return outcomes


def test_fuzzed_containers(tmp_path):
    (outcomes,) = on_ranks(fuzz_containers, 1, tmp_path)
    assert outcomes["error"] > 1000 and outcomes["right"] > 50


def fuzz_metadata(_, directory):
    dcp.save({"a": torch.ones(4, 4), "b": torch.ones(3), "c": "text"}, checkpoint_id=directory)
    rng, intact, before, found = random.Random(7), (directory / ".metadata").read_bytes(), limit_memory(), 0
    for _ in range(1500):
        (directory / ".metadata").write_bytes(mutated(intact, rng, 700))
        found += bool(examine(str(directory), contents=True, untrusted=True).problems)
    assert_memory_bounded(before)
    return found


def test_fuzzed_metadata(tmp_path):
    assert on_ranks(fuzz_metadata, 1, tmp_path)[0] > 1000


def test_our_metadata_has_a_crc_of_its_own(tmp_path):
    dcp.save({"weight": torch.ones(4)}, storage_writer=FastWriter(tmp_path))
    faults.flip_bit(tmp_path / ".metadata", (tmp_path / ".metadata").read_bytes().index(b"weight"))
    with pytest.raises(DamagedCheckpointError, match="CRC-32"):
        read_index(str(tmp_path))


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def rewrite_metadata(directory, change):
    dcp.save({"weight": torch.ones(4)}, checkpoint_id=directory)
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    change(metadata, next(iter(metadata.storage_data.values())))
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


def test_metadata_runs_no_code(tmp_path):
    marker = tmp_path / "ran"
    rewrite_metadata(
        tmp_path, lambda metadata, _: setattr(metadata, "planner_data", MakesDirectory(str(marker)))
    )
    with pytest.raises(DamagedCheckpointError, match=r"posix\.mkdir, which is not on the allow-list"):
        read_index(str(tmp_path), untrusted=True)
    assert list(read_index(str(tmp_path)).tensors) == ["weight"]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("relative_path", "../outside", "leaves the checkpoint's directory"),
        ("relative_path", "/outside", "leaves the checkpoint's directory"),
        ("offset", -1, "offset -1"),
        ("offset", 1 << 40, "truncated"),
        ("length", 1 << 60, "truncated"),
    ],
)
def test_names_and_sizes_are_checked_before_use(tmp_path, field, value, reason):
    rewrite_metadata(tmp_path, lambda _, place: setattr(place, field, value))
    assert reason in str(examine(str(tmp_path), contents=True, untrusted=True).problems[0])


@pytest.mark.parametrize("writer", [FastWriter, dcp.FileSystemWriter])
def test_large_items_of_one_size_share_a_parse_and_one_that_differs_is_read_again(tmp_path, writer):
    state = {f"like{n}": torch.randn(200, 200) for n in range(5)}
    state["other"] = torch.randint(1000, (200, 200), dtype=torch.int32)
    dcp.save(state, storage_writer=writer(tmp_path))
    entries, targets = read_index(str(tmp_path)).tensors, {key: torch.zeros(200, 200) for key in state}
    requests = [
        Request(key, entries[key].chunks[0, 0].extent, (200, 200), [(targets[key], None)]) for key in state
    ]
    assert len({request.extent.length for request in requests}) == 1
    job = ReadJob(IoResources(FastCkptConfig(block_size="64KiB")), PosixStore(tmp_path))
    with mock.patch.object(job.reading.reader, "parse_edges", wraps=job.reading.reader.parse_edges) as parse:
        job.run(requests)
    assert parse.call_count == 2
    assert all(torch.equal(targets[key], state[key].float()) for key in state)
