"""Sorts a model's layers into cache groups, by how much of the past each keeps."""

from collections.abc import Iterable, Sequence

from stagewise_kernels.layout import RecurrentShape, SideShape
from stagewise_proto.group_kinds import full_group_index
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.models.base import LayerShape


class LayerGroups:
    """Numbers the cache groups of the whole model. Every stage gets the same numbers, whichever layers it has.

    A layer's side caches may lie in other groups than its keys and values do.
    """

    def __init__(self, shapes: Sequence[LayerShape], for_a_drafter: bool = False) -> None:
        """Group these layers. With `for_a_drafter`, there is a full group even if no layer needs one."""
        self._shapes = shapes
        self.groups: list[pb.CacheGroup] = []  # In the order of their first layers.
        for shape in shapes:
            for group in map(_group_of, (shape, *shape.sides)):
                if group not in self.groups:
                    self.groups.append(group)
        if for_a_drafter and full_group_index(self.groups) == len(self.groups):
            self.groups.append(pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL))
        self.of_layer = [self.groups.index(_group_of(shape)) for shape in shapes]
        self.of_side = {side: self.groups.index(_group_of(side)) for shape in shapes for side in shape.sides}

    def used_by(self, layers: Iterable[int]) -> list[int]:
        """Return the indexes of the groups in which these layers keep anything."""
        used = set()
        for layer in layers:
            used |= {self.of_layer[layer], *(self.of_side[side] for side in self._shapes[layer].sides)}
        return sorted(used)


def _group_of(shape: LayerShape | SideShape) -> pb.CacheGroup:
    if isinstance(shape, RecurrentShape):
        return pb.CacheGroup(kind=pb.CacheGroup.KIND_RECURRENT)
    if shape.window:
        return pb.CacheGroup(kind=pb.CacheGroup.KIND_WINDOW, span=shape.window)
    if not isinstance(shape, SideShape) and shape.chunk:
        return pb.CacheGroup(kind=pb.CacheGroup.KIND_CHUNK, span=shape.chunk)
    return pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)
