"""The `.metadata` that we write without torch's objects, and its tables. Torch's pickle is the oracle."""

import json
import pickle
import random
import struct
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as stock

from megatron_plugin import FastWriter
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.format import index, table, unpickle
from megatron_plugin.format.entries import Chunk, Extent, TensorEntry, abridged
from megatron_plugin.format.metadata import MetadataImage, data_file_name, tables_in
from megatron_plugin.format.names import COMMON_KEY
from megatron_plugin.util.torch_private import storage_info
from tests.support.checkpoints import examine

TAG = 0x7EDCBA9876543210
META = stock.StorageMeta(checkpoint_id=Path("run/step-é"), save_id="a save")


def some_tensors(count, tag=None):
    chance, tensors = random.Random(count), {}
    for number in range(count):
        parts, rows = chance.randint(1, 3), chance.choice([1, 300, 1 << 40])
        extents = [
            Extent(
                data_file_name(chance.randrange(300), 0, tag), chance.getrandbits(chance.randint(1, 62)), n
            )
            for n in range(parts)
        ]
        chunks = {(n * rows, 0): Chunk((n * rows, 0), (rows, 2), extents[n]) for n in range(parts)}
        key = chance.choice(["w", "state_dict.", "é\udcff", "long" * 100]) + str(number)
        tensors[key] = TensorEntry(chance.choice([torch.bfloat16, torch.uint8]), (parts * rows, 2), chunks)
    return tensors | {
        "scalar": TensorEntry(torch.int64, (), {(): Chunk((), (), Extent(data_file_name(0, 1, tag), 0, 9))})
    }


def image_of(tensors, *, by_torch=False, tag=None):
    entries = {COMMON_KEY: stock.BytesStorageMetadata()}
    locations = [(stock.MetadataIndex(COMMON_KEY), storage_info(data_file_name(0, 0, tag), 0, 10))]
    for key, (dtype, shape, chunks) in tensors.items() if by_torch else ():
        boxes = [stock.ChunkStorageMetadata(*map(torch.Size, chunk[:2])) for chunk in chunks.values()]
        entries[key] = stock.TensorStorageMetadata(stock.TensorProperties(dtype), torch.Size(shape), boxes)
        locations += [
            (stock.MetadataIndex(key, c.offsets), storage_info(*c.extent[:3])) for c in chunks.values()
        ]
    return MetadataImage(stock.Metadata(entries), locations, {} if by_torch else tensors)


def with_table(content, change):
    whole, short = map(bytes, tables_in(content))
    columns = json.loads(whole)
    change(columns)
    changed = json.dumps(columns).encode()
    body = content[: content.rindex(whole + short)] + changed + short
    body += struct.pack("<2Q", len(changed), len(short)) + b"fast-ckpt tables 1"
    return body + b"fast-ckpt crc32" + struct.pack("<I", zlib.crc32(body))


@pytest.fixture
def unpicklings(monkeypatch):
    seen, load = [], unpickle.load
    monkeypatch.setattr(unpickle, "load", lambda content, *rest: seen.append(content) or load(content, *rest))
    return seen


@pytest.mark.parametrize("tag", [None, TAG])
@pytest.mark.parametrize("count", [0, 3, 1200])
def test_stock_reads_what_it_would_have_pickled_itself(count, tag):
    content = image_of(some_tensors(count)).content(META, tag)
    expected = image_of(some_tensors(count, tag), by_torch=True, tag=tag).content(META)
    ours, torchs = pickle.loads(content), pickle.loads(expected)
    assert ours == torchs and ours.storage_meta == META
    assert repr(ours) == repr(torchs)  # which tells a `torch.Size` from a tuple
    from_pickle = index.parse_index(pickle.dumps(torchs), "stock's")
    for either in (content, expected):
        assert index.parse_index(either, "") == index.parse_index(either, "", untrusted=True) == from_pickle
        assert index.parse_abridged(either, "").file_ends == from_pickle.file_ends


def test_a_load_unpickles_none_of_our_metadata(unpicklings):
    tensors = some_tensors(20)
    assert index.parse_index(image_of(tensors).content(META), "").tensors == tensors
    assert not unpicklings


