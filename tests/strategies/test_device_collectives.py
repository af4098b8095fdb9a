"""Waiting for a collective as on NCCL, where a wait with a timeout aborts training's own communicator."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_plugin import FastCkptConfig, FastLoadStrategy, save_and_time
from megatron_plugin.dcp.reader import load_state
from megatron_plugin.distributed import pickles, ranks
from megatron_plugin.errors import SaveError
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.load import load_checked
from tests.support.ranks import on_ranks
from tests.support.sharded import model, small_blocks, split, whole
from tests.support.tensors import blank_like


class NcclWork:
    def __init__(self, work):
        self.is_completed, self._wait = work.is_completed, work.wait

    def wait(self, *timeout):
        assert not timeout and self.is_completed(), "this would abort, or hide a hang in the next CUDA call"
        return self._wait()


def as_on_nccl():
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: NcclWork(all_reduce(*args, **kwargs))
    ranks._is_on_device, ranks._GRACE_S, ranks._ROLL_CALL_S = lambda tensor: True, 0, 0.3


def one_never_comes(rank, path):
    as_on_nccl()
    strategy = small_blocks(timeout=3)
    save_and_time(split(model(1)), path, step=1, strategy=strategy)
    if rank != 1:
        time.sleep(rank)  # late, and not to be blamed
        with pytest.raises(SaveError, match=r"no answer from rank 1 \("):
            save_and_time(split(model(2)), path, step=2, strategy=strategy)


def test_a_missing_rank_is_named_and_a_late_one_is_not_and_nothing_is_aborted(tmp_path):
    on_ranks(one_never_comes, 3, tmp_path / "d")


def one_is_slow(rank):
    as_on_nccl()
    ranks._PATIENCE_S = 0.6
    with mock.patch("megatron_plugin.util.notices.logger") as logger:
        ranks.Ranks().on_each(lambda: time.sleep(2 * rank), doing="hashing")
    return str(logger.warning.call_args_list)


def test_a_step_without_a_timeout_names_the_rank_that_it_waits_for_and_goes_on():
    assert "hashing is still waiting: no answer from rank 1" in on_ranks(one_is_slow, 2)[0]


def one_dies_and_one_is_late(rank, on_device):
    if on_device:
        as_on_nccl()
    ranks._ROLL_CALL_S, ranks._LATEST_ARRIVAL_S = 0.3, 100
    together = ranks.Ranks()
    dist.barrier()
    if rank == 1:
        time.sleep(1)  # until the others have left the barrier
        os._exit(1)
    time.sleep(1.5 * rank)
    with pytest.raises(SaveError) as caught:
        together.agree(None, doing="writing", timeout=5)
    return str(caught.value)


@pytest.mark.parametrize("on_device", [False, True], ids=["gloo", "as on NCCL"])
def test_when_a_death_breaks_a_collective_at_once_a_late_rank_is_not_blamed(on_device):
    first, _, late = on_ranks(one_dies_and_one_is_late, 3, on_device, dying=[1])
    assert "no answer from rank 1 (" in first and "no answer from rank 1 (" in late


def save_and_load_in_pieces(rank, root):
    pickles._device_of, pickles.PIECE_BYTES = lambda group: torch.device("cpu"), 700
    dist.is_nccl_available = lambda: True
    sizes, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **more: (
        sizes.append(tensor.nbytes) or all_reduce(tensor, *args, **more)
    )
    pair, state = dist.new_group([1, 2]), {f"{key}{n}": t for n in range(9) for key, t in model(n).items()}
    with mock.patch.object(
        dist.distributed_c10d, "_object_to_tensor", side_effect=AssertionError("in one piece")
    ):
        saver = compat.FullyParallelSaveStrategyWrapper(small_blocks(), dist.group.WORLD)
        save_and_time(whole(state) | {"step": 5}, root / "d", step=1, strategy=saver)
        loader = FastLoadStrategy(collective=True)
        loaded = load_checked(whole(blank_like(state)), str(root / "d"), loader, strict="log_all")
        assert loaded["step"] == 5 and all(loaded[key].equal(state[key]) for key in state)
        load_state(loaded := blank_like(state), root / "d", FastCkptConfig())
        assert all(loaded[key].equal(state[key]) for key in state)
        if rank:
            two = ranks.Ranks(pair)
            assert two.from_first(rank) == 1 and two.scatter_from_first(["a", "b"]) == "ab"[rank - 1]
            assert two.gather_to_first(rank) == ([1, 2] if rank == 1 else [])
        with pytest.raises(SaveError, match=r"rank 2 .*ZeroDivisionError"):
            ranks.Ranks().on_each(lambda: 1 / (rank - 2), doing="dividing")
    assert max(sizes) == 700
    sizes.clear()
    dist.all_gather_object(scripts_own := [None] * 3, rank)
    assert scripts_own == [0, 1, 2] and not sizes


def test_our_pickles_megatrons_and_dcps_travel_in_pieces_and_a_scripts_own_as_before(tmp_path):
    on_ranks(save_and_load_in_pieces, 3, tmp_path)
