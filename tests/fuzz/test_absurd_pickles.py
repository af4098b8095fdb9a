"""Pickles and zips that would crash or stall a plain reader are refused, naming the limit."""

import collections
import dataclasses
import io
import itertools
import pickle
import pickletools
import struct
import zipfile
import zlib

import pytest
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_plugin import DamagedCheckpointError
from megatron_plugin.format import index
from megatron_plugin.format.pickle_bounds import is_usual
from megatron_plugin.format.trackers import Position
from tests.fuzz import readers, samples
from tests.fuzz.readers import saved, with_recipe

# Opcodes that leave one value on the stack.
DEEP = b")" + b"\x85" * 1_000_000
DOUBLED = b")" + b"q\x00h\x00\x86" * 60
ALIKE = (1 << 61) - 1  # its multiples have one hash

both_metadata_readers = pytest.mark.parametrize(
    "reader", [readers.resumed_metadata, readers.verified_metadata], ids=["resume", "verify"]
)


def as_key(value):
    return b"\x80\x02}" + value + b"Ns."


def number(value):
    return pickle.dumps(value, 2)[2:-1]


def doubled(kind):
    value = kind()
    for _ in range(60):
        value = kind([value, value])
    return value


PICKLES = {
    "deep key": (as_key(DEEP), "limit of 100 levels"),
    "doubled key": (as_key(DOUBLED), "limit of 1,000,000 values"),
    "deep through marks": (as_key(b"(" * 10**6 + b"t" * 10**6), "limit of 100 levels"),
    "doubled on the stack": (as_key(b")" + b"2\x86" * 60), "limit of 1,000,000 values"),
    "doubled in a set": (b"\x80\x04\x8f(" + DOUBLED + b"\x90.", "limit of 1,000,000 values"),
    "doubled through calls": (
        as_key(b"ctorch\nSize\nq\x010)q\x000" + b"h\x01h\x00h\x00\x86\x85Rq\x000" * 60 + b"h\x00"),
        "limit of 1,000,000 values",
    ),
    "doubled through persistent ids": (as_key(b")" + b"Q2\x86" * 60), "limit of 1,000,000 values"),
    "one large key, often": (
        b"\x80\x02)" + b"2\x86" * 18 + b"q\x00}(" + b"h\x00N" * 100_000 + b"u.",
        "limit of 50,000 values",
    ),
    "keys that hash alike": (
        b"\x80\x02}(" + b"".join(number(n * ALIKE) + b"N" for n in range(100_000)) + b"u.",
        "limit of 50,000 values",
    ),
    "many arguments, often": (
        b"\x80\x02cpathlib\nPath\nq\x00(" + b"N" * 500_000 + b"tq\x01" + b"h\x00h\x01R0" * 100_000 + b".",
        "arguments for its size",
    ),
    "huge number": (as_key(number(1 << 10**6)), "limit of 2048 bits"),
    "huge memo index": (b"\x80\x02Nr\xff\xff\xff\x7f.", "beyond the pickle's size"),
    "huge length": (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b".", "cut short"),
    "memo with a gap": (b"\x80\x04Nq\x01N\x94.", "memo in two ways"),
}


@both_metadata_readers
@pytest.mark.parametrize("name", PICKLES)
def test_an_absurd_pickle_is_refused_as_metadata(refusal, reader, name):
    content, limit = PICKLES[name]
    assert limit in refusal(reader, content)


@both_metadata_readers
@pytest.mark.parametrize("with_crc", [False, True], ids=["stock", "ours"])
@pytest.mark.parametrize(
    ("step", "count", "limit"),
    [
        (lambda _: b"\x85\x94", 1_000_000, "limit of 100 levels"),
        (lambda slot: b"j%s\x86\x94" % struct.pack("<I", slot), 60, "limit of 1,000,000 values"),
    ],
    ids=["deep", "doubled"],
)
def test_an_absurd_key_in_real_metadata_is_refused(refusal, reader, with_crc, step, count, limit):
    real = samples.metadata_with(lambda metadata, *_: setattr(metadata, "planner_data", {"KEY": ("a",)}))
    at = real.index(b"\x8c\x03KEY\x94")
    slots = sum(opcode.name == "MEMOIZE" and start < at for opcode, _, start in pickletools.genops(real))
    key = b")\x94" + b"".join(step(slots + level) for level in range(count))
    content = real[:at] + key + real[at + 6 :]
    if with_crc:
        content += b"fast-ckpt crc32" + struct.pack("<I", zlib.crc32(content))
    assert limit in refusal(reader, content)


