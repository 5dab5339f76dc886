"""Says what each kind of cache group keeps. The router and the stages share this, since they must agree exactly."""

from collections.abc import Sequence

from stagewise_proto.v1 import stage_pb2 as pb


def is_recurrent(group: pb.CacheGroup) -> bool:
    """Say whether the group keeps one state for each sequence, and not an entry for each token."""
    return group.kind == pb.CacheGroup.KIND_RECURRENT


def full_group_index(groups: Sequence[pb.CacheGroup]) -> int:
    """Return the index of the full group. If there is none, return the index at which a drafter adds one."""
    kinds = [group.kind for group in groups]
    return kinds.index(pb.CacheGroup.KIND_FULL) if pb.CacheGroup.KIND_FULL in kinds else len(kinds)


def kind_name(group: pb.CacheGroup) -> str:
    """Return "full", "window", "chunk" or "recurrent", whichever kind the group is."""
    return pb.CacheGroup.Kind.Name(group.kind).removeprefix("KIND_").lower()


def first_visible(group: pb.CacheGroup, position: int) -> int:
    """Return the earliest position that the token at `position` attends to."""
    if group.kind == pb.CacheGroup.KIND_WINDOW:
        return max(0, position - group.span + 1)
    if group.kind == pb.CacheGroup.KIND_CHUNK:
        return position - position % group.span
    return 0
