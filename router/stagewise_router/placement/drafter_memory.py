"""Counts a drafter's weights and cache among those of the last stage."""

from typing import NamedTuple

from stagewise_proto.group_kinds import full_group_index
from stagewise_proto.limits import working_bytes
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement.layer_split import weight_bytes
from stagewise_router.placement.sizing import page_bytes
from stagewise_router.scheduling.step import DrafterKind


class PlannedDrafter(NamedTuple):
    """A drafter for the last stage, where each new token is known first. It is whole, on that stage's rank 0."""

    spec: pb.ModelSpec
    sizes: pb.ModelDescription

    @property
    def kind(self) -> DrafterKind:
        is_draft_model = self.spec.role == pb.ModelSpec.ROLE_DRAFT_MODEL
        return DrafterKind.DRAFT_MODEL if is_draft_model else DrafterKind.PREDICTION_LAYER

    def added_to(self, target: pb.ModelDescription, device: pb.Device) -> pb.ModelDescription:
        """Return the sizes of a target, or of rank 0's share of it, with this drafter on the last stage's device.

        All its layers have the page ids of the full group, so together they count as a side cache of the last layer.
        """
        both = pb.ModelDescription()
        both.CopyFrom(target)
        both.drafter_bytes = weight_bytes(self.sizes, range(len(self.sizes.layers))) + working_bytes(device.accelerator)
        group = full_group_index(both.groups)
        if group == len(both.groups):
            both.groups.add(kind=pb.CacheGroup.KIND_FULL)
        bytes_per_token = page_bytes(self.sizes.layers, page_size=1).total()
        both.layers[-1].side_caches.add(group=group, bytes_per_token=bytes_per_token)
        return both
