"""A small scheduler, with no ring behind it."""

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits
from support.simulation import CHUNK, FULL, PAGE, WINDOW


def make_scheduler(
    stages=1, lanes=None, tokens=16, sequences=16, pages=64, kinds=(FULL,), draft_tokens=0, drafter=None
):
    limits = SchedulerLimits(stages, lanes or stages, tokens, sequences, draft_tokens, drafter)
    groups = [pb.CacheGroup(kind=kind, span=32 * (kind in (WINDOW, CHUNK))) for kind in kinds]
    pools = pages if isinstance(pages, list) else [pages] * len(groups)
    return Scheduler(limits, Cache(groups, pools, PrefixHasher([b"rank"], PAGE), limits.tokens_in_flight))
