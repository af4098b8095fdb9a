"""A real `PeerServer` on loopback, and clients that behave well and badly."""

import contextlib
import hmac
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_plugin.errors import LoadError
from megatron_plugin.format.wire import HEADER, MAX_FILE_BYTES, Verb, parse_frame
from megatron_plugin.stores.link import Address, Link
from megatron_plugin.stores.peer import PeerDirectory
from megatron_plugin.stores.peer_server import PeerServer

IP, SECRET, TIMEOUT_S = "127.0.0.1", b"s" * 32, 20.0
CHECKPOINT, KEPT = "iter_0000010", b"what the node had"
KEPT_NAME = f"{CHECKPOINT}/kept".encode()


def frame(verb=Verb.PUT, name=KEPT_NAME, offset=0, length=4):
    return HEADER.pack(verb, len(name), offset, length) + name


def put(directory, name, content):
    upload = directory.create(name, len(content))
    upload.write(content, 0)
    upload.finish()


def get(directory, name):
    with contextlib.closing(directory.open(name)) as file:
        return bytes(file.read(0, file.size))


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def last_words(connected, content=b""):
    """What the server still sends before it hangs up. It is a timeout if it doesn't."""
    connected.settimeout(TIMEOUT_S)
    heard = b""
    with contextlib.suppress(ConnectionError):
        if content:
            connected.sendall(content)
        while more := connected.recv(4096):
            heard += more
    return heard


class Node:
    def __init__(self, home):
        self.root = home / "root"
        self.server = PeerServer(str(self.root), IP, SECRET, TIMEOUT_S)
        self.address = Address("node-b", IP, self.server.port)
        self.directory = PeerDirectory(self.address, CHECKPOINT, SECRET, TIMEOUT_S)

    def stranger(self):
        return contextlib.closing(Link(socket.create_connection((IP, self.server.port)), TIMEOUT_S))

    def member(self):
        return contextlib.closing(self.directory.connect())


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    with contextlib.closing(node.server):
        yield node


@pytest.fixture
def unharmed(node, tmp_path, monkeypatch):
    """A node that must end the test with the same files, no crashed thread, and still serving."""
    monkeypatch.setattr(threading, "excepthook", (crashes := []).append)
    put(node.directory, "kept", KEPT)
    (tmp_path / "x").write_bytes(b"outside the root")
    before = files_in(tmp_path)
    yield node
    assert files_in(tmp_path) == before and os.listdir(node.root) == [CHECKPOINT] and not crashes
    put(node.directory, "later", b"1")
    assert get(node.directory, "kept") == KEPT


