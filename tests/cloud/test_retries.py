"""A request is repeated where the service's own client would repeat it, until the timeout."""

import re
import threading
import time

import pytest

from megatron_plugin import FastCkptConfig, FastLoadStrategy, FastSaveStrategy, save_and_time
from megatron_plugin.errors import LoadError
from megatron_plugin.stores import store_at
from megatron_plugin.stores.objects import parts, retries
from megatron_plugin.timing.reporter import reporter
from tests.support.nodes import free_port
from tests.support.sharded import load_like, model, whole
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.cloud

LARGE = 48_000  # rows, which make 23 MB
SLOW_DOWN, REQUEST_TIMEOUT = (503, "SlowDown"), (400, "RequestTimeout")


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_S", 0.03)


def save(url, state, **settings):
    config = FastCkptConfig(log_file="/dev/null", **settings)
    save_and_time(whole(state), url, step=1, strategy=FastSaveStrategy(config))
    reporter.flush()


def assert_holds(bucket, prefix, state, directory):
    assert_same_bits(load_like(state, bucket.download(prefix, directory)), state)
    assert not bucket.uploads()


def test_a_throttle_that_outlasts_the_clients_own_retries_is_waited_out(
    bucket, proxy, one_rank, tmp_path, short_pauses
):
    kinds = {
        "start": lambda r: r.method == "POST" and "uploads" in r.path and ".distcp" in r.path,
        "part": lambda r: r.is_part and ".distcp" in r.path,
        "commit": lambda r: r.method == "PUT" and r.path.endswith("/.metadata"),
        "read": lambda r: r.method == "GET" and ".distcp" in r.path and "range" in r.headers,
    }
    refusals, throttled = dict.fromkeys(kinds, 0), {}

    def throttle(request):
        for kind, matches in kinds.items():
            if matches(request) and throttled.setdefault(kind, request.path) == request.path:
                refusals[kind] += 1
                return refusals[kind] <= 23 and SLOW_DOWN

    proxy.fault = throttle
    save(url := f"{bucket.url}/1", state := model(1, LARGE))
    assert_same_bits(load_like(state, url, FastLoadStrategy()), state)
    assert min(refusals.values()) > 23
    assert_holds(bucket, "1", state, tmp_path)


def test_a_lasting_throttle_ends_near_the_timeout_with_the_servers_answer(bucket, proxy):
    (store := store_at(bucket.url, 60)).write("note", b"here")
    store.bucket.retries = retries.Retries(8)
    proxy.fault, began = lambda request: (429, "TooManyRequests"), time.monotonic()
    with pytest.raises(LoadError, match="HTTP 429"):
        store.read("note", 9)
    assert time.monotonic() - began > 6


def test_a_request_timeout_on_any_request_but_a_part_is_sent_again(bucket, proxy, one_rank, tmp_path):
    seen = set()

    def once(request):
        # The answer to a HEAD has no body, and so no code.
        if (
            request.method != "HEAD"
            and "probe" not in request.path
            and (request.method, request.path) not in seen
        ):
            return seen.add((request.method, request.path)) or REQUEST_TIMEOUT

    proxy.fault = once
    for version in (1, 2):
        save(f"{bucket.url}/1", model(version))
    assert_holds(bucket, "1", model(2), tmp_path)


@pytest.mark.parametrize(
    ("part", "checksums"), [(1, False), (3, True)], ids=["the first", "the last, with checksums"]
)
def test_a_part_that_times_out_is_sent_again_though_its_blocks_are_in_demand(
    bucket, proxy, one_rank, tmp_path, monkeypatch, part, checksums
):
    monkeypatch.setattr(parts, "_SLOW_S", 0.2)
    if checksums:
        monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "sha256")
    failed, starts = [], []

    def time_out_once(request):
        if ".distcp?uploads" in request.path:
            starts.append(request)
        if ".distcp" in request.path and f"partNumber={part}" in request.path and not failed:
            return failed.append(request) or time.sleep(0.3) or REQUEST_TIMEOUT

    proxy.fault = time_out_once
    save(f"{bucket.url}/1", state := model(1, LARGE), staging_limit="256KiB", block_size="256KiB")
    assert failed and len(starts) == 1
    assert_holds(bucket, "1", state, tmp_path)


def test_parts_that_fail_at_once_are_sent_again_while_their_memory_is_spare(
    bucket, proxy, one_rank, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "_STARVED_S", 100)
    failing = {"partNumber=1", "partNumber=3"}

    def fail_once(request):
        for part in failing & set(re.split("[?&]", request.path)) if ".distcp" in request.path else ():
            return failing.remove(part) or REQUEST_TIMEOUT

    proxy.fault = fail_once
    save(f"{bucket.url}/1", state := model(1, LARGE))
    assert not failing
    assert_holds(bucket, "1", state, tmp_path)


def test_a_part_whose_memory_was_reused_fails_the_upload_and_is_never_made_up(bucket, proxy, monkeypatch):
    monkeypatch.setattr(parts, "_STARVED_S", 0)
    monkeypatch.setattr(parts, "_SLOW_S", 1000)
    store, released = store_at(bucket.url), threading.Event()
    upload = store.create("data", 9 << 20, store.target("auto"))
    proxy.fault = lambda request: request.is_part and "partNumber=1" in request.path and REQUEST_TIMEOUT
    upload.lend(memoryview(bytes(8 << 20)), released.set)
    assert released.wait(100)
    upload.write(bytes(1 << 20), 8 << 20)
    with pytest.raises(OSError, match="RequestTimeout"):
        upload.finish()
    assert not bucket.listing() and not bucket.uploads()


def test_a_part_is_signed_anew_when_a_throttle_outlasts_its_signature(
    bucket, proxy, one_rank, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "_SIGNATURE_LASTS_S", 0.5)
    monkeypatch.setattr(parts, "_SLOW_S", 0.2)
    first_signatures, starts = {}, []

    def throttle_the_first_signature(request):
        if ".distcp?uploads" in request.path:
            starts.append(request)
        if request.is_part and ".distcp" in request.path:
            signature = request.headers["Authorization"]
            part = re.search(r"partNumber=\d+", request.path)[0]
            return first_signatures.setdefault(part, signature) == signature and SLOW_DOWN

    proxy.fault = throttle_the_first_signature
    save(f"{bucket.url}/1", state := model(1, LARGE // 2))
    assert len(starts) == 1
    assert_holds(bucket, "1", state, tmp_path)


def test_no_more_parts_are_in_flight_than_asked_for(bucket, proxy):
    store, in_flight, counts = store_at(bucket.url), [], []
    upload = store.create("data", 40 << 20, store.target("auto")._replace(requests=2))

    def count(request):
        if request.is_part:
            in_flight.append(request)
            counts.append(len(in_flight))
            time.sleep(0.2)

    proxy.fault, proxy.after = count, lambda request: request.is_part and in_flight.pop()
    for offset in range(0, 40 << 20, 4 << 20):
        upload.write(bytes(4 << 20), offset)
    upload.finish()
    assert len(counts) == 5 and max(counts) <= 2


def test_an_endpoint_that_has_never_answered_is_not_waited_for(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(LoadError, match="connect"):
        store_at(bucket.url, 3000).size("any")


def test_an_empty_file_is_uploaded(bucket):
    store = store_at(bucket.url)
    for name, blocks in {"no block": [], "an empty block": [b""]}.items():
        upload = store.create(name, 0, store.target("auto"))
        for block in blocks:
            upload.write(block, 0)
        upload.finish()
        assert bucket.get(name) == b""
