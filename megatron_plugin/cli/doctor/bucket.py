"""What a bucket allows. Nothing is written until it is known that it can be listed and deleted again."""

import errno
from collections.abc import Callable

from ...config import FastCkptConfig
from ...errors import describe
from ...stores import bucket_at, files, why_unserved
from ...stores.objects.bucket import prefix_of
from ...stores.objects.store import ObjectStore
from ...util.threads import within
from ..scratch import empty_prefix
from . import round_trip
from .findings import Findings

_PROBED = ("write", "multipart", "list", "read")  # in the order of the store's probe
_CONDITIONS = "conditional puts"


def examine(found: Findings, config: FastCkptConfig | None, timeout: float) -> None:
    if not (store := bucket_at(found.path, timeout)):
        found.unchecked = f"{why_unserved(found.path)}. It is left to the framework's own code"
        return
    if config and config.backend == "stock":
        found.unchecked = "with backend=stock, a bucket is left to the framework's own code"
        return
    found.filesystem, found.backend = store.bucket.name.provider, "object"
    scratch = store.child(f".fast-ckpt-doctor-{files.token()}")
    _ask_without_writing(found, store, scratch.key_of("absent"))
    if found.failures:
        return
    if not found.checks["delete"].works:
        for name in ("multipart", _CONDITIONS, round_trip.NAME):
            found.skip(name, "it would leave objects that this role can't delete")
        return
    try:
        _probe(found, scratch)
        round_trip.examine(found, scratch.path, config, timeout)
    finally:
        try:
            empty_prefix(scratch.path, timeout)
        except OSError as error:
            found.notes.append(f"{scratch.path} could not be removed: {describe(error)}")


def _ask_without_writing(found: Findings, store: ObjectStore, absent: str) -> None:
    """A server checks the permission before it looks for the object, so these name one that is not there."""
    bucket, key = store.bucket, store.key_of("")

    def ask(name: str, request: Callable[[], object], lost: str | None = None) -> OSError | None:
        try:
            within(store.timeout, store.path, request)
        except OSError as error:
            if name == "list" or error.errno not in (errno.ENOENT, errno.EEXIST):
                error.filename = store.path
                if lost:
                    found.lack(name, describe(error), lost)
                else:
                    found.fail(name, describe(error))
                return error
        found.allow(name)
        return None

    refusal = ask("list", lambda: bucket.folder(key))
    if refusal and refusal.errno != errno.EACCES:  # Nothing else would get a better answer.
        return
    ask("read", lambda: bucket.get(absent, 1))
    ask("list uploads", lambda: bucket.unfinished(prefix_of(key)), "The parts that killed saves leave stay")
    if ask("delete", lambda: bucket.delete([absent]), "keep frees nothing, and leftovers stay"):
        # A copy needs the permission to write, and one without a source can store nothing.
        ask("write", lambda: bucket.move(absent, f"{absent}-copy"))


def _probe(found: Findings, scratch: ObjectStore) -> None:
    passed: list[str] = []
    try:
        scratch.probe(passed.append)
    except OSError as error:
        failed = next((name for name in _PROBED if name not in passed), "delete")
        error.filename = found.path
        found.fail(failed, describe(error))
    for name in passed:
        found.allow(name)
    if passed and scratch.bucket.takes_conditions:
        found.allow(_CONDITIONS)
    elif passed:
        lost = "Two jobs that save here at once can damage each other's checkpoints"
        found.lack(_CONDITIONS, "the server refuses or ignores them", lost)
