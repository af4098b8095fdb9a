"""The checkpointer of a job that may resume from the local tier."""

from typing import Any

from ..stores import store_at
from ..stores.node import NodeStore
from ..util.paths import Location
from .checkpointer import MegatronCheckpointer


class TieredCheckpointer(MegatronCheckpointer):
    def load(self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any) -> Any:
        """Megatron's integrity check needs all files on one node. A local step's CRCs are checked instead."""
        if options.get("verify_integrity") and isinstance(store_at(directory), NodeStore):
            options["verify_integrity"] = False
        return super().load(state, directory, strategy, **options)
