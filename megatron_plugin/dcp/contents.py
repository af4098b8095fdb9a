"""What `dcp.save` stores, planned by torch's default planner once for each structure."""

import io
import operator
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from ..format import tensors
from ..format.metadata import MetadataImage
from ..saving.files import SaveSite
from ..saving.plan import Plan, Planning, file_count
from .files import DcpFiles, locate

_tensor_traits = operator.attrgetter("__class__", "shape", "dtype", "layout")
_PLANNER_OPTIONS = ("flatten_state_dict", "flatten_sharded_tensors", "dedup_save_to_lowest_rank")


class DcpContents:
    """`given` only supplies options: a planner that caches plans would send none."""

    def __init__(self, state: dict[str, Any], given: DefaultSavePlanner | None, *, is_first: bool) -> None:
        options = {name: getattr(given, name) for name in _PLANNER_OPTIONS if given}
        self.grouping = ("dcp", options)
        self._planner = DefaultSavePlanner(**options)
        state = {key: v.state_dict() if _is_stateful(v) else v for key, v in state.items()}
        self._planner.set_up_planner(state, is_coordinator=is_first)
        self._signature = self._structure()

    def files(self, site: SaveSite) -> DcpFiles:
        return DcpFiles(site, {})

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        if plan.signature != self._signature:
            return None
        return plan.sources(self._tensors(plan.raw), list(map(self._serialize, plan.pickled)))

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        ranks, planner = planning.ranks, self._planner
        wishes = ranks.gather_to_first(planning.together(planner.create_local_plan))
        shares, metadata = planning.together(
            lambda: planner.create_global_plan(wishes) if wishes else ([], None)
        )
        share: SavePlan = ranks.scatter_from_first(shares)

        def plan_locally() -> tuple[Plan, list[torch.Tensor] | None, list[int]]:
            is_raw = [self._is_raw(item) for item in share.items]
            order = sorted(range(len(is_raw)), key=lambda index: not is_raw[index])
            items = [share.items[index] for index in order]
            raw, pickled = items[: sum(is_raw)], items[sum(is_raw) :]
            pickles = list(map(self._serialize, pickled))
            stored: list[Any] = [item.tensor_data for item in raw]
            layout = planning.lay_out(((s.properties.dtype, tuple(s.chunk.sizes)) for s in stored), pickles)
            plan = Plan(self._signature, planning.context, raw, pickled, layout)
            return plan, plan.sources(self._tensors(raw), pickles), order

        plan, sources, order = planning.together(plan_locally)
        gathered = ranks.gather_to_first((order, plan.places()))
        placed = [
            ([theirs.items[index] for index in order], places)
            for theirs, (order, places) in zip(shares, gathered, strict=True)
        ]
        plan.file_counts = [file_count(places) for _, places in placed]
        # Every rank needs it, because `dcp.save` returns it.
        plan.metadata = ranks.from_first(
            planning.together(lambda: MetadataImage(metadata, locate(placed)) if metadata else None)
        )
        return plan, sources

    def _structure(self) -> list[Any]:
        """Return all that the plan depends on, and no tensor."""
        traits: list[Any] = []
        for key, value in self._planner.state_dict.items():
            if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
                traits.append(_tensor_traits(value))
            elif type(value) is DTensor and not hasattr(value.to_local(), "__create_write_items__"):
                traits.append(
                    (value.shape, value.placements, value.device_mesh, _tensor_traits(value.to_local()))
                )
            else:
                alone = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
                alone.set_up_planner({key: value})
                traits.append((type(value), alone.create_local_plan().items))
        return [list(self._planner.state_dict), traits, self._planner.mappings]

    def _tensors(self, items: list[WriteItem]) -> list[Any]:
        state, resolve = self._planner.state_dict, self._planner.resolve_data
        return [
            value if type(value := state[item.index.fqn]) is torch.Tensor else resolve(item) for item in items
        ]

    def _is_raw(self, item: WriteItem) -> bool:
        return bool(item.tensor_data) and is_raw_data(*self._tensors([item]))

    def _serialize(self, item: WriteItem) -> bytes:
        return serialize_data(self._planner.resolve_data(item))


def is_raw_data(data: torch.Tensor | io.BytesIO) -> bool:
    """Whether what a planner has resolved is copied as bytes. Only Megatron dequantizes."""
    return not isinstance(data, io.BytesIO) and tensors.kind_of(data) is tensors.Kind.PLAIN


def serialize_data(data: torch.Tensor | io.BytesIO) -> bytes:
    return data.getvalue() if isinstance(data, io.BytesIO) else tensors.serialize_opaque(data, data.shape)


def _is_stateful(value: object) -> bool:
    return type(value) is not torch.Tensor and isinstance(value, Stateful)  # a protocol's check is slow
