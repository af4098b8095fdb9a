"""What a save of Megatron's sharded state stores."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..dcp.files import DcpFiles
from ..distributed.pickles import in_pieces
from ..distributed.ranks import Ranks
from ..errors import DamagedCheckpointError
from ..format import tensors
from ..format.names import COMMON_FILE, FORMAT_FILE, INTEGRITY_FILE
from ..saving.files import SaveSite
from ..saving.plan import Plan, Planning
from ..stores import Store
from . import compat, validation
from . import plan as megatron_plan
from .shards import Shards, split


@dataclass
class MegatronContents:
    shards: Shards
    common_file: bytes | None = None  # on the first rank, for releases that keep the common state in a file
    common: Any = None
    wrapper: Any = None  # the fully parallel one, whose group shares the writing
    validates: bool = False
    preprocess_common: Callable[[Any], Any] | None = None

    @property
    def grouping(self) -> object:
        return "megatron", self.wrapper and self.wrapper.parallelization_group

    def files(self, site: SaveSite) -> DcpFiles:
        format_file = compat.format_file_content()
        return DcpFiles(site, {FORMAT_FILE: format_file, INTEGRITY_FILE: None, COMMON_FILE: self.common_file})

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        return megatron_plan.sources_for(plan, self.shards) if self.shards.match(plan.signature) else None

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        def validate(listed: list[Any]) -> None:
            common = self.preprocess_common(self.common) if self.preprocess_common else self.common
            validation.validate(listed, planning.ranks, common)

        with in_pieces():
            return megatron_plan.make_plan(
                self.shards, planning, validate if self.validates else None, self.wrapper
            )


def of_whole_state(
    state: dict[str, Any], strategy: Any, options: dict[str, Any], ranks: Ranks
) -> MegatronContents:
    """For the arguments of `dist_checkpointing.save`."""
    shards, common = split(state)
    if options.get("content_metadata") is not None:
        common["content_metadata"] = options["content_metadata"]
    if "content_metadata" in common:
        common["content_metadata"] = compat.clean_content_metadata(common["content_metadata"])
    contents = MegatronContents(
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


def of_split_state(state: dict[str, Any], store: Store, ranks: Ranks) -> MegatronContents:
    """For a state that `dist_checkpointing.save` has validated and split, and whose `common.pt` it wrote."""
    contents = MegatronContents(split(state)[0])
    if ranks.is_first and not compat.common_state_is_in_dcp():
        with contextlib.suppress(DamagedCheckpointError):
            contents.common_file = store.read(COMMON_FILE, store.size(COMMON_FILE))
    return contents
