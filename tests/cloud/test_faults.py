"""Kills, a faulty network, rivals and refusals, between our client and a real server."""

import collections
import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import subprocess
import sys
import threading
import time
import traceback

import pytest

from megatron_plugin import FastCkptConfig, FastCkptError, FastLoadStrategy, FastSaveStrategy, save_and_time
from megatron_plugin.errors import DamagedCheckpointError, LoadError, SaveError
from megatron_plugin.stores import store_at
from megatron_plugin.stores.objects import lease
from megatron_plugin.timing.reporter import reporter
from tests.support.buckets import SECRET_KEY
from tests.support.ranks import Ranks, on_ranks
from tests.support.sharded import load, model, split, whole
from tests.support.tensors import assert_same_bits
from tests.support.trainer import Trainer

pytestmark = pytest.mark.cloud

LARGE = 48_000  # rows, which make 23 MB


def versioned(version, rows=240):
    return {**split(model(version, rows)), "version": version}


def version_in(place, strategy=None, rows=240):
    loaded = load(whole(model(99, rows)), place, strategy)
    assert_same_bits(loaded, model(version := loaded.pop("version"), rows))
    return version


@contextlib.contextmanager
def states_after_each_request(bucket, proxy):
    """All that a kill can leave. Requests that change something take turns, so that none is missed."""
    states, turn = [], threading.Lock()

    def note(request):
        if request.changes:
            states.append({key: bucket.get(key) for key in bucket.listing() if "log.jsonl" not in key})
            turn.release()

    proxy.fault, proxy.after = lambda request: request.changes and turn.acquire() and None, note
    yield states
    reporter.flush()
    proxy.fault = proxy.after = lambda request: None


def without_locks(state):
    """One that is left only delays the next job."""
    return {key: content for key, content in state.items() if not key.endswith("lock")}


def restore(bucket, state, prefix):
    for key, content in without_locks(state).items():
        bucket.put(f"{prefix}/{key}", content)
    return f"{bucket.url}/{prefix}"


def test_a_kill_at_any_request_of_a_replacement_leaves_one_whole_checkpoint(
    bucket, proxy, one_rank, tmp_path
):
    save_and_time(versioned(1), f"{bucket.url}/step", step=1)
    reporter.flush()
    with states_after_each_request(bucket, proxy) as states:
        save_and_time(versioned(2), f"{bucket.url}/step", step=1)
    versions = []
    for number, state in enumerate(states):
        url = f"{restore(bucket, state, f'kill {number}')}/step"
        versions.append(version_in(url, FastLoadStrategy()))
        copy = bucket.download(f"kill {number}/step", tmp_path / str(number))
        if "step/common.pt" in states[-1] and not (copy / "common.pt").exists():
            with pytest.raises(Exception, match=r"common\.pt"):  # rather than a mix of two saves
                version_in(copy)
        else:
            assert version_in(copy) == versions[-1]
        save_and_time(versioned(3), url, step=1)
        assert version_in(url, FastLoadStrategy()) == 3
        assert len(bucket.listing(f"kill {number}/step/")) == len(states[-1])
    assert versions == sorted(versions) and set(versions) == {1, 2}


def test_a_kill_at_any_request_of_a_run_leaves_its_newest_step_and_the_next_save_tidies(
    bucket, proxy, one_rank
):
    (trainer := Trainer(f"{bucket.url}/run", keep=1)).save(1, 1)
    with states_after_each_request(bucket, proxy) as states:
        trainer.save(2, 2)
    states = [state for state, _ in itertools.groupby(map(without_locks, states))]
    urls, versions = [restore(bucket, state, f"kill {number}") for number, state in enumerate(states)], []
    time.sleep(1)  # only what is older than a job is its to remove
    for number, url in enumerate(urls):
        trainer = Trainer(f"{url}/run", keep=1, timeout=400 + number)  # a client of its own, as in a new job
        versions.append(trainer.resume())
        trainer.save(3, 3)
        left = {key.split("/")[2] for key in bucket.listing(f"kill {number}/run/") if key.count("/") > 2}
        # One that reached its commit but not the trackers is not of this line, and stays as on a disk.
        assert left == {"iter_0000003"} or (
            versions[-1] == 1 and "run/iter_0000002/.metadata" in states[number]
        )
        assert not [alert for alert in trainer.alerts if "Fell back" in alert.title]
    assert versions == sorted(versions) and set(versions) == {1, 2}


