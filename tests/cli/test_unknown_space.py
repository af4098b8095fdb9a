"""`bench` and `tune` on a filesystem that reports a size of 0, as a CephFS can."""

import os

import pytest

from megatron_plugin.cli import main
from megatron_plugin.cli.tune.trials import StorageTrials


@pytest.fixture(autouse=True)
def _no_size(monkeypatch):
    sizeless = os.statvfs("/proc")
    assert sizeless.f_blocks == 0
    monkeypatch.setattr(os, "statvfs", lambda path: sizeless)


def test_bench_runs(tmp_path):
    state = ["--states", "none", "--size", "1 MB", "--shards", "2"]
    assert main(["bench", str(tmp_path), *state, "--repeats", "1", "--parts", "file"]) == 0


def test_tune_sizes_its_trials_by_time_alone(tmp_path, monkeypatch):
    trials = StorageTrials(str(tmp_path), [None], deadline=float("inf"))
    monkeypatch.setattr(trials, "measure", lambda settings: 1.0)
    smallest = trials.nbytes
    trials.calibrate()
    assert trials.nbytes > smallest
