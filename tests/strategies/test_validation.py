"""The short cut through validation accepts nothing that Megatron refuses."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor

from megatron_plugin import FastLoadStrategy, save_and_time
from megatron_plugin.strategies import compat
from megatron_plugin.strategies.load import load_checked
from megatron_plugin.strategies.validation import plainly_covered, rows_of
from tests.support.sharded import model, whole

pytestmark = pytest.mark.usefixtures("one_rank")


def grid(rows, columns, stacked, shape=(2, 3), dtype=torch.float32):
    data = torch.ones(shape, dtype=dtype)
    return [
        ShardedTensor.from_rank_offsets("t", data, (0, r, rows), (1, c, columns), prepend_axis_num=stacked)
        for r, c in itertools.product(range(rows), range(columns))
    ]


@st.composite
def shard_lists(draw):
    layout = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.integers(0, 1))
    shards = grid(*layout) + [ShardedObject("o", 1, (2,), (n,)) for n in range(2)]
    strangers = grid(*layout, shape=(2, 4)) + grid(*layout, dtype=torch.half) + grid(6, 1, 0, shape=(1, 3))
    changes = draw(st.lists(st.sampled_from(["drop", "repeat", "replica", "stranger", "rename"]), max_size=2))
    for change in changes:
        shard = shards.pop(draw(st.integers(0, len(shards) - 1)))
        shards += {
            "drop": [],
            "repeat": [shard, shard],
            "replica": [shard, dataclasses.replace(shard, replica_id=(0, 1))],
            "stranger": [draw(st.sampled_from(strangers))],
            "rename": [dataclasses.replace(shard, key="other")],
        }[change]
    return shards


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(shard_lists())
def test_it_gives_megatrons_verdict(shards):
    try:
        compat.validate(shards, None)
        accepted = True
    except (compat.CheckpointingException, AssertionError, AttributeError):
        accepted = False
    assert plainly_covered(rows_of(shards)) == accepted


def test_a_load_is_validated_unless_that_is_turned_off(tmp_path):
    save_and_time(whole(model(1)), tmp_path, step=1)

    def half():
        return {"big": ShardedTensor.from_rank_offsets("big", torch.zeros(120, 120), (0, 0, 2))}

    with pytest.raises(compat.CheckpointingException, match="Invalid access pattern"):
        load_checked(half(), tmp_path, FastLoadStrategy())
    loaded = load_checked(half(), tmp_path, FastLoadStrategy(), validate_access_integrity=False)
    assert loaded["big"].equal(model(1)["big"][:120])
