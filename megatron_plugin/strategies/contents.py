"""What one save stores, taken from the caller's state."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import DamagedCheckpointError
from ..format import tensors
from ..format.names import COMMON_FILE
from ..ranks import Ranks
from ..stores import Store
from . import compat, validation
from .shards import Shards, split


@dataclass
class Contents:
    shards: Shards
    common_file: bytes | None = None  # on the first rank, for releases that keep the common state in a file
    common: Any = None
    wrapper: Any = None  # the fully parallel one, whose group shares the writing
    validates: bool = False
    preprocess_common: Callable[[Any], Any] | None = None

    def validate(self, listed: list[Any], ranks: Ranks) -> None:
        """Collective, but raises on the first rank alone."""
        common = self.preprocess_common(self.common) if self.preprocess_common else self.common
        validation.validate(listed, ranks, common)


def of_whole_state(state: dict[str, Any], strategy: Any, options: dict[str, Any], ranks: Ranks) -> Contents:
    """For the arguments of `dist_checkpointing.save`."""
    shards, common = split(state)
    if options.get("content_metadata") is not None:
        common["content_metadata"] = options["content_metadata"]
    if "content_metadata" in common:
        common["content_metadata"] = compat.clean_content_metadata(common["content_metadata"])
    contents = Contents(
        shards,
        common=common,
        wrapper=strategy if isinstance(strategy, compat.FullyParallelSaveStrategyWrapper) else None,
        validates=options.get("validate_access_integrity", True),
        preprocess_common=options.get("preprocess_common_before_consistancy_check"),
    )
    if compat.common_state_is_in_dcp():
        shards.objects.append(compat.common_state_object(common, ranks.rank))
    elif ranks.is_first:
        contents.common_file = tensors.serialize(common)
    return contents


def of_split_state(state: dict[str, Any], store: Store, ranks: Ranks) -> Contents:
    """For a state that `dist_checkpointing.save` has validated and split, and whose `common.pt` it wrote."""
    contents = Contents(split(state)[0])
    if ranks.is_first and not compat.common_state_is_in_dcp():
        with contextlib.suppress(DamagedCheckpointError):
            contents.common_file = store.read(COMMON_FILE, store.size(COMMON_FILE))
    return contents
