"""The search runs against models of storage with a clock of their own, and the command against real files."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from megatron_plugin import FastCkptConfig
from megatron_plugin.cli import main, tune
from megatron_plugin.cli.tune.search import DEFAULT, Outcome, OutOfTime, Settings, search
from megatron_plugin.cli.tune.trials import StorageTrials, storage_trials
from megatron_plugin.stores import filesystems

MIB = 1 << 20
AUTOMATIC = Settings("direct", 8, 4 * MIB, 1)


class Model:
    nbytes = 1024 * MIB

    def __init__(self, cost, seed, noise=0.1, seconds=120.0):
        self.cost, self.random, self.noise, self.left = cost, random.Random(seed), noise, seconds

    def resolve(self, settings):
        return Settings(*(given or automatic for given, automatic in zip(settings, AUTOMATIC, strict=True)))

    def measure(self, settings):
        seconds = self.cost(self.resolve(settings)) * self.random.lognormvariate(0, self.noise)
        self.left -= seconds
        if self.left < 0:
            raise OutOfTime
        return seconds

    def seconds_left(self):
        return self.left


def best(model):
    return model.resolve(search(model, ["buffered", "direct"]).best)


@pytest.mark.parametrize(
    "cost",
    [
        lambda s: 0.2 + 32 * MIB / (s.writers * s.block_size),
        lambda s: 0.3 if s.backend == "buffered" else 1.0,
        lambda s: 0.3 + 0.7 / s.files_per_rank,
        lambda s: 0.1 + s.writers / 8,
    ],
    ids=["latency", "slow-direct", "one-target-per-file", "contention"],
)
def test_the_search_finds_a_real_gain_within_the_memory_bound(cost):
    for seed in range(20):
        found = best(Model(cost, seed))
        assert cost(AUTOMATIC) / cost(found) >= 2 and found.writers * found.block_size <= 256 * MIB


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_noise_alone_rarely_moves_the_default_and_never_to_something_worse(noise):
    assert sum(best(Model(lambda s: 1.0, seed, noise)) != AUTOMATIC for seed in range(100)) <= 2
    assert {best(Model(lambda s: 1.0 if s == AUTOMATIC else 1.15, seed, noise)) for seed in range(100)} == {
        AUTOMATIC
    }


def test_no_queue_is_tried_that_is_deeper_than_a_trial_can_show():
    model = Model(lambda s: 0.2 + 32 * MIB / (s.writers * s.block_size), seed=0)
    model.nbytes = 72 * MIB
    tried = map(model.resolve, search(model, ["direct"]).timings)
    assert max(settings.writers * settings.block_size for settings in tried) == 128 * MIB


def test_a_gain_that_there_is_no_time_to_confirm_is_not_taken():
    outcome = search(Model(lambda s: 0.5 + s.writers / 8, seed=0, seconds=10), ["direct"])
    assert outcome.challenger != DEFAULT and outcome.best == DEFAULT and not outcome.searched_all


@pytest.fixture
def storage(tmp_path):
    (directory := tmp_path / "storage").mkdir()
    yield directory
    assert not list(directory.iterdir()) and not multiprocessing.active_children()


def before_each_block(monkeypatch, action):
    """The ranks inherit this through their fork."""
    pwrite = os.pwrite

    def patched(fd, content, offset):
        if len(content) >= MIB // 2:
            action()
        return pwrite(fd, content, offset)

    monkeypatch.setattr(os, "pwrite", patched)


@pytest.mark.parametrize("writers", [1, 4])
def test_trials_feel_each_writes_latency_and_overlap_as_many_as_set(storage, monkeypatch, writers):
    together = multiprocessing.Barrier(2 * writers)

    def slow():
        together.wait(60)  # opens only when every writer of both ranks is inside a write
        time.sleep(0.03)

    before_each_block(monkeypatch, slow)
    with storage_trials(str(storage), 2, time.monotonic() + 300) as trials:
        # Eight blocks, one per file.
        assert trials.measure(Settings("buffered", writers, 8 * MIB, 8)) >= 8 / writers * 0.03


@pytest.mark.parametrize("name", ["tuned.yaml", "tuned.json"])
def test_the_command_writes_what_the_search_chose_as_a_config_file(
    storage, tmp_path, monkeypatch, capsys, name
):
    def two_real_trials(trials, backends):
        chosen = Settings(backends[0], 16, 2 * MIB, None)
        timings = {settings: [trials.measure(settings)] for settings in (DEFAULT, chosen)}
        return Outcome(chosen, timings, [(2.0, 1.0)] * 5, searched_all=True)

    monkeypatch.setattr(tune, "search", two_real_trials)
    monkeypatch.setattr(StorageTrials, "calibrate", lambda self: None)
    assert (
        main(["tune", str(storage), "--seconds", "5min", "--ranks", "2", "--output", str(tmp_path / name)])
        == 0
    )
    assert "Chose backend=buffered, writers=16, block_size=2MiB: 2.00x" in capsys.readouterr().out
    expected = FastCkptConfig(backend="buffered", writers=16, block_size="2m")
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(tmp_path / name))
    assert FastCkptConfig() == expected


def test_a_whole_run_on_this_disk_gives_a_usable_file(storage, tmp_path, monkeypatch, capsys):
    assert main(["tune", str(storage), "--seconds", "10", "--output", str(tmp_path / "tuned.yaml")]) == 0
    out = capsys.readouterr().out
    automatic = FastCkptConfig()
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(tmp_path / "tuned.yaml"))
    assert (FastCkptConfig() == automatic) == ("Keeping the default" in out) and "GB/s" in out


def test_unknown_filesystems_are_never_written_out_of_order(storage, monkeypatch):
    monkeypatch.setattr(filesystems, "filesystem_of", lambda directory: "fuse.s3fs")
    with storage_trials(str(storage), 1, time.monotonic() + 60) as trials:
        assert trials.backends() == ["buffered"]


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("fault", "seconds", "cause"),
    [
        (threading.Event().wait, "0.5", "too short to compare"),
        (no_space, "300", "a trial failed on rank 0: ENOSPC"),
        (lambda: os._exit(1), "300", "a writing process died"),
    ],
    ids=["hang", "full", "death"],
)
def test_failing_storage_ends_it_with_the_cause(
    storage, tmp_path, monkeypatch, capsys, fault, seconds, cause
):
    before_each_block(monkeypatch, fault)
    assert main(["tune", str(storage), "--seconds", seconds, "--output", str(tmp_path / "tuned.yaml")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "tuned.yaml").exists()


def test_bad_paths_stop_it_before_it_measures(storage, tmp_path, capsys):
    assert main(["tune", str(tmp_path / "gone"), "--output", str(tmp_path / "tuned.yaml")]) == 2
    assert "ENOENT" in capsys.readouterr().err
    for output in (tmp_path, tmp_path / "gone" / "tuned.yaml"):
        assert main(["tune", str(storage), "--output", str(output)]) == 2
        assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_file_and_no_process(storage, tmp_path, number):
    command = [sys.executable, "-m", "megatron_plugin.cli", "tune", storage, "--ranks=2", "--seconds=300"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as child:
        while not any("0_0" in names for _, _, names in os.walk(storage)):
            assert child.poll() is None
            time.sleep(0.002)
        os.killpg(child.pid, number)  # its own group, as a terminal does
        assert (child.stderr.read(), child.wait(60)) == (b"", 130)  # the pipe closes with the last rank
    assert list(tmp_path.iterdir()) == [storage]


@pytest.mark.cloud
def test_in_a_bucket_it_tries_settings_and_leaves_only_what_was_there(bucket, tmp_path, monkeypatch, capsys):
    def two_real_trials(trials, backends):
        chosen = Settings(None, 2, None, 2)
        timings = {settings: [trials.measure(settings)] for settings in (DEFAULT, chosen)}
        assert backends == [] and bucket.listing() == ["run/theirs"]
        return Outcome(chosen, timings, [(2.0, 1.0)] * 5, searched_all=True)

    bucket.put("run/theirs", b"kept")
    monkeypatch.setattr(tune, "search", two_real_trials)
    monkeypatch.setattr(StorageTrials, "calibrate", lambda self: None)
    options = ["--seconds", "5min", "--output", str(tmp_path / "tuned.yaml")]
    assert main(["tune", f"{bucket.url}/run", *options]) == 0
    out = capsys.readouterr().out
    assert "Chose writers=2, files_per_rank=2" in out and "object" in out
    assert (bucket.listing(), bucket.uploads()) == (["run/theirs"], [])
    assert main(["tune", f"{bucket.url}-gone", *options]) == 2
    assert "no such bucket" in capsys.readouterr().err
