"""Counts a vision tower's weights and work among those of the first stage."""

from typing import NamedTuple

from stagewise_proto.v1 import stage_pb2 as pb


class PlannedTower(NamedTuple):
    """A vision tower for the first stage, where tokens are embedded. It is whole, on that stage's rank 0."""

    spec: pb.TowerSpec
    memory: pb.TowerMemory

    @property
    def total_bytes(self) -> int:
        return self.memory.weight_bytes + self.memory.working_bytes

    def added_to(self, model: pb.ModelDescription) -> pb.ModelDescription:
        """Return the sizes of a model, or of rank 0's share of it, with this tower on the first stage's device."""
        both = pb.ModelDescription(tower_bytes=self.total_bytes)
        both.MergeFrom(model)
        return both