def test_a_load_does_not_pay_for_the_full_check_of_real_metadata():
    def add_chunks(metadata, entry, place):
        metadata.planner_data = {}
        for n in range(50_000):  # enough for frames to end at every point of a chunk
            where = MetadataIndex("w", [n, n * n], n)
            metadata.storage_data[where] = dataclasses.replace(place, offset=n << 20)
            metadata.planner_data[f"w{n}"] = ("model", f"layer{n}", n, "w", "step")[: 1 + n % 5]

    assert all(map(is_usual, [*samples.METADATA, samples.metadata_with(add_chunks)]))


@both_metadata_readers
def test_a_frame_hides_nothing_from_the_check(refusal, reader):
    # The frame ends inside a number. An unpickler that drops its three bytes there takes the next opcode for
    # the number, and then runs the text that follows.
    frame = b"\x95" + struct.pack("<Q", 4) + b"J000"
    text = as_key(b")q\x00" + b"0(h\x00h\x00h\x00h\x00tq\x00" * 18)[2:]
    content = b"\x80\x04" + frame + b"0N\x8c" + bytes([len(text)]) + text + b"."
    assert "storage_data" in refusal(reader, content)


@both_metadata_readers
@pytest.mark.parametrize(
    "value",
    [
        b"]" * 300_000 + b"a" * 299_999,
        b"}N" * 200_000 + b"N" + b"s" * 200_000,
        b"cpathlib\nPath\nq\x000" + b"h\x00)\x81}\x8c\x01a" * 100_000 + b"N" + b"sb" * 100_000,
        b"cpathlib\nPath\nq\x00}q\x01("
        + b"".join(b"\x8c\x05%05dN" % n for n in range(20_000))
        + b"u"
        + b"h\x00)\x81h\x01b" * 20_000,
    ],
    ids=["deep lists", "deep dicts", "deep objects", "one large state for many objects"],
)
def test_what_is_never_hashed_or_copied_does_no_harm(refusal, reader, value):
    assert "storage_data" in refusal(reader, b"\x80\x04" + value + b".")


def share_one_chunk_list(metadata, entry, place):
    entry.chunks = entry.chunks[:1] * 50_000
    for key in map(str, range(5000)):
        metadata.state_dict_metadata[key] = entry
        metadata.storage_data[MetadataIndex(key, entry.chunks[0].offsets)] = place


def add_offsets_that_hash_alike(metadata, entry, place):
    class Place(MetadataIndex):
        __hash__ = object.__hash__  # or this test would stall itself

        def __reduce__(self):
            return MetadataIndex, (), vars(self)

    for offsets in itertools.product(range(0, 4 * ALIKE, ALIKE), repeat=8):
        metadata.storage_data[Place("w", offsets)] = place


def setting(name, value):
    return lambda _, entry, place: setattr(entry if name == "size" else place, name, value)


