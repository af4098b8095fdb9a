"""Other ways to a bucket: stock through Multi-Storage Client, and s3torchconnector's DCP classes."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed.checkpoint as dcp

from .apis import Action, Megatron, PlainDcp, is_installed
from .contender import Absent, Contender, State

TUNED_THREADS = 4
_MSC, _CONNECTOR = "stock", "s3torchconnector"
LoadContender = Callable[[str, Callable[[State, str], Action]], Contender]


def _why_no_msc(api: PlainDcp) -> str | None:
    if not isinstance(api, Megatron) or api.compat.VERSION < (0, 21):
        return "it is measured with megatron-core 0.21 or later"
    return None if is_installed("multistorageclient") else "multi-storage-client is not installed"


def _through_msc(ready: Callable[..., Action], *arguments: Any) -> Action:
    """As with `--enable-msc`, but only for this call."""
    feature = importlib.import_module("megatron.core.msc_utils").MultiStorageClientFeature
    action = ready(*arguments)

    def run() -> None:
        feature.enable()
        try:
            action()
        finally:
            feature.disable()

    return run


def msc_saves(state: State, api: PlainDcp, thread_counts: Sequence[int]) -> Iterator[Contender | Absent]:
    for threads in thread_counts:
        name = _MSC if threads == 1 else f"{_MSC}, {threads} threads"
        if reason := _why_no_msc(api):
            yield Absent("save", name, reason)
        else:
            yield Contender("save", name, functools.partial(_through_msc, api.stock_saver(state, threads)))


def msc_load(api: PlainDcp, contender: LoadContender) -> Iterator[Contender | Absent]:
    if reason := _why_no_msc(api):
        yield Absent("cold load", _MSC, reason)
    else:
        yield contender(_MSC, functools.partial(_through_msc, api.stock_load))


def _why_no_connector(url: str) -> str | None:
    if not url.startswith("s3://"):
        return "it takes only s3:// URLs"
    return None if is_installed("s3torchconnector") else "s3torchconnector is not installed"


class _Connector:
    """Its DCP classes take no endpoint, so they get a client that has ours. That is kept between saves."""

    def __init__(self) -> None:
        self._dcp = importlib.import_module("s3torchconnector.dcp")
        clients = importlib.import_module("s3torchconnector._s3client")
        settings = importlib.import_module("boto3").client("s3").meta
        endpoint = None if settings.endpoint_url.endswith(".amazonaws.com") else settings.endpoint_url
        self._region, config = settings.region_name, clients.S3ClientConfig(force_path_style=bool(endpoint))
        self._client = clients.S3Client(self._region, endpoint=endpoint, s3client_config=config)

    def save(self, state: State, threads: int, url: str) -> Action:
        writer = self._dcp.S3StorageWriter(self._region, url, thread_count=threads)
        writer.fs._client = self._client
        return lambda: dcp.save(state, storage_writer=writer)

    def load(self, state: State, url: str) -> Action:
        reader = self._dcp.S3StorageReader(self._region, url)
        reader.fs._client = self._client
        return lambda: dcp.load(state, storage_reader=reader)


def connector_saves(state: State, url: str) -> Iterator[Contender | Absent]:
    if reason := _why_no_connector(url):
        yield Absent("save", _CONNECTOR, reason)
        return
    connector = _Connector()
    for threads in (1, TUNED_THREADS):
        name = _CONNECTOR if threads == 1 else f"{_CONNECTOR}, {threads} threads"
        yield Contender("save", name, functools.partial(connector.save, state, threads))


def connector_load(url: str, contender: LoadContender) -> Iterator[Contender | Absent]:
    if reason := _why_no_connector(url):
        yield Absent("cold load", _CONNECTOR, reason)
    else:
        yield contender(_CONNECTOR, _Connector().load)
