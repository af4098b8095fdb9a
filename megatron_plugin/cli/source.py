"""The one checkpoint that a path means to `diff` and `export`."""

import dataclasses
import os

from ..errors import DamagedCheckpointError, FastCkptError
from ..format.index import Index
from ..format.names import COMMON_KEY
from ..format.reindex import parse_annotations
from ..format.training_state import training_group
from ..integrity.checkup import examine
from ..integrity.formats.dcp import DCP
from ..integrity.kinds import MISSING
from ..integrity.values import WholeTensor
from ..runs.catalog import Catalog
from ..runs.namings import MegatronNaming
from ..runs.replacing import ReplacementGuard
from .discover import discover
from .place import Place

_CHOICES_SHOWN = 5


class Source:
    """Its structure has been checked, and its values have not."""

    def __init__(self, path: str, *, weights_only: bool) -> None:
        self.place = place = _one_checkpoint(path)
        self.began = ReplacementGuard(place.store)
        checkup = examine(place.parent, place.name, untrusted=True)
        if checkup.found.kind not in (DCP, MISSING):
            raise FastCkptError(
                f"{place.path} is {checkup.found.kind.description}. This command takes only directories in "
                "PyTorch's DCP format, such as Megatron's torch_dist"
            )
        if (flaw := checkup.flaw()) or not checkup.index:
            raise DamagedCheckpointError(f"{place.path} is not whole: {flaw}")
        self.data, self.index = checkup.found.data, checkup.index
        self.metadata = self.data.read_metadata()
        self.annotations = self.began.unless_replaced(lambda: parse_annotations(self.metadata))
        self.left_out: set[str] = set()
        if weights_only:
            self.index = self._weights(self.index)

    @property
    def object_names(self) -> set[str]:
        return {object_name(key) for key in self.index.objects if key != COMMON_KEY}

    def refuse_compressed(self) -> None:
        if self.index.transformed:
            raise FastCkptError(
                f"{self.place.path} was compressed by a DCP extension, and can only be copied"
            )

    def whole_tensors(self) -> dict[str, WholeTensor]:
        """In the order in which they are stored."""
        self.refuse_compressed()
        shapes = self.annotations.real_shapes
        tensors = [WholeTensor(key, entry, shapes.get(key)) for key, entry in self.index.tensors.items()]
        return {tensor.key: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.place)}

    def leaves_out(self, key: str) -> bool:
        if group := training_group(key):
            self.left_out.add(group)
        return bool(group)

    def _weights(self, index: Index) -> Index:
        tensors = {key: entry for key, entry in index.tensors.items() if not self.leaves_out(key)}
        objects = {key: extent for key, extent in index.objects.items() if not self.leaves_out(key)}
        if not tensors:
            raise FastCkptError(f"{self.place.path} holds no weights")
        return dataclasses.replace(index, tensors=tensors, objects=objects)


def object_name(key: str) -> str:
    """Without the suffix that says which rank's or layer's it is."""
    return key.partition("/shard_")[0]


def _one_checkpoint(path: str) -> Place:
    """A run stands for the checkpoint that its tracker names."""
    found = discover(path)
    if found.single:
        return found.single
    if not found.directories:
        return found.parts[0]  # which is refused for its format
    top = found.directories[0]
    places = [place for directory in found.directories for place in directory.checkpoints]
    if all(directory.path.startswith(os.path.join(top.path, "")) for directory in found.directories[1:]):
        tracked = Catalog(top.store, MegatronNaming()).tracked()
        if tracked.unreadable:
            raise DamagedCheckpointError(f"{min(tracked.unreadable.values())}. Name the checkpoint itself")
        if tracked.newest and (
            not places or MegatronNaming().names(top.store) or tracked.newest == "release"
        ):
            return Place(top.store, tracked.newest, os.path.join(top.path, tracked.newest))
    if len(places) != 1 or found.unlisted:
        some = ", ".join(place.path for place in places[-_CHOICES_SHOWN:])
        raise FastCkptError(f"{path} holds {len(places)} checkpoints. Name one, such as {some}")
    return places[0]
