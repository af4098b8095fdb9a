"""What an adapter hands over: the trainer's state, in parts that each match one stored directory or file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..distributed.ranks import Ranks
from ..engine.resources import IoResources
from ..errors import LoadError
from ..stores import Store, store_at, why_unserved
from ..util.paths import Location, absolute
from .findings import Findings


@dataclass(frozen=True)
class Load:
    """A load that has succeeded."""

    step: int
    path: str
    ranks: Ranks
    resources: IoResources
    continues: bool  # It is false where the job takes only weights, as for fine-tuning.
    log_directory: str
    stores: Mapping[str, Store]  # Those of a local step also reach the files on other nodes.
    shards: Any  # What a load through Megatron Core has kept for the check.

    def store(self, path: Location) -> Store:
        if not (store := self.stores.get(absolute(path)) or store_at(path, self.resources.config.timeout)):
            raise LoadError(why_unserved(path))
        return store


class Part(Protocol):
    def compare(self, load: Load, findings: Findings) -> None:
        """It makes no collective."""


@dataclass
class LiveState:
    """Both mappings go from words for the user to a regular expression for the names that they cover."""

    parts: list[Part]
    not_loaded: dict[str, str] = field(default_factory=dict)  # The user has chosen so.
    not_compared: dict[str, str] = field(default_factory=dict)
    takes_only_weights: bool = False  # The trainer has decided so during the load.


@dataclass
class Values:
    """Plain values that the adapter has from the load itself."""

    live: Mapping[str, object]
    saved: Mapping[str, object]

    def compare(self, load: Load, findings: Findings) -> None:
        findings.compare_values(self.live, self.saved)


AskForState = Callable[[Load], LiveState]
