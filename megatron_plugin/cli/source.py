"""A DCP directory that `diff` or `export` reads."""

import dataclasses
import hashlib
from collections.abc import Collection

from ..engine.reader import CheckedReader, Request
from ..errors import DamagedCheckpointError, FastCkptError
from ..format.index import Index
from ..format.names import COMMON_KEY
from ..format.reindex import parse_annotations
from ..format.training_state import training_group
from ..integrity.block_threads import BlockThreads
from ..integrity.checkup import examine
from ..integrity.formats.base import CheckRequest, Checkup, DetectedCheckpoint
from ..integrity.formats.dcp import DCP
from ..integrity.kinds import MISSING, find
from ..integrity.values import WholeTensor
from ..runs.replacing import ReplacementGuard
from .place import Place


class Source:
    """Its structure has been checked, and its values have not.

    As a part of a larger checkpoint, it has a `prefix` for the names of its tensors and objects.
    """

    def __init__(self, place: Place, prefix: str = "", *, weights_only: bool) -> None:
        self.place, self.prefix = place, prefix
        self.began = ReplacementGuard(place.store)
        checkup = _examine_shards(place)
        if (flaw := checkup.flaw()) or not checkup.index:
            raise DamagedCheckpointError(f"{place.path} is not whole: {flaw}")
        self.data, self.index = checkup.found.data, checkup.index
        self.metadata = self.data.read_metadata()
        self.annotations = self.began.unless_replaced(lambda: parse_annotations(self.metadata))
        self.left_out: set[str] = set()
        if weights_only:
            self.index = self._weights(self.index)

    @property
    def objects(self) -> dict[str, str]:
        """The name to show for each key, which lacks the suffix that says which rank's or layer's it is.

        Megatron's common state is not among them, as it holds the job's arguments, such as its paths.
        """
        keys = (key for key in self.index.objects if key != COMMON_KEY)
        return {self.prefix + key: self.prefix + key.partition("/shard_")[0] for key in keys}

    def digests(self, threads: BlockThreads, keys: Collection[str]) -> dict[str, object]:
        """Hash each object's pickle and storages. The container's other members depend on the writer."""
        reader, files = CheckedReader(self.data), threads.files(self.data)

        def hash_members(key: str, *_: memoryview) -> dict[str, bytes]:
            request, digests = Request(key, self.index.objects[key.removeprefix(self.prefix)], None), {}
            with reader.naming(request), files.use(request.extent.file) as file:
                archive = reader.check_alone(file, request)
                for member in archive.records:
                    if member == "data.pkl" or member.startswith("data/"):
                        digest = hashlib.sha256()
                        for piece in archive.pieces(member):
                            digest.update(piece)
                        digests[member] = digest.digest()
            return digests

        return dict(zip(keys, threads.map(hash_members, keys), strict=True))

    def refuse_compressed(self) -> None:
        if self.index.transformed:
            raise FastCkptError(
                f"{self.place.path} was compressed by a DCP extension, and can only be copied"
            )

    def whole_tensors(self) -> dict[str, WholeTensor]:
        """In the order in which they are stored."""
        self.refuse_compressed()
        shapes = self.annotations.real_shapes
        tensors = [
            WholeTensor(self.data, key, entry, shapes.get(key), self.prefix)
            for key, entry in self.index.tensors.items()
        ]
        return {tensor.key: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.place)}

    def leaves_out(self, key: str) -> bool:
        if group := training_group(key):
            self.left_out.add(self.prefix + group)
        return bool(group)

    def _weights(self, index: Index) -> Index:
        tensors = {key: entry for key, entry in index.tensors.items() if not self.leaves_out(key)}
        objects = {key: extent for key, extent in index.objects.items() if not self.leaves_out(key)}
        return dataclasses.replace(index, tensors=tensors, objects=objects)


def _examine_shards(place: Place) -> Checkup:
    if find(place.parent, place.name).kind in (DCP, MISSING):
        return examine(place.parent, place.name, untrusted=True)
    # The directory is a trainer's step too, which `examine` would check instead.
    checkup = Checkup(DetectedCheckpoint(DCP, place.store, place.store.entries() or {}))
    DCP.check(checkup, CheckRequest(place.parent, place.name, contents=False, untrusted=True, brief=False))
    return checkup