@pytest.fixture
def listener():
    with socket.create_server((IP, 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        yield listener


def directory_at(listener, timeout):
    return PeerDirectory(Address("node-b", *listener.getsockname()), CHECKPOINT, SECRET, timeout)


@pytest.mark.parametrize("size", [0, 1, (2 << 20) + 17])
def test_a_file_arrives_whole_and_private_and_any_range_comes_back(node, size):
    content, half = random.Random(size).randbytes(size), size // 2
    upload = node.directory.create(".data", size)
    upload.write(content[:half], 0)
    upload.write(memoryview(content)[half:], half)
    upload.finish()
    path = node.root / CHECKPOINT / ".data"
    assert files_in(node.root) == {path: content}
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077
    with contextlib.closing(node.directory.open(".data")) as file:
        assert file.size == size
        for offset, count in [(0, size), (half, size - half), (size // 3, half), (size, 0)]:
            assert file.read(offset, count) == content[offset : offset + count]


def test_a_missing_file_or_range_is_an_error_that_names_the_host(unharmed):
    with pytest.raises(LoadError, match=f"node-b:{CHECKPOINT}/gone"):
        unharmed.directory.open("gone")
    with contextlib.closing(unharmed.directory.open("kept")) as file:
        with pytest.raises(LoadError, match="shorter"):
            file.read_into(memoryview(bytearray(len(KEPT))), 1)
        assert file.read(0, 4) == KEPT[:4]


@pytest.mark.parametrize("verb", Verb)
def test_a_connection_that_skips_the_proof_is_dropped(unharmed, verb):
    with unharmed.stranger() as link:
        heard = last_words(link.socket, (frame(verb) + b"evil") * 4)
    assert len(heard) <= 64  # a nonce and a proof


def test_a_client_with_another_secret_is_refused(unharmed):
    with pytest.raises(PermissionError, match="node-b"):
        put(PeerDirectory(unharmed.address, CHECKPOINT, b"another", TIMEOUT_S), "kept", b"evil")


@pytest.mark.parametrize("verb", Verb)
@pytest.mark.parametrize("proof", ["wrong", "reflected", "reflected across connections", "replayed"])
def test_a_false_proof_is_dropped(unharmed, proof, verb):
    with unharmed.stranger() as link, unharmed.stranger() as second:
        nonce, second_nonce = link.receive(32), second.receive(32)
        # With these nonces, only the roles tell the server's proof from the one that it expects.
        own = nonce if proof == "reflected" else second_nonce
        link.send(own)
        second.send(nonce)
        proofs = {
            "wrong": hmac.digest(b"another", b"client" + nonce + own, "sha256"),
            "reflected": link.receive(32),
            "reflected across connections": second.receive(32),
            "replayed": hmac.digest(SECRET, b"client" + second_nonce + own, "sha256"),
        }
        assert last_words(link.socket, proofs[proof] + frame(verb) + b"evil") == b""


@pytest.mark.parametrize("verb", Verb)
@pytest.mark.parametrize(
    "name",
    [
        "",
        "../x",
        "{home}/x",
        "kept",
        "{0}/../../x",
        "{0}/..",
        "{0}/.",
        "{0}/",
        "{0}/a/b/c",
        "{0}/a/..",
        "{0}/../a",
        "{0}/a\0",
        "{0}/a\n",
    ],
)
def test_a_name_that_is_no_file_of_a_checkpoint_is_dropped(unharmed, tmp_path, verb, name):
    with unharmed.member() as link:
        content = frame(verb, name.format(CHECKPOINT, home=tmp_path).encode()) + b"evil"
        assert last_words(link.socket, content) == b""


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(frame(verb=0), id="verb 0"),
        pytest.param(frame(verb=3), id="verb 3"),
        pytest.param(frame(offset=1), id="put at an offset"),
        pytest.param(frame(name=KEPT_NAME + b"\xff"), id="not text"),
        pytest.param(frame(name=KEPT_NAME.ljust(255, b"a")), id="oversized name"),
        pytest.param(frame(length=MAX_FILE_BYTES + 1), id="oversized put"),
        pytest.param(frame(Verb.GET, length=2**64 - 1), id="oversized get"),
        pytest.param(frame(Verb.GET, offset=2**64 - 1, length=2), id="range that wraps"),
    ],
)
def test_a_malformed_or_oversized_frame_is_dropped(unharmed, content):
    with unharmed.member() as link:
        assert last_words(link.socket, content + b"evil") == b""


@pytest.mark.parametrize("name", [KEPT_NAME, KEPT_NAME + b"2"])
@pytest.mark.parametrize("sent", [5, HEADER.size + 3, 100, 2 << 20])
def test_a_file_that_is_cut_off_leaves_nothing(unharmed, name, sent):
    with unharmed.member() as link:
        link.send((frame(name=name, length=3 << 20) + bytes(3 << 20))[:sent])
        link.socket.shutdown(socket.SHUT_WR)
        assert last_words(link.socket) == b""


def test_a_silent_connection_holds_up_no_other(unharmed):
    with unharmed.stranger(), unharmed.member():
        assert get(unharmed.directory, "kept") == KEPT


def test_a_client_sends_nothing_to_a_server_that_lacks_the_secret(listener):
    def impostor():
        with listener.accept()[0] as connected:
            return last_words(connected, bytes(64))

    with ThreadPoolExecutor(1) as thread:
        heard = thread.submit(impostor)
        with pytest.raises(PermissionError, match=r"secret.*node-b"):
            put(directory_at(listener, TIMEOUT_S), "weights", b"private")
        assert len(heard.result()) == 64  # a nonce and a proof


def test_a_server_that_never_answers_is_a_timeout_that_names_the_host(listener):
    with pytest.raises(TimeoutError, match="node-b"):
        directory_at(listener, 0.1).create("weights", 1)
    with pytest.raises(LoadError, match="node-b") as raised:
        directory_at(listener, 0.1).open("weights")
    assert "does not answer" in str(raised.value)


@pytest.mark.parametrize("size", [1, 64 << 20], ids=["before its reply", "in mid-file"])
def test_a_server_that_stalls_is_a_timeout_that_names_the_host(listener, size):
    def prove_and_stall():
        link = Link(listener.accept()[0], TIMEOUT_S)
        link.prove(SECRET, b"server", b"client")
        return link

    with ThreadPoolExecutor(1) as thread:
        stalled = thread.submit(prove_and_stall)
        upload = directory_at(listener, 0.5).create("weights", size)
        with contextlib.closing(stalled.result()), pytest.raises(TimeoutError, match="node-b"):
            upload.write(bytes(size), 0)
            upload.finish()
        upload.abandon()


def test_any_frame_is_refused_or_names_a_file_inside_the_root():
    chance, parsed = random.Random(0), 0
    pieces = [b"/", b".", b"..", b"../", b"/..", b"\0", b"\n", b"\\", b"a", b"7", b"a" * 200, KEPT_NAME, b""]
    numbers = [0, 0, 0, 1, 4096, MAX_FILE_BYTES, 2**63, 2**64 - 1]
    for _ in range(30_000):
        name = bytearray(KEPT_NAME)
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(name) + 1)
            name[at : at + chance.randrange(6)] = chance.choice([*pieces, chance.randbytes(2)])
        name = bytes(name[:255])
        verb = chance.choice([*Verb, chance.randrange(256)])
        header = HEADER.pack(verb, len(name), *chance.choices(numbers, k=2))
        try:
            found = parse_frame(header, name)
        except ValueError:
            continue
        parsed += 1
        path = os.path.join("/root", found.name)
        assert os.path.normpath(path) == path and path.startswith("/root/iter_") and path.count("/") in (3, 4)
        assert found.name.isprintable() and found.offset + found.length <= MAX_FILE_BYTES
        assert found.verb in list(Verb) and found.encode() == header + name
    assert 1000 < parsed < 29_000
