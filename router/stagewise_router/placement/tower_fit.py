"""Decides whether there is room for a vision tower. A router and `stagewise plan` follow the same rule."""

from stagewise_proto.errors import StagewiseError, gib
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.sizing import DoesNotFit
from stagewise_router.settings import RouterSettings

# A tower that nobody asked for must leave this share of the longest request. Any tower takes some memory from the
# cache, so a stricter rule would turn images off wherever the cache is what limits a request.
_LEAST_SHARE_OF_LONGEST_REQUEST = 1 / 2


def check_room_for_tower(settings: RouterSettings, plan: Plan, text_only: Plan) -> None:
    """Raise unless a plan's tower fits, given the plan for the same hosts without it."""
    size = gib(plan.model.tower_bytes)
    try:
        longest = plan.longest_request(settings.gpu_memory_utilization)
    except DoesNotFit as error:
        raise StagewiseError(
            f"The vision tower needs {size} on the first stage, with room for its largest image. {error} "
            "Or make images smaller with --mm-processor-kwargs."
        ) from error
    if settings.image_limit is not None:
        return
    if longest < _LEAST_SHARE_OF_LONGEST_REQUEST * text_only.longest_request(settings.gpu_memory_utilization):
        raise StagewiseError(
            f"The vision tower's {size} would limit requests to {longest} tokens. "
            "To accept that, give --limit-mm-per-prompt."
        )
