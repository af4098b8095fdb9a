"""The requests that a bucket gets. Each raises `OSError`, after the client's own retries."""

import contextlib
import errno
import functools
import os
import secrets
import threading
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from .addresses import BucketName
from .clients import Clients, connect
from .failures import translating

# As a put's condition: there must be no such object.
ABSENT = "absent"
# Tells our own put, whose reply was lost, from another's.
_MARK = "fastckpt"
_SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}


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

    def get_range(self, key: str, offset: int, count: int) -> Any:
        """A buffer, which is shorter if the object is."""
        with self._client(key) as client:
            return client.get_range(key, start=offset, length=count)

    def put(self, key: str, content: Any, *, only_if: Stored | str | None = None, **parts: Any) -> Stored:
        """`only_if` is what `head` said, or `ABSENT`. If that no longer holds, raises `FileExistsError`."""
        mark = secrets.token_hex(8)
        mode: object = None
        if isinstance(only_if, Stored) and self.takes_conditions:
            mode = {"e_tag": only_if.etag} | ({"version": only_if.version} if only_if.version else {})
        elif only_if and self.takes_conditions:
            mode = "create"
        options = {"attributes": {_MARK: mark}, "mode": mode, **(parts or {"use_multipart": False})}
        # The client never repeats a conditional put, as it can't tell whether one has arrived. We can.
        for is_last in (not mode, True):
            try:
                with self._client(key) as client:
                    reply = client.put(key, content, **options)
                break
            except OSError as error:
                with contextlib.suppress(OSError), self._client(key) as client:
                    there = client.get(key, options={"head": True})
                    if there.attributes.get(_MARK) == mark:
                        return Stored.of(there.meta)
                if is_last or error.errno != errno.EIO:
                    raise
        return Stored(0, datetime.min, reply["e_tag"], reply["version"])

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

    def _delete(self, keys: list[str]) -> None:
        if keys:
            with self._client(keys[0]) as client:
                client.delete(keys)

    def _clients(self) -> Clients:
        with self._connecting:
            self._connected = self._connected or connect(self.name, self._timeout)
            return self._connected

    @contextlib.contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        with translating(self.url(key)):
            yield self._clients().objects


def bucket_for(name: BucketName, timeout: float) -> Bucket:
    """Kept for as long as the providers' variables stay as they are."""
    variables = [item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_"))]
    return _kept(name, timeout, frozenset(variables), os.getpid())


@functools.lru_cache(maxsize=32)
def _kept(name: BucketName, timeout: float, variables: object, pid: int) -> Bucket:
    return Bucket(name, timeout)


def _named(key: str, listed: Any) -> dict[str, Stored]:
    """Without the empty object that consoles make to stand for the folder itself."""
    start = len(key) + bool(key)
    return {meta["path"][start:]: Stored.of(meta) for meta in listed if meta["path"] != key}
