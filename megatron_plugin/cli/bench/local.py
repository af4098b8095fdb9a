"""The local tier: a replicated async save beside a plain one, and a copy to a peer beside bare TCP."""

import functools
import os
import socket
from collections.abc import Iterator

from ...distributed.ranks import Ranks
from ...errors import FastCkptError
from ...format.metadata import DATA_SUFFIX
from ...format.trackers import Position
from ...stores.node import NodeStore
from ...stores.peer import PeerDirectory
from . import limits
from .apis import Action, Megatron, PlainDcp
from .contender import Contender, State, rank_file, state_bytes, turn_directory
from .receivers import Receivers

_CHECKPOINT = Position(0).name


def contenders(state: State, api: PlainDcp, scratch: str) -> Iterator[Contender]:
    root = os.path.join(turn_directory(scratch), "peer")
    receivers = Receivers(root, api.config.timeout)
    if isinstance(api, Megatron):
        yield _plain_save(state, api)
        yield _replicated_save(state, api, receivers.peer(_CHECKPOINT), os.path.join(root, _CHECKPOINT))
    yield from _copies(state_bytes(state), receivers)


def _plain_save(state: State, api: Megatron) -> Contender:
    """Neither save has its memory prepared, so each one's added memory includes its snapshot."""
    strategy = api.strategy()

    def ready(directory: str) -> Action:
        start = api.async_save(state, directory, strategy)
        return lambda: start().wait

    return Contender("local", "ours, async save", ready, close=strategy.close)


def _replicated_save(state: State, api: Megatron, peer: PeerDirectory, copy: str) -> Contender:
    from ...mcore.contents import of_whole_state
    from ...saving.checkpointer import Checkpointer

    writer, ranks = Checkpointer(api.config), Ranks()

    def ready(directory: str) -> Action:
        store = NodeStore(os.path.join(directory, _CHECKPOINT), api.config.timeout)
        take = functools.partial(of_whole_state, api.sharded(state), None, {}, ranks)

        def start() -> Action:
            with writer.clock.timing(0, store.path, ranks=ranks) as timed:
                timed.local_copies, timed.watch.asynchronous = 1, True
                save = writer.start(take, store, ranks, asynchronous=True, copies=[peer])

            def finish() -> None:
                save()
                if ranks.is_first:
                    _send_small_files(store, peer)
                timed.conclude()

            return finish

        return start

    return Contender(
        "local", "ours, replicated async save", ready, lambda _: api.read_back(state, copy), writer.close
    )


def _send_small_files(store: NodeStore, peer: PeerDirectory) -> None:
    for name in store.entries() or ():
        if not name.endswith(DATA_SUFFIX):
            content = store.read(name, store.size(name))
            upload = peer.create(name, len(content))
            upload.write(content, 0)
            upload.finish()


def _copies(nbytes: int, receivers: Receivers) -> Iterator[Contender]:
    """Both send the same warm blocks over one new connection, and wait until the file is durable."""
    warm = limits.warm_blocks()
    starts = range(0, nbytes, len(warm[0]))
    blocks = [(warm[number % len(warm)][: nbytes - at], at) for number, at in enumerate(starts)]

    def to_peer(directory: str) -> Action:
        peer, name = receivers.peer(_CHECKPOINT), os.path.basename(rank_file(directory, ".raw"))

        def send() -> None:
            upload = peer.create(name, nbytes)
            for block, offset in blocks:
                upload.write(block, offset)
            upload.finish()

        return send

    def bare(directory: str) -> Action:
        address = receivers.expect_bare(rank_file(directory, ".raw"), nbytes)

        def send() -> None:
            with socket.create_connection(address) as connected:
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for block, _ in blocks:
                    connected.sendall(block)
                if not connected.recv(1):
                    raise FastCkptError("the bare receiver did not acknowledge the file")

        return send

    yield Contender("local", "ours, peer copy alone", to_peer, close=receivers.close)
    yield Contender("local", "bare TCP copy", bare)
