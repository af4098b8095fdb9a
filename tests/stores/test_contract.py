"""What every kind of store promises."""

import multiprocessing
import os
import signal

import pytest

from megatron_plugin.errors import DamagedCheckpointError, SaveError
from megatron_plugin.format.layout import PAGE
from megatron_plugin.stores import store_at
from megatron_plugin.stores.objects import lease


@pytest.fixture(
    params=[
        "posix",
        pytest.param("s3", marks=pytest.mark.cloud),
        pytest.param("azure", marks=pytest.mark.azurite),
    ]
)
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 2.0)
    homes = {
        "s3": lambda: request.getfixturevalue("bucket").url,
        "azure": lambda: request.getfixturevalue("container"),
    }
    home = homes[request.param]() if request.param in homes else tmp_path
    store = store_at(f"{home}/a run+é", timeout=20)
    store.make()
    return store


def put(store, name, content):
    store.make()
    output = store.create(name, len(content), store.target("buffered"))
    for offset in range(0, len(content), PAGE):
        output.write(content[offset : offset + PAGE], offset)
    output.finish()


def staged(store, version, data_files=None):
    put(store, name := f"{version}.distcp", bytes([version]) * PAGE)
    contents = {".metadata": bytes([version]), "common.pt": bytes([version]), "integrity.json": None}
    commit = store.commit(contents, data_files or [name], [name])
    commit.stage()
    return commit


def contents(store):
    return {name: store.read(name, 1)[0] for name in store.entries() or ()}


def test_what_was_written_is_listed_and_read(run):
    put(run.child("a"), "data", content := os.urandom(3 * PAGE))
    assert run.entries()["a"].is_directory and run.child("a").size("data") == len(content)
    assert (run.read("a/data", 5), run.read("a/data", 5, tail=True)) == (content[:5], content[-5:])
    file = run.open("a/data")
    assert file.read(PAGE - 1, 9) == content[PAGE - 1 : PAGE + 8]
    with pytest.raises(DamagedCheckpointError, match="truncated"):
        file.read(3 * PAGE - 1, 2)
    file.close()


def test_a_file_of_many_parts_whose_writer_reuses_its_buffer(run):
    blocks, buffer = [os.urandom(3 << 20) for _ in range(6)], bytearray(3 << 20)
    output = run.create("large", 18 << 20, run.target("buffered"))
    for number, block in enumerate(blocks):
        buffer[:] = block
        output.write(memoryview(buffer), number * len(block))
    output.finish()
    assert run.read("large", 1 << 30) == b"".join(blocks)


def test_small_files_are_empty_appended_to_and_renamed(run):
    run.write("empty", b"")
    assert run.read("empty", 9) == run.read("empty", 9, tail=True) == b""
    for line in (b"a", b"b"):
        run.append("log", line)
    run.rename("log", "empty")
    assert list(run.entries()) == ["empty"] and run.read("empty", 9) == b"ab"


def test_what_is_missing_is_damage_and_no_name_leaves_the_store(run):
    assert run.child("nothing").entries() is None and not run.exists("nothing")
    for name in ("nothing", "../run", "/etc/hostname"):
        with pytest.raises(DamagedCheckpointError):
            run.read(name, 1)


def test_a_commit_replaces_the_checkpoint_and_all_that_belonged_to_it(run):
    staged(run, 1).publish()
    run.write("integrity.json", b"\x01")
    commit = staged(run, 2)
    assert run.read(".metadata", 1) == run.read("common.pt", 1) == b"\x01"
    commit.publish()
    assert contents(run) == {".metadata": 2, "common.pt": 2, "2.distcp": 2}


def test_of_two_rival_commits_the_later_fails_and_harms_nothing(run):
    first, second = staged(run, 1), staged(run, 2)
    second.publish()
    with pytest.raises(SaveError, match="another job"):
        first.publish()
    assert contents(run) == {".metadata": 2, "common.pt": 2, "2.distcp": 2}


def test_a_commit_needs_every_ranks_files(run):
    put(run, "1.distcp", b"\x01")
    patient, run.timeout = run.timeout, 0.4
    commit = run.commit({".metadata": b"\x01"}, ["1.distcp", "theirs.distcp"], ["1.distcp"])
    run.timeout = patient
    commit.stage()
    with pytest.raises(SaveError, match="theirs"):
        commit.publish()
    assert contents(run) == {}


def test_a_retired_checkpoint_is_gone_at_once_and_its_space_later(run):
    staged(run.child("a"), 1).publish()
    run.retire("a")
    assert not run.exists("a/.metadata")
    assert run.reclaim() == [] and not run.entries()


def hold_the_lock(path, held, variables):
    os.environ.update(variables)
    lease.LEASE_S = 0.5
    with store_at(path).locked():
        held.set()
        signal.pause()


def test_the_lock_keeps_others_out_until_its_holder_is_killed(run):
    context = multiprocessing.get_context("forkserver")
    holder = context.Process(
        target=hold_the_lock, args=(run.path, held := context.Event(), dict(os.environ)), daemon=True
    )
    holder.start()
    try:
        assert held.wait(120)
        with pytest.raises(OSError, match="timeout"), store_at(run.path, 0.2).locked():
            pass
    finally:
        holder.kill()
    with store_at(run.path + "/.", 20).locked():
        run.write("note", b"in")
    assert run.read("note", 9) == b"in"
