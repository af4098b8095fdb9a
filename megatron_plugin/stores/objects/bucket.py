"""The requests that a bucket gets. Each raises `OSError`, after any retries."""

import contextlib
import errno
import functools
import os
import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...errors import describe
from ...util.notices import warn_once
from ..files import temporary_name
from .addresses import BucketName
from .clients import Clients, connect
from .failures import Transient, Unreachable, translating
from .retries import Retries

T = TypeVar("T")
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
        self.retries = Retries(timeout)
        self.takes_conditions = self._deletes_in_bulk = True
        self.first_reached: datetime | None = None  # by the server's clock
        self.writable: set[str] = set()
        self.has_refused_deletion = self._has_answered = False
        self._connected: Clients | None = None
        self._connecting = threading.Lock()

    def url(self, key: str) -> str:
        return f"{_SCHEMES[self.name.provider]}://{self.name.name}/{key}".rstrip("/")

    def head(self, key: str) -> Stored | None:
        with contextlib.suppress(FileNotFoundError):
            return Stored.of(self._request(key, lambda client: client.head(key)))
        return None

    def get(self, key: str, limit: int) -> tuple[bytes, Stored]:
        """At most the first `limit` bytes. Raises `FileNotFoundError`."""

        def get(client: Any) -> tuple[bytes, Stored]:
            content, left, reply = list[Any](), limit, client.get(key)
            stored = Stored.of(reply.meta)
            for chunk in reply.stream(min(limit, 1 << 20)):
                content.append(chunk)
                if (left := left - len(chunk)) <= 0:
                    content[-1] = memoryview(chunk)[: len(chunk) + left]
                    break
            return b"".join(content), stored

        return self._request(key, get)

    def get_range(self, key: str, offset: int, count: int, take: Callable[[Any], object]) -> None:
        """`take` gets buffers as they arrive, which spares a copy. They end early if the object does."""
        end, same_object = offset + count, dict[str, str]()

        def get_the_rest(client: Any) -> None:
            nonlocal offset
            if offset < end:
                reply = client.get(key, options={"range": (offset, end), **same_object})
                if etag := reply.meta["e_tag"]:  # a retry must not go on in another object of this name
                    same_object["if_match"] = etag
                for chunk in reply.stream(0):
                    take(chunk)
                    offset += len(chunk)

        self._request(key, get_the_rest)

    def get_end(self, key: str, count: int) -> bytes:
        """In one request, which Azure and empty objects refuse."""
        options = {"range": {"suffix": count}}
        return self._request(key, lambda client: bytes(client.get(key, options=options).bytes()))

    def put(self, key: str, content: Any, *, only_if: Stored | str | None = None, **parts: Any) -> Stored:
        """`only_if` is what `head` said, or `ABSENT`. If that no longer holds, raises `FileExistsError`.

        `content` is a buffer or a list of them, or with `parts` an iterator, which can be sent only once.
        """
        mode: object = None
        if isinstance(only_if, Stored) and self.takes_conditions:
            mode = {"e_tag": only_if.etag} | ({"version": only_if.version} if only_if.version else {})
        elif only_if and self.takes_conditions:
            mode = "create"
        mark, may_arrive = secrets.token_hex(8), False
        options = {"attributes": {_MARK: mark}, "mode": mode, **(parts or {"use_multipart": False})}

        def put() -> Stored:
            nonlocal may_arrive
            try:
                return self._put(key, iter(content) if isinstance(content, list) else content, mark, options)
            except Transient:
                may_arrive = True
                raise

        try:
            return put() if parts else self.retries.run(put)
        except OSError as error:
            if mode and error.errno == errno.EOPNOTSUPP:
                self.give_up_conditions()
                return self.put(key, content)
            if may_arrive and isinstance(error, PermissionError):
                raise Undecided(error.errno, error.strerror, error.filename) from None
            raise

    def give_up_conditions(self) -> None:
        self.takes_conditions = False
        warn_once(f"{self.url('')} takes no conditional writes; two jobs must not save there at once")

    def check_deletable(self, key: str, purpose: str) -> None:
        """Raises before anything under `key` is changed. Asks only if the probe could not delete."""
        try:
            self.delete([temporary_name(f"{prefix_of(key)}probe")] if self.has_refused_deletion else [])
        except PermissionError:
            raise OSError(errno.EACCES, f"{purpose} needs the permission to delete", self.url(key)) from None

    def move(self, key: str, new_key: str) -> None:
        self._request(key, lambda client: client.copy(key, new_key))
        with contextlib.suppress(PermissionError):  # the probe has warned that leftovers stay
            self.delete([key])

    def delete(self, keys: Collection[str]) -> None:
        """One that is missing is no error."""
        self.retries.run(lambda: self.try_to_delete(keys))

    def try_to_delete(self, keys: Collection[str]) -> None:
        """Does not wait for the end of an outage."""
        if not keys:
            return
        if self._deletes_in_bulk:
            try:
                with self._client(min(keys)) as client:
                    return client.delete(list(keys))
            except Transient:
                raise
            except OSError as error:
                # GCS and Azure stop at a missing one. Servers refuse S3's bulk request in many ways.
                if self.name.provider != "s3" and error.errno != errno.ENOENT:
                    raise
        for key in keys:
            with contextlib.suppress(FileNotFoundError), self._client(key) as client:
                if self.name.provider == "s3":
                    self.call_s3("delete_object", key)
                else:
                    client.delete([key])
        self._deletes_in_bulk = self.name.provider != "s3"

    def folder(self, key: str) -> tuple[dict[str, Stored], list[str]]:
        """The objects and the folders right under `key`, by name."""
        listed = self._request(key, lambda client: client.list_with_delimiter(key or None))
        return _named(key, listed["objects"]), [path.rpartition("/")[2] for path in listed["common_prefixes"]]

    def tree(self, key: str) -> dict[str, Stored]:
        """All objects under `key`, by their path from there."""
        return _named(
            key, self._request(key, lambda client: client.list(key or None, chunk_size=1000).collect())
        )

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
        with contextlib.suppress(FileNotFoundError):
            self.call_s3("abort_multipart_upload", upload.key, UploadId=upload.id)

    def call_s3(self, operation: str, key: str, **arguments: Any) -> Any:
        """One of boto's operations on an object, with only boto's own few retries."""
        with translating(self.url(key)):
            return getattr(self._clients().boto, operation)(Bucket=self.name.name, Key=key, **arguments)

    def abort_uploads_of(self, key: str) -> None:
        """Best effort. Obstore does not abort in every case."""
        with contextlib.suppress(OSError):
            for upload in self.unfinished(key):
                if upload.key == key:
                    self.abort(upload)

    def _put(self, key: str, content: Any, mark: str, options: dict[str, Any]) -> Stored:
        try:
            with self._client(key, for_parts=options["use_multipart"]) as client:
                reply = client.put(key, content, **options)
        except OSError as error:
            # A refusal may be the answer to a repetition of a request that has succeeded.
            try:
                with self._client(key) as client:
                    there = client.get(key, options={"head": True})
            except FileNotFoundError:
                raise error from None
            except OSError as second:
                if isinstance(error, Transient):
                    raise error from None
                if isinstance(second, Transient):
                    raise
                raise Undecided(error.errno, error.strerror, error.filename) from None
            if there.attributes.get(_MARK) != mark:
                raise
            return Stored.of(there.meta)
        return Stored(0, datetime.min, reply["e_tag"], reply["version"])

    def _request(self, key: str, request: Callable[[Any], T]) -> T:
        def attempt() -> T:
            with self._client(key) as client:
                return request(client)

        return self.retries.run(attempt)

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
    def _client(self, key: str, *, for_parts: bool = False) -> Iterator[Any]:
        try:
            with translating(self.url(key)):
                yield self._clients().for_parts if for_parts else self._clients().objects
        except Unreachable as error:
            if self._has_answered:
                raise
            # A wrong endpoint or certificate is likelier than an outage, and must not take `timeout` to show.
            raise OSError(error.errno, error.strerror, error.filename) from None
        except FileNotFoundError:
            self._has_answered = True
            raise
        self._has_answered = True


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