CHANGES = {
    "one chunk list for many keys": (share_one_chunk_list, "shards for its size"),
    "offsets that hash alike": (add_offsets_that_hash_alike, "equal hashes"),
    "doubled list as an offset": (setting("offset", doubled(list)), "offset <list>"),
    "huge offset": (setting("offset", 1 << 2000), "offset <int>"),
    "huge name": (setting("relative_path", "n" * 10**6), "limit of 4096 characters"),
    "name that is no text": (setting("relative_path", "\ud800"), "no file can have"),
    "many dimensions": (setting("size", (1 << 62,) * 100_000), "limit of 64 dimensions"),
    "huge shape": (setting("size", (1 << 62, 1 << 62)), "2^63 elements"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_absurd_contents_of_metadata_are_refused(refusal, name):
    change, limit = CHANGES[name]
    assert limit in refusal(readers.resumed_metadata, samples.metadata_with(change))


def test_overlong_metadata_is_refused(monkeypatch):
    monkeypatch.setattr(index, "MAX_METADATA_BYTES", 1000)
    with pytest.raises(DamagedCheckpointError, match="exceeds the limit"):
        readers.resumed_metadata(samples.METADATA[0])


@pytest.mark.parametrize("protocol", range(2, 6))
def test_metadata_of_any_protocol_is_read(protocol):
    def add_planner_data(metadata, *_):
        metadata.planner_data = {("a", 1): [1.5, 1 << 70, b"x", {1, 2}, frozenset("ab"), "long" * 1000]}

    content = samples.metadata_with(add_planner_data, protocol)
    assert readers.resumed_metadata(content) == readers.verified_metadata(samples.METADATA[-1])


RECIPES = {
    "deep key": (as_key(DEEP), "limit of 64 KiB"),
    "less deep key": (as_key(DEEP[:16_000]), "limit of 100 levels"),
    "doubled key": (as_key(DOUBLED), "limit of 1,000,000 values"),
    "doubled list as a function": (pickle.dumps(doubled(list), 2)[:-1] + b")R.", "not callable"),
    "huge bytearray": (b"\x80\x02c__builtin__\nbytearray\n" + number(1 << 34) + b"\x85R.", "bytearray"),
    "one large key, often": (
        b"\x80\x02ccollections\nOrderedDict\n]("
        + DOUBLED[:91]
        + b"N\x86q\x01"
        + b"h\x01" * 8000
        + b"e\x85R.",
        "takes 0 positional arguments",
    ),
}


@pytest.mark.parametrize("reader", [readers.shard, readers.state_tracker], ids=["shard", "tracker"])
@pytest.mark.parametrize("name", RECIPES)
def test_an_absurd_pickle_is_refused_in_a_zip(refusal, reader, name):
    recipe, limit = RECIPES[name]
    assert limit in refusal(reader, with_recipe(samples.TRAIN_STATE, recipe))


def test_a_pickle_before_the_zip_is_not_loaded(refusal):
    assert "another pickle" in refusal(
        readers.shard, as_key(DOUBLED) + with_recipe(samples.SHARDS[1], readers.recipe_of(samples.SHARDS[1]))
    )


def test_a_huge_zip_directory_is_refused(refusal):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a", b"")
    start = file.getvalue().index(b"PK\x01\x02")
    head, directory = file.getvalue()[:start], file.getvalue()[start:-22] * 3_000_000
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, len(directory), start, 0)
    assert "limit of 32 MiB" in refusal(readers.shard, head + directory + end)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.eye(3).t()[1:],
        torch.eye(3).to_sparse(),
        torch.nn.Parameter(torch.eye(3)),
        (torch.eye(3) * 1j).conj(),
    ],
    ids=["view", "sparse", "parameter", "conjugate"],
)
def test_an_unusual_tensor_still_loads(tensor):
    assert readers.shard(saved(tensor)).to_dense().equal(tensor.to_dense())


def test_a_tensor_keeps_its_plain_attributes():
    tensor = torch.ones(2)
    tensor.notes = [b"\xff", bytearray(b"a"), {1, "b"}, collections.Counter("aab")]
    assert readers.shard(saved(tensor)).notes == tensor.notes


def test_a_long_name_in_a_shard_is_refused(refusal):
    recipe = b"\x80\x02c" + b"m" * 60_000 + b"\nname\n."
    assert "limit of 500 characters" in refusal(readers.shard, with_recipe(samples.SHARDS[0], recipe))


@pytest.mark.parametrize(
    "step",
    [7, 7.0, torch.tensor(7), torch.tensor([7.0]), torch.arange(9)[7], torch.tensor(7, dtype=torch.uint32)],
)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_train_state_is_read_however_its_step_is_stored(kind, step):
    state = kind(other=torch.ones(3), step=step, shape=torch.Size([1]))
    assert readers.state_tracker(saved(state)) == Position(7)
    assert readers.state_tracker(saved(state | {"release": torch.tensor(True)})) == Position(7, True)


@pytest.mark.parametrize(
    ("reader", "content", "limit"),
    [
        (readers.text_tracker, b"9" * 4000, "limit of 2^63"),
        (readers.text_tracker, b"9" + b" " * (1 << 20), "limit of 1 MiB"),
        (readers.state_tracker, saved({"step": 1 << 1000}), "limit of 2^63"),
        (readers.state_tracker, saved({"step": torch.ones(1).expand(1 << 40)}), "not one number"),
    ],
    ids=["long number", "long file", "huge step", "huge tensor"],
)
def test_an_absurd_tracker_is_refused(refusal, reader, content, limit):
    assert limit in refusal(reader, content)
