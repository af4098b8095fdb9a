"""The short cut through validation accepts nothing that Megatron refuses."""

import dataclasses
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties

from megatron_plugin import FastLoadStrategy, save_and_time
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.load import load_checked
from megatron_plugin.mcore.metadata import describe_checkpoint, write_item
from megatron_plugin.mcore.plan import share_of
from megatron_plugin.mcore.shards import Shards
from megatron_plugin.mcore.validation import plainly_covered, rows_of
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


@st.composite
def rows_of_ranks(draw):
    """An uneven grid, of which a few shards may be dropped, repeated, moved or resized."""
    cuts = [sorted({0, 6, *draw(st.sets(st.integers(1, 5), max_size=2))}) for _ in range(2)]
    cells = itertools.product(*map(itertools.pairwise, cuts))
    boxes = [((r, c), (r_end - r, c_end - c)) for (r, r_end), (c, c_end) in cells]
    point = st.tuples(st.integers(0, 6), st.integers(0, 6))
    for _ in range(draw(st.integers(0, 2))):
        corner, sizes = box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        changed = [[box, box], [(draw(point), sizes)], [(corner, draw(point))], [box, (corner, (0, 0))]]
        boxes += draw(st.sampled_from(changed + [[]] * bool(boxes)))
    rows, ranks = [("t", torch.half, (6, 6), *box) for box in boxes], draw(st.integers(1, 2))
    return [rows[rank::ranks] for rank in range(ranks)]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(rows_of_ranks())
def test_the_short_cut_through_planning_gives_megatrons_metadata(ranks):
    nothing = share_of(Shards())[2]
    items = [[write_item(row, TensorProperties) for row in rows] for rows in ranks]
    gathered = [(nothing._replace(rows=rows), [(0, n, 1) for n in range(len(rows))]) for rows in ranks]
    try:
        expected = compat.global_metadata([compat.with_items(nothing.empty_plan, some) for some in items])
    except ValueError:
        with pytest.raises(ValueError, match="Failed to validate"):
            describe_checkpoint(gathered)
        return
    ours = pickle.loads(describe_checkpoint(gathered)[1].content(StorageMeta()))
    assert ours.state_dict_metadata == expected.state_dict_metadata
    assert set(ours.storage_data) == {item.index for some in items for item in some}


def test_a_first_save_gives_megatrons_planner_no_plain_tensor(tmp_path, monkeypatch):
    planned, plan = [], compat.global_metadata
    monkeypatch.setattr(compat, "global_metadata", lambda plans: planned.extend(plans) or plan(plans))
    save_and_time({"grid": grid(3, 2, 0), **whole(model(1))}, tmp_path, step=1)
    assert planned and not any(item.tensor_data for plan in planned for item in plan.items)


@pytest.mark.parametrize("loader", [load_checked, compat.stock_load])
def test_a_load_is_validated_unless_that_is_turned_off(tmp_path, loader):
    save_and_time(whole(model(1)), tmp_path, step=1)

    def half():
        return {"big": ShardedTensor.from_rank_offsets("big", torch.zeros(120, 120), (0, 0, 2))}

    with pytest.raises(compat.CheckpointingException, match="Invalid access pattern"):
        loader(half(), tmp_path, FastLoadStrategy())
    loaded = loader(half(), tmp_path, FastLoadStrategy(), validate_access_integrity=False)
    assert loaded["big"].equal(model(1)["big"][:120])


def test_megatrons_load_takes_its_slow_steps_only_for_other_strategies(tmp_path, monkeypatch):
    save_and_time({**whole(model(1)), "step": 7}, tmp_path, step=1)
    steps = []

    def count(owner, name):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: steps.append(name) or step(*args, **kwargs))

    count(torch.distributed, "all_gather_object")
    count(torch.distributed.checkpoint.FileSystemReader, "read_metadata")
    ours = compat.stock_load(whole(model(2)), tmp_path, FastLoadStrategy())
    assert not steps
    stocks = compat.stock_load(whole(model(2)), tmp_path, compat.StockLoadStrategy())
    assert set(steps) == {"all_gather_object", "read_metadata"}
    assert ours.keys() == stocks.keys() and ours["step"] == 7 and ours["big"].equal(stocks["big"])


def test_megatrons_load_still_reports_missing_keys(tmp_path):
    save_and_time(whole(model(1)), tmp_path, step=1)
    for strict, missing in (("return_all", set(model(1)) - {"big"}), ("return_unexpected", set())):
        state = whole({"big": model(2)["big"], "new": torch.ones(1)})
        assert compat.stock_load(state, tmp_path, FastLoadStrategy(), strict=strict)[1:] == (missing, {"new"})