def save_large(rank, url, variables, settings, version=1):
    os.environ.update(variables)
    try:
        save_and_time(
            versioned(version, LARGE), url, step=1, strategy=FastSaveStrategy(FastCkptConfig(**settings))
        )
    except SaveError as error:
        return str(error)
    finally:
        reporter.flush()


@pytest.mark.parametrize("next_step", [2, 3])
def test_the_uploads_of_a_killed_job_go_with_the_next_save(bucket, proxy, one_rank, next_step):
    Trainer(f"{bucket.url}/run").save(1, 1)
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key=(others := "run/iter_0000002/a dataset"))
    stalled = threading.Event()
    proxy.fault = lambda request: (
        (stalled.set() or "stall") if request.completes_upload and "__1_" in request.path else None
    )
    with Ranks(save_large, 2, f"{bucket.url}/run/iter_0000002", bucket.variables, {}):
        assert stalled.wait(200)
    assert len(bucket.uploads()) > 1
    proxy.fault = lambda request: None
    time.sleep(2)
    trainer = Trainer(f"{bucket.url}/run", timeout=400)
    assert trainer.resume() == 1
    trainer.save(next_step, 2)
    assert bucket.uploads() == [others]
    assert [key.split("/")[1] for key in bucket.listing() if key.endswith(".distcp")] == [
        "iter_0000001",
        f"iter_000000{next_step}",
    ]


@pytest.mark.parametrize("fault", [503, "reset", "stall", "lose the reply"])
def test_every_request_may_fail_once_and_a_part_is_sent_again_as_it_was(
    bucket, proxy, one_rank, tmp_path, fault
):
    seen, parts = set(), collections.defaultdict(list)

    def fail_once(request):
        if request.is_part:
            parts[request.path].append(hashlib.sha256(request.body).digest())
        if fault == "stall" and not (request.is_part and "partNumber=1" in request.path):
            return None
        if (identity := (request.method, request.path)) not in seen:
            return seen.add(identity) or fault

    proxy.fault = fail_once
    # With so few blocks, one that was given back too early would be refilled before it is sent again.
    settings = {"timeout": 20 if fault == "stall" else 200, "staging_limit": "256KiB", "block_size": "256KiB"}
    assert save_large(0, f"{bucket.url}/1", bucket.variables, settings) is None
    assert max(map(len, parts.values())) > 1 and all(len(set(sent)) == 1 for sent in parts.values())
    assert version_in(f"{bucket.url}/1", FastLoadStrategy(), LARGE) == 1
    assert version_in(bucket.download("1", tmp_path), rows=LARGE) == 1
    assert not bucket.uploads() and bucket.get("fast_ckpt_log.jsonl").count(b'"event": "save"') == 1


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "always"])
def test_a_read_that_is_cut_off_goes_on_or_fails_and_is_never_damage(bucket, proxy, one_rank, lasts):
    save_and_time(versioned(1, LARGE), url := f"{bucket.url}/1", step=1)
    cut = set()

    def cut_large_reads(request):
        if request.method == "GET" and ".distcp" in request.path:
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            if lasts if last in cut else last - first > 1 << 20:  # a retry asks for the rest
                return cut.add(last) or "cut the body"

    proxy.fault = cut_large_reads
    strategy = FastLoadStrategy(FastCkptConfig(timeout=8))
    if lasts:
        with pytest.raises(LoadError, match="cannot read") as raised:
            version_in(url, strategy, LARGE)
        assert not isinstance(raised.value, DamagedCheckpointError)
    else:
        assert version_in(url, strategy, LARGE) == 1
    assert cut


