"""A job that writes nothing, and runs only so that its snapshot is checksummed."""

from collections.abc import Sequence
from typing import Any

import torch

from ..format.layout import Layout
from ..stores.base import Target
from .resources import IoResources
from .snapshot import Snapshot, streaming_snapshot
from .write_job import WriteJob


class _Nowhere:
    """A destination, and its outputs."""

    def path_of(self, name: str) -> str:
        return f"the checksums of {name}"

    def create(self, name: str, size: int, target: Target) -> "_Nowhere":
        return self

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    write = finish = abandon = remove = _ignore


def checksum_job(
    resources: IoResources, snapshot: Snapshot, target: Target, names: Sequence[str]
) -> WriteJob:
    in_any_order = target._replace(backend="direct")
    return WriteJob(resources, snapshot, _Nowhere(), in_any_order, names)


def checksum_now(
    resources: IoResources,
    layout: Layout,
    sources: Sequence[torch.Tensor],
    target: Target,
    names: Sequence[str],
) -> Snapshot:
    """The finished snapshot, which has its CRCs and holds no memory."""
    snapshot = streaming_snapshot(resources, layout, sources, target)
    checksum_job(resources, snapshot, target, names).run()
    snapshot.close_if_unread()
    return snapshot
