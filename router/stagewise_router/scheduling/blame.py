"""Finds the request that breaks the ring, if one does.

The requests that were in flight at a failure become suspects. The scheduler runs each suspect alone, and one that
fails again by itself is guilty.
"""

from collections.abc import Iterable

from stagewise_router.requests.request import Chunk, Request
from stagewise_router.requests.states import BlameState

# A stage that crashes names no step, and a crash is seldom a request's doing. So a request becomes a suspect only once
# the same place in it has been in flight at this many losses of a stage, with no progress in between.
_LOSSES_TO_SUSPECT = 3


def assign_blame(chunks: Iterable[Chunk], step_failed: bool) -> Request | None:
    """Record a failure against the requests of these chunks, and return the one that it proves guilty, if any.

    If a step failed, the chunks are that step's. If a stage was lost, they are all that were in flight.
    """
    in_flight: dict[Request, range] = {}
    for request, start, end, _ in chunks:  # A request's chunks follow or overlap each other, so they make one range.
        others = in_flight.get(request, range(start, end))
        in_flight[request] = range(min(start, others.start), max(end, others.stop))
    ran_alone = len(in_flight) == 1
    for request, positions in in_flight.items():
        state = request.blame
        if not step_failed:
            _record_loss(state, positions)
        if ran_alone and state.suspect_until and (step_failed or state.losses > _LOSSES_TO_SUSPECT):
            return request
        if step_failed or state.losses >= _LOSSES_TO_SUSPECT:
            state.suspect_until = max(positions.stop, state.suspect_until)
    return None


def record_progress(request: Request, computed: int) -> None:
    """Note that a request's first `computed` tokens have been round the ring, which clears it if that is far enough."""
    state = request.blame
    if computed > state.furthest:
        state.furthest = computed
        state.losses = 0
    elif computed >= state.place.stop:
        state.losses = 0
    if computed >= state.suspect_until:
        state.suspect_until = 0


def _record_loss(state: BlameState, in_flight: range) -> None:
    """Count a loss that found these positions in flight. If none was in flight at the earlier losses, begin anew."""
    common = range(max(state.place.start, in_flight.start), min(state.place.stop, in_flight.stop))
    if state.losses and common:
        state.losses += 1
        state.place = common
    else:
        state.losses = 1
        state.place = in_flight
