"""Whenever a two-rank save is cut off, the newest committed checkpoint loads whole with stock."""

import itertools
import random
import shutil
import time

import pytest
import torch.distributed as dist

from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER
from megatron_plugin.runs.catalog import Catalog
from megatron_plugin.runs.choice import FALLBACK_OFF, ResumeRequest, choose
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.stores.posix import PosixStore
from tests.support.crash import Disk, read_journal, recording
from tests.support.ranks import Ranks, on_ranks
from tests.support.sharded import load, model, whole
from tests.support.tensors import assert_same_bits
from tests.support.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_rank")


def resumed_version(run):
    """What stock would load: fallback is off, so the trackers themselves must name a whole checkpoint."""
    choices = [
        choose(
            Catalog(PosixStore(run), MegatronNaming(trackers)), ResumeRequest(no_fallback=FALLBACK_OFF), {}
        )
        for trackers in ((TEXT_TRACKER,), (STATE_TRACKER, TEXT_TRACKER))
    ]
    versions = []
    for path in {choice.path for choice in choices}:
        if not path:
            versions.append(0)
            continue
        loaded = load(whole(model(99, rows=480)), path, validate_access_integrity=False)
        versions.append(loaded.pop("version"))
        assert_same_bits(loaded, model(versions[-1], rows=480))
    return min(versions)


def record_three_saves(rank, root, journal):
    trainer = Trainer(root / "run", backend="buffered")
    with recording(str(root), journal) as mark:
        for version, iteration in ((1, 10), (2, 20), (3, 20)):  # the last replaces a checkpoint
            trainer.save(iteration, version, asynchronous=version % 2)
            if rank == 0:
                mark(version)
            dist.barrier()


def test_a_stop_after_every_file_operation(tmp_path):
    (tmp_path / "root").mkdir()
    on_ranks(record_three_saves, 2, tmp_path / "root", tmp_path / "journal")
    disk, rng, committed, stops, seen = Disk(), random.Random(5), 0, 0, set()
    journal = list(read_journal(tmp_path / "journal"))
    # Another rank may use a directory before its maker has noted it.
    for call, *details in sorted(
        journal, key=lambda entry: entry[:2] not in {("mkdir", "run"), ("mkdir", "run/iter_0000010")}
    ):
        if call == "mark":
            (committed,) = details
        else:
            disk.apply(call, *details)
        stops += 1
        ways = [
            (True, lambda: True),
            (False, lambda: False),
            (False, lambda: True),
            (False, lambda: rng.random() < 0.5),
        ]
        for keeps_data, keeps_name in ways:  # a kill, then three power losses
            disk.write_out(tmp_path / "after", keeps_data=keeps_data, keeps_name=keeps_name)
            seen.add(version := resumed_version(tmp_path / "after/run"))
            assert version in (committed, committed + 1), (call, details[:1])
            shutil.rmtree(tmp_path / "after")
    assert stops > 80 and seen == {0, 1, 2, 3}


def save_forever(rank, run, first):
    trainer = Trainer(run)
    for version in itertools.count(first):
        trainer.save(
            1 + version // 2, version, asynchronous=version % 2
        )  # every other one replaces a checkpoint
        if rank == 0:
            (run.parent / f"committed-{version}").touch()


def test_sigkill_at_seeded_moments(tmp_path):
    rng, version = random.Random(11), 0
    for _ in range(8):
        with Ranks(save_forever, 2, tmp_path / "run", version + 1) as ranks:
            deadline = time.monotonic() + 120
            while not (tmp_path / f"committed-{version + 1}").exists():
                assert all(process.is_alive() for process in ranks.processes)
                assert time.monotonic() < deadline, "no save is committed"
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
        version = resumed_version(tmp_path / "run")
        assert version >= max(int(path.name.split("-")[1]) for path in tmp_path.glob("committed-*"))