FAILURES = {
    "a part is refused": lambda r: r.is_part and "__1_" in r.path and "partNumber=1" in r.path and 403,
    "the last part is refused": lambda r: r.is_part and "__1_" in r.path and "partNumber=2" in r.path and 403,
    "a part always gets 503": lambda r: r.is_part and "__1_" in r.path and 503,
    "the reply to an upload's start is lost": lambda r: (
        "__1_" in r.path and r.method == "POST" and "lose the reply"
    ),
    "the commit is refused": lambda r: r.method == "PUT" and r.path.endswith("/.metadata") and 403,
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_lasting_failure_is_raised_on_every_rank_and_leaves_the_old_checkpoint_alone(
    bucket, proxy, one_rank, failure
):
    save_and_time(versioned(1), url := f"{bucket.url}/run/1", step=1)
    before, proxy.fault = bucket.listing("run/1/"), FAILURES[failure]
    timeout = 200 if "refused" in failure else 20  # the others are tried again for that long
    errors = on_ranks(save_large, 2, url, bucket.variables, {"timeout": timeout}, 2)
    assert errors[0] == errors[1] and f"{url}/" in errors[0]
    assert (bucket.listing("run/1/"), bucket.uploads()) == (before, [])
    assert version_in(url, FastLoadStrategy()) == 1


@pytest.mark.parametrize("second_put", [None, 403], ids=["meets its own object", "is refused"])
def test_a_commit_whose_outcome_is_unknown_keeps_its_objects(bucket, proxy, one_rank, second_put):
    save_and_time(versioned(1), url := f"{bucket.url}/1", step=1)
    puts = []

    def lose_the_reply_and_hide_the_object(request):
        if request.path.endswith("/.metadata") and request.method == "PUT":
            puts.append(request)
            return "lose the reply" if len(puts) == 1 else second_put
        return request.path.endswith("/.metadata") and puts and 400

    proxy.fault = lose_the_reply_and_hide_the_object
    with pytest.raises(SaveError):
        save_and_time(versioned(2), url, step=1)
    proxy.fault = lambda request: None
    assert version_in(url, FastLoadStrategy()) == 2


def test_a_log_whose_object_keeps_changing_gives_up(bucket, proxy):
    proxy.fault = lambda request: request.changes and 412
    with pytest.raises(OSError, match="another job has changed it"):
        store_at(bucket.url).append("log", b"line")


LEAVING = """
import os, sys
from megatron_plugin.stores import store_at
store = store_at(sys.argv[1])
upload = store.create("data.distcp", 64 << 20, store.target("auto"))
upload.write(bytes(9 << 20), 0)
if not (child := os.fork()):
    try:
        store.exists("data.distcp")
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
sys.exit(3)
"""


def test_a_fork_is_refused_and_an_exit_leaves_no_upload(bucket):
    ended = subprocess.run([sys.executable, "-c", LEAVING, bucket.url], capture_output=True, text=True)
    assert ended.returncode == 3 and "a fork can't use a bucket" in ended.stdout
    assert not bucket.uploads() and not bucket.listing()


def test_a_missing_certificate_is_not_taken_for_damage(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", "/no/such/file")
    with pytest.raises(LoadError, match="/no/such/file"):
        store_at(bucket.url).size("any")


def test_of_jobs_that_race_for_one_directory_the_last_to_succeed_is_whole(bucket):
    def save(directory, version):
        store = store_at(f"{bucket.url}/{directory}", 60)
        store.write(name := f"{version}.distcp", bytes([version]))
        common = bytes([version]) if directory % 2 else None
        commit = store.commit(
            {".metadata": bytes([version]), "common.pt": common, "metadata.json": b"{}"}, [name], [name]
        )
        commit.stage()
        with contextlib.suppress(SaveError):
            return commit.publish() or version

    with concurrent.futures.ThreadPoolExecutor(3) as jobs:
        for directory in range(8):
            succeeded = set(jobs.map(save, [directory] * 3, [1, 2, 3]))
            (winner,) = bucket.get(f"{directory}/.metadata")
            assert winner in succeeded and bucket.get(f"{directory}/{winner}.distcp") == bytes([winner])
            assert bucket.get(f"{directory}/metadata.json") == b"{}"
            assert directory % 2 == 0 or bucket.get(f"{directory}/common.pt") == bytes([winner])


def test_a_commit_that_may_lack_other_ranks_objects_says_whether_it_does(bucket):
    store = store_at(f"{bucket.url}/1", 60)
    for theirs in (["theirs.distcp"], []):
        store.write("own.distcp", b"1")
        commit = store.commit({".metadata": bytes(len(theirs) + 1)}, ["own.distcp", *theirs], ["own.distcp"])
        commit.stage()
        assert commit.publish(may_lack_files=True) is bool(theirs)
        assert bucket.get("1/.metadata") == bytes(len(theirs) + 1)


def test_a_holder_that_has_lost_the_lock_learns_of_it(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 0.2)
    held = lease.Lease(store_at(bucket.url).bucket, "lock")
    bucket.put("lock", b"another job's")
    time.sleep(0.1)
    with pytest.raises(OSError, match="another job has taken"):
        held.confirm()
    held.close()
    assert bucket.get("lock") == b"another job's"


def test_a_server_without_conditional_writes_works_and_is_named(bucket, proxy, one_rank, caplog):
    proxy.fault = lambda r: (
        501 if r.method == "PUT" and ("If-None-Match" in r.headers or "If-Match" in r.headers) else None
    )
    strategy = FastSaveStrategy(FastCkptConfig(timeout=100))
    for version in (1, 2):
        save_and_time(versioned(version), f"{bucket.url}/1", step=1, strategy=strategy)
    assert version_in(f"{bucket.url}/1", FastLoadStrategy()) == 2 and "no conditional writes" in caplog.text
    reporter.flush()
    assert bucket.get("fast_ckpt_log.jsonl").count(b'"event": "save"') == 2


def test_reading_needs_no_permission_to_write(bucket, proxy, one_rank):
    save_and_time(versioned(1), f"{bucket.url}/1", step=1)
    reporter.flush()
    proxy.fault = lambda request: 403 if request.changes else None
    assert version_in(f"{bucket.url}/1", FastLoadStrategy()) == 1
    with pytest.raises(SaveError, match=r"cannot write there: .* lack the permission"):
        save_and_time(versioned(1), f"{bucket.url}/2", step=2, strategy=FastSaveStrategy())


def test_an_outage_is_not_taken_for_damage(bucket, proxy, one_rank):
    for step in (1, 2):
        (trainer := Trainer(f"{bucket.url}/run")).save(step, step)
    proxy.fault = lambda request: 403 if "iter_0000002/__" in request.path else None
    with pytest.raises(FastCkptError, match="HTTP 403"):
        trainer.resume()
    proxy.fault = lambda request: None
    assert trainer.resume() == 2


@pytest.mark.parametrize(
    "url", ["{bucket}/1", f"s3://me:{SECRET_KEY}@bucket/1", f"az://container/1?sv=2024&sig={SECRET_KEY}"]
)
def test_no_secret_is_raised_printed_or_logged(bucket, one_rank, monkeypatch, tmp_path, capfd, caplog, url):
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{SECRET_KEY}-token")
    strategy = FastSaveStrategy(FastCkptConfig(log_file=tmp_path / "log"))
    with pytest.raises(FastCkptError) as raised:
        save_and_time(versioned(1), url.format(bucket=bucket.url), step=1, strategy=strategy)
    reporter.flush()
    said = [
        *traceback.format_exception(raised.value),
        (tmp_path / "log").read_text(),
        *capfd.readouterr(),
        caplog.text,
    ]
    assert "failure" in said[-4] and SECRET_KEY not in "".join(said)