def test_verify_finds_a_table_that_says_something_else_than_stock_is_told():
    content = with_table(
        image_of(some_tensors(20)).content(META), lambda columns: columns["offset"].reverse()
    )
    with pytest.raises(DamagedCheckpointError, match="tables differ from its pickle"):
        index.parse_index(content, "", untrusted=True)


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("files", "../outside", "leaves the checkpoint's directory"),
        ("offset", -1, "offset -1"),
        ("length", 1 << 63, "length 9223372036854775808"),
        ("length", 1.5, "not an integer"),
        ("file", 1000, "out of range"),
        ("tensors", "k" * 5000, "limit of 4096 characters"),
        ("tensors", 7, "not text"),
        ("forms", ["load", [1], [[[0], [1]]]], "no dtype"),
        ("forms", ["int8", [1], [[[1], [1]]]], "outside the tensor"),
        ("forms", ["int8", [1 << 40] * 2, [[[0, 0], [1, 1]]]], "no shape within the limit"),
        ("forms", ["int8", [99], [[[n], [1]] for n in range(99)]], "one place for each item"),
    ],
)
def test_a_table_is_held_to_the_limits_of_a_pickle(column, value, reason):
    content = with_table(image_of(some_tensors(5)).content(META), lambda c: c[column].__setitem__(0, value))
    with pytest.raises(DamagedCheckpointError, match=reason):
        index.parse_index(content, "")


def test_a_mangled_table_with_a_right_crc_is_read_or_refused():
    chance, content = random.Random(0), image_of(some_tensors(3)).content(META)[:-19]
    start, refused = content.index(b'{"file"'), 0
    for _ in range(1500):
        body = bytearray(content)
        for _ in range(chance.randint(1, 3)):
            body[chance.randrange(start, len(body))] = chance.choice(b'0179-.e,:"[]{}\xff')
        body += b"fast-ckpt crc32" + struct.pack("<I", zlib.crc32(body))
        for parse in (index.parse_index, index.parse_abridged):
            try:
                parse(bytes(body), "")
            except DamagedCheckpointError:
                refused += 1
    assert 500 < refused < 3000


def test_entries_past_a_limit_do_not_pass_for_whole_by_being_abridged():
    beyond = {"k" * 5000: TensorEntry(torch.int8, (), {(): Chunk((), (), Extent("f", 0, 1))})}
    with pytest.raises(DamagedCheckpointError, match="limit of 4096 characters"):
        index.parse_abridged(image_of(some_tensors(3) | beyond).content(META), "")


def test_a_brief_check_reads_an_item_per_file_however_many_shards(tmp_path, unpicklings, monkeypatch):
    dcp.save({f"w{n}": torch.ones(4) for n in range(500)}, storage_writer=FastWriter(tmp_path))
    decoded, decode = [], table.decode
    monkeypatch.setattr(table, "decode", lambda content: decoded.append(len(content)) or decode(content))
    assert not examine(tmp_path, brief=True).flaw()
    assert not unpicklings and sum(decoded) < 400


def test_stocks_metadata_is_unpickled_once_until_it_changes(tmp_path, unpicklings):
    for keys in ("ab", "abc"):
        dcp.save({key: torch.ones(4) for key in keys}, checkpoint_id=tmp_path)
        found = [examine(tmp_path, brief=True).index for _ in range(3)]
        assert len(unpicklings) == 1
        assert found == [abridged(examine(tmp_path).index)] * 3
        unpicklings.clear()


@pytest.mark.parametrize("writer", [FastWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("key", ["w", "state_dict.w"])
def test_a_brief_check_has_the_verdict_of_a_full_one(tmp_path, writer, key):
    directory = tmp_path / "a.ckpt"
    dcp.save({key: torch.ones(4), "x": torch.ones(9), "note": "text"}, storage_writer=writer(directory))

    def is_whole():
        (verdict,) = {not examine(directory, brief=brief).flaw() for brief in (False, True)}
        return verdict

    assert is_whole() == (key == "w")  # Lightning's needs its own state too
    torch.save({}, directory / "meta.pt")
    ((name, end),) = examine(directory).index.file_ends.items()
    content = (directory / name).read_bytes()
    for size in (end, end - 1, 0):
        (directory / name).write_bytes(content[:size])
        assert is_whole() == (size == end)
    (directory / name).unlink()
    assert not is_whole()
