"""The requests that a bucket gets. Each raises `OSError`, after the client's own retries."""

import contextlib
import errno
import functools
import os
import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

from ...errors import describe
from ...notices import warn_once
from .addresses import BucketName
from .clients import Clients, connect
from .failures import translating

# As a put's condition: there must be no such object.
ABSENT = "absent"
# Tells our own put, whose reply was lost, from another's.
_MARK = "fastckpt"
_SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}


class Undecided(OSError):
    """A put has failed, and it is not known whether it has taken effect."""


class Stored(NamedTuple):
    size: int
    modified: datetime  # by the server's clock
    etag: str | None
    version: str | None

    @classmethod
    def of(cls, meta: Any) -> "Stored":
        return cls(meta["size"], meta["last_modified"], meta["e_tag"], meta["version"])


class Unfinished(NamedTuple):
    """A multipart upload."""

    key: str
    id: str
    began: datetime


class Bucket:
    _first_pid: ClassVar[int | None] = None

    def __init__(self, name: BucketName, timeout: float) -> None:
        self.name, self._timeout = name, timeout
        self.takes_conditions = True
        self.first_reached: datetime | None = None  # by the server's clock
        self.writable: set[str] = set()
        self._connected: Clients | None = None
        self._connecting = threading.Lock()

    def url(self, key: str) -> str:
        return f"{_SCHEMES[self.name.provider]}://{self.name.name}/{key}".rstrip("/")

    def head(self, key: str) -> Stored | None:
        with contextlib.suppress(FileNotFoundError), self._client(key) as client:
            return Stored.of(client.head(key))
        return None

    def get(self, key: str, limit: int) -> tuple[bytes, Stored]:
        """At most the first `limit` bytes. Raises `FileNotFoundError`."""
        content = list[Any]()
        with self._client(key) as client:
            reply = client.get(key)
            stored = Stored.of(reply.meta)
            for chunk in reply.stream(min(limit, 1 << 20)):
                content.append(chunk)
                if (limit := limit - len(chunk)) <= 0:
                    content[-1] = memoryview(chunk)[: len(chunk) + limit]
                    break
        return b"".join(content), stored

    def get_range(self, key: str, offset: int, count: int, take: Callable[[Any], object]) -> None:
        """`take` gets buffers as they arrive, which spares a copy. They end early if the object does."""
        with self._client(key) as client:
            for chunk in client.get(key, options={"range": (offset, offset + count)}).stream(0):
                take(chunk)

    def get_end(self, key: str, count: int) -> bytes:
        """In one request, which Azure and empty objects refuse."""
        with self._client(key) as client:
            return bytes(client.get(key, options={"range": {"suffix": count}}).bytes())

    def put(self, key: str, content: Any, *, only_if: Stored | str | None = None, **parts: Any) -> Stored:
        """`only_if` is what `head` said, or `ABSENT`. If that no longer holds, raises `FileExistsError`."""
        mode: object = None
        if isinstance(only_if, Stored) and self.takes_conditions:
            mode = {"e_tag": only_if.etag} | ({"version": only_if.version} if only_if.version else {})
        elif only_if and self.takes_conditions:
            mode = "create"
        mark = secrets.token_hex(8)
        options = {"attributes": {_MARK: mark}, "mode": mode, **(parts or {"use_multipart": False})}
        try:
            return self._put(key, content, mark, options)
        except OSError as error:
            if mode and error.errno == errno.EOPNOTSUPP:
                self.give_up_conditions()
                return self.put(key, content)
            if not mode or error.errno != errno.EIO:
                raise
        # The client never repeats a conditional put, as it can't tell whether one has arrived. We can.
        try:
            return self._put(key, content, mark, options)
        except PermissionError as error:  # the first may still arrive
            raise Undecided(error.errno, error.strerror, error.filename) from None

    def give_up_conditions(self) -> None:
        self.takes_conditions = False
        warn_once(f"{self.url('')} takes no conditional writes; two jobs must not save there at once")

    def move(self, key: str, new_key: str) -> None:
        with self._client(key) as client:
            client.rename(key, new_key)

    def delete(self, keys: Collection[str]) -> None:
        """One that is missing is no error."""
        try:
            self._delete(list(keys))
        except OSError as error:
            # GCS and Azure stop at a missing one, and the client repeats no deletion whose connection broke.
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            for key in keys:
                with contextlib.suppress(FileNotFoundError):
                    self._delete([key])

    def folder(self, key: str) -> tuple[dict[str, Stored], list[str]]:
        """The objects and the folders right under `key`, by name."""
        with self._client(key) as client:
            listed = client.list_with_delimiter(key or None)
        return _named(key, listed["objects"]), [path.rpartition("/")[2] for path in listed["common_prefixes"]]

    def tree(self, key: str) -> dict[str, Stored]:
        """All objects under `key`, by their path from there."""
        with self._client(key) as client:
            return _named(key, client.list(key or None, chunk_size=1000).collect())

    def unfinished(self, prefix: str) -> list[Unfinished]:
        """Only S3 tells."""
        with translating(self.url(prefix)):
            if not (boto := self._clients().boto):
                return []
            pages = boto.get_paginator("list_multipart_uploads").paginate
            found = list(pages(Bucket=self.name.name, Prefix=prefix))
            if (
                found[0]["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO"
            ):  # it knows whole keys only
                found += pages(Bucket=self.name.name)
        listed = {item["UploadId"]: item for page in found for item in page.get("Uploads", ())}
        return [
            Unfinished(item["Key"], id, item["Initiated"])
            for id, item in listed.items()
            if item["Key"].startswith(prefix)
        ]

    def abort(self, upload: Unfinished) -> None:
        with contextlib.suppress(FileNotFoundError), translating(self.url(upload.key)):
            self._clients().boto.abort_multipart_upload(
                Bucket=self.name.name, Key=upload.key, UploadId=upload.id
            )

    def _put(self, key: str, content: Any, mark: str, options: dict[str, Any]) -> Stored:
        try:
            with self._client(key) as client:
                reply = client.put(key, content, **options)
        except OSError as error:
            # A refusal may be the answer to a repetition of a request that has succeeded.
            try:
                with self._client(key) as client:
                    there = client.get(key, options={"head": True})
            except FileNotFoundError:
                raise error from None
            except OSError:
                raise Undecided(error.errno, error.strerror, error.filename) from None
            if there.attributes.get(_MARK) != mark:
                raise
            return Stored.of(there.meta)
        return Stored(0, datetime.min, reply["e_tag"], reply["version"])

    def _delete(self, keys: list[str]) -> None:
        if keys:
            with self._client(keys[0]) as client:
                client.delete(keys)

    def _clients(self) -> Clients:
        if Bucket._first_pid not in (None, os.getpid()):  # it would hang, and can crash its parent
            raise OSError(errno.EIO, "a fork can't use a bucket after its parent has: spawn it", self.url(""))
        Bucket._first_pid = os.getpid()
        with self._connecting:
            try:
                self._connected = self._connected or connect(self.name, self._timeout)
            except OSError as error:  # a missing certificate is no missing object
                raise OSError(errno.EIO, f"cannot set up a client: {describe(error)}", self.url("")) from None
            return self._connected

    @contextlib.contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        with translating(self.url(key)):
            yield self._clients().objects


def bucket_for(name: BucketName, timeout: float) -> Bucket:
    """Kept for as long as the providers' variables stay as they are."""
    variables = [item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_"))]
    return _kept(name, timeout, frozenset(variables))


@functools.lru_cache(maxsize=32)
def _kept(name: BucketName, timeout: float, variables: object) -> Bucket:
    return Bucket(name, timeout)


def prefix_of(key: str) -> str:
    """What starts the keys under a folder's, which is empty for the whole bucket."""
    return f"{key}/" if key else ""


def _named(key: str, listed: Any) -> dict[str, Stored]:
    """Without the empty object that consoles make to stand for the folder itself."""
    start = len(prefix_of(key))
    return {meta["path"][start:]: Stored.of(meta) for meta in listed if meta["path"] != key}
