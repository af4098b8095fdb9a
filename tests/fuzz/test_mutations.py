"""Seeded damage to valid inputs: each is read, or refused with our own error.

FUZZ_EXAMPLES sets the inputs per parser, and FUZZ_SEED the seed. After a crash, the input is the file `last`
in the test's directory.
"""

import collections
import json
import logging
import os
import pickletools
import random
import re
import warnings
from pathlib import Path

import pytest

from tests.fuzz import readers, samples

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "500"))
SEED = os.environ.get("FUZZ_SEED", "0")
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
BINARY = [*OPCODES, b"2\x86", b"q\x00h\x00\x86", b"\x94h\x01", b"\xff\xff\xff\x7f", bytes(8), b"\xff" * 8]
TEXT = [
    *rb'[ ] { } , : " & * &a *a !! ? | - # \ \U \ud800 \0 9 . e999 NaN null % <<: ---'.split(),
    *(b"\n", b"\r", b" ", b"\t", b"\0", b"\xff\xfe", b"\xc2\xa0"),
]
VALUES = [0, -1, 1, 1e-29, 9e29, 10**29, 1e308, float("nan"), "", "stock", "\ud800", None, True, [], {}]


def damaged(rng, content, pieces):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, kind, piece = rng.randrange(len(content) + 1), rng.randrange(6), rng.choice(pieces)
        if kind == 0:
            content[at : at + 1] = rng.randbytes(1)
        elif kind == 1:
            content[at : at + len(piece)] = piece
        elif kind == 2:
            content[at:at] = piece * rng.choice([1, 1, 2, 60, 5000])
        elif kind == 3:
            del content[at : at + rng.choice([1, 2, 8, len(content)])]
        elif kind == 4:
            content[at:at] = content[at : at + rng.randrange(40)] * rng.choice([1, 60])
        else:
            content[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])
    return bytes(content)


def damaged_pickle(rng, content):
    """Half the time by whole opcodes, which gets past the first checks."""
    if rng.randrange(2):
        return damaged(rng, content, BINARY)
    starts = [at for _, _, at in pickletools.genops(content)]
    steps = [content[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.randrange(len(steps))
        steps[at : at + rng.randrange(2)] = [rng.choice(rng.choice([steps, BINARY])) * rng.choice([1, 1, 60])]
    return b"".join(steps)


def damaged_zip(rng, content):
    if rng.randrange(2):
        return damaged(rng, content, BINARY)
    return readers.with_recipe(content, damaged_pickle(rng, readers.recipe_of(content)))


def damaged_log(rng, content):
    if rng.randrange(2):
        return damaged(rng, rng.choice([content, samples.log_line()]), TEXT)
    field = re.compile(rb'(?<=": )[^,}]+')
    return field.sub(
        lambda old: old[0] if rng.randrange(12) else json.dumps(rng.choice(VALUES)).encode(), content
    )


CASES = {
    readers.resumed_metadata: (samples.METADATA, damaged_pickle),
    readers.verified_metadata: (samples.METADATA, damaged_pickle),
    readers.shard: (samples.SHARDS, damaged_zip),
    readers.state_tracker: ([samples.TRAIN_STATE], damaged_zip),
    readers.text_tracker: ([b"1200\n", b"release", "6\r\n".encode("utf-16")], lambda *a: damaged(*a, TEXT)),
    readers.config: (samples.CONFIGS, lambda *a: damaged(*a, TEXT)),
    readers.lineage: ([samples.LINEAGE], lambda *a: damaged(*a, TEXT)),
    readers.log: ([samples.LOG], damaged_log),
}


def fuzz(reader):
    warnings.simplefilter("ignore")
    logging.disable()
    (valid, damage), rng, outcomes = CASES[reader], random.Random(SEED), collections.Counter()
    assert not any(readers.refusal(reader, content) for content in valid)
    for _ in range(EXAMPLES):
        Path("last").write_bytes(content := damage(rng, rng.choice(valid)))
        outcomes["refused" if readers.refusal(reader, content) else "read"] += 1
    return outcomes


@pytest.mark.parametrize("reader", CASES)
def test_damaged_input_is_read_or_refused(tmp_path, reader):
    outcomes = readers.capped(tmp_path, fuzz, reader)
    print(reader.__name__, dict(outcomes))
    assert outcomes["read"] and outcomes["refused"]
