"""Decides how many steps are in flight, and what goes into each.

A stage computes one step at a time, so it takes several steps to keep a ring busy. The cost model measures how many,
and calls that the ring's *depth*. More steps than that would only queue, and each reads all the weights again.

Decoding requests are therefore divided into about `depth` microbatches, which follow each other round the ring. Prompts
are cut into chunks that ride along in the same steps. Every stream waits for those steps, so a chunk is limited by
the time that it adds, as well as by its tokens.
"""

import math
from collections.abc import Sequence

from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.limits import MAX_DRAFTING_REQUESTS
from stagewise_router.kv.cache import Cache
from stagewise_router.requests.request import Chunk, Request
from stagewise_router.scheduling.cost_model import CostModel, Prices, Work
from stagewise_router.scheduling.draft_prices import mean_context
from stagewise_router.scheduling.image_pool import ImagePool
from stagewise_router.scheduling.speculation import DraftPolicy
from stagewise_router.scheduling.step import SchedulerLimits, Step

# How many steps are in flight.
_DEPTH_DISCOUNT = 0.95  # The depth is rounded up to whole steps. This keeps a noisy 4.1 from becoming 5.
# With no queue, an idle gap below this share of a step stays unfilled, so that steps do not queue.
_SMALLEST_GAP = 0.25
_EXTRA_DEPTH_WITH_QUEUE = 0.1  # With a queue, throughput comes first. This share of extra steps fills uneven gaps.

# How decodes are divided. Each microbatch reads all the weights, so here the depth is rounded down, unless it is this
# close to the next whole number. A step in flight beyond the microbatches holds only prompts.
_ROUND_UP_WITHIN = 0.25

# How much of the prompts a step takes.
_MOST_SLOWDOWN = 2.75  # Prompts may make a step take this many times as long as its decodes would by themselves.
_TRIPS_TO_SPREAD_OVER_WITH_QUEUE = 6  # With a queue, prompts never run out, so steps of equal size matter most.

# Lower bounds on a step's prompt tokens, each as a share of the most tokens in a step.
_EFFICIENT_SHARE = 1 / 4  # With fewer, a step spends much of its time just reading the weights.
_LEAST_SHARE_BESIDE_STREAMS = 1 / 32  # The time limit never goes below this, so prompts always make headway.
_LEAST_SHARE_WHEN_SPREAD = 1 / 128  # Spreading never goes below this, so the end of a prompt does not trickle.


class Batcher:
    """Makes steps out of the requests that hold pages. `queued` is always how many others wait to be admitted."""

    def __init__(self, limits: SchedulerLimits, cache: Cache, images: ImagePool) -> None:
        self.cost_model = CostModel(limits.lanes, limits.stages)
        self._limits = limits
        self._cache = cache
        self._images = images
        self.draft_policy = DraftPolicy(limits, cache, self.cost_model)

    def has_room(self, in_flight: Sequence[Step], running: Sequence[Request], queued: int) -> bool:
        """Say whether the ring should get another step now."""
        most_steps = self._steps_to_fill_the_ring(queued)
        steps = len([step for step in in_flight if not step.is_ahead])  # Mere guesses must hold up no real token.
        if steps == most_steps and self._wants_an_extra_step(running):
            most_steps += 1
        return steps < most_steps and self._free_tokens(in_flight) > 0

    def shape(
        self, requests: Sequence[Request], in_flight: Sequence[Step], queued: int
    ) -> tuple[list[Chunk], list[Chunk]]:
        """Return the next step's decodes and its prompt chunks, and count them as scheduled."""
        free_tokens = self._free_tokens(in_flight)
        if self._cache.has_recurrent_group:
            _recompute_as_prompts_if_busy(requests, free_tokens, queued)
        decoding = [request for request in requests if request.scheduling.decoding]
        prefilling = [request for request in requests if not request.scheduling.decoding]

        # First one microbatch of decodes, unless all microbatches are in flight already.
        microbatches = min(int(self._depth(queued) + _ROUND_UP_WITHIN), self._steps_to_fill_the_ring(queued))
        microbatch_size = ceil_div(len(decoding), microbatches)
        microbatch = []
        if len([step for step in in_flight if step.decodes and not step.is_ahead]) < microbatches:
            microbatch = _longest_waiting(decoding, min(microbatch_size, free_tokens))
        free_tokens -= _backlog(microbatch)

        # With no prompt to compute, the rest of the step may go to drafts.
        if not prefilling:
            if not queued:
                self.draft_policy.add_drafts(microbatch, free_tokens)
            return [_take(request, request.unscheduled_tokens) for request in microbatch], []

        # Otherwise it goes to prompts, within a limit on tokens and a limit on time.
        # Steps of equal size keep a loaded ring full. With a stream or none to a step, the prompts' speed matters more.
        if microbatch_size > 1:
            # Prompt tokens may also take the places of decodes that are missing from this microbatch.
            unfilled_places = microbatch_size - len(microbatch)
            free_tokens = min(free_tokens, self._even_share(prefilling, queued) + unfilled_places)
        seconds = self._tolerable_delay(decoding, microbatch_size, len(prefilling) + queued)
        return [_take(request, 1) for request in microbatch], self._prompt_chunks(prefilling, free_tokens, seconds)

    def window_ahead(self, running: Sequence[Request], in_flight: Sequence[Step]) -> Chunk | None:
        """Return a window that continues a stream in flight, if the ring has nothing else to do, and schedule it."""
        if len(running) > MAX_DRAFTING_REQUESTS:
            return None
        if not all(request.scheduling.decoding and request.unscheduled_tokens <= 0 for request in running):
            return None
        stale_steps = sum(request.draft.stale_steps for request in running)
        if len(in_flight) - stale_steps >= self._steps_to_fill_the_ring(queued=0):
            return None
        for request in running:
            if length := self.draft_policy.add_window_ahead(request, self._free_tokens(in_flight)):
                state = request.scheduling
                state.scheduled += length
                state.in_flight += 1
                return Chunk(request, state.scheduled - length, state.scheduled, samples=length)
        return None

    def _depth(self, queued: int) -> float:
        depth = self.cost_model.depth
        if queued:
            depth += _EXTRA_DEPTH_WITH_QUEUE * (depth - 1)  # A ring of depth 1 has no gaps to fill.
        return depth

    def _steps_to_fill_the_ring(self, queued: int) -> int:
        steps = _DEPTH_DISCOUNT * self._depth(queued)
        if not queued:
            steps -= _SMALLEST_GAP
        return max(self._limits.lanes, math.ceil(steps))

    def _wants_an_extra_step(self, running: Sequence[Request]) -> bool:
        """Say whether an extra step should wait at the first stage, to keep that stage busy while the router works.

        An extra step lengthens every stream's gap between tokens, so there is one only while no request is decoding.
        Stages that share a lane have a step waiting in any case.
        """
        if self._limits.lanes < self._limits.stages:
            return False
        return not any(request.scheduling.decoding for request in running)

    def _free_tokens(self, in_flight: Sequence[Step]) -> int:
        """Return the most tokens that the next step may have."""
        tokens_in_flight = sum(int(step.work.tokens) for step in in_flight)
        return min(self._limits.tokens, self._limits.tokens_in_flight - tokens_in_flight)

    def _even_share(self, prefilling: Sequence[Request], queued: int) -> int:
        """Return a step's share of the prompt tokens, if they are spread evenly over the coming steps.

        Steps cannot overtake each other, so all streams go round at the pace of the longest.
        """
        trips = _TRIPS_TO_SPREAD_OVER_WITH_QUEUE if queued else 1
        # The steps to come are this one, and in each trip the others that are in flight beside it.
        steps = 1 + trips * (self.cost_model.depth - 1)
        return max(math.ceil(_backlog(prefilling) / steps), int(self._limits.tokens * _LEAST_SHARE_WHEN_SPREAD))

    def _tolerable_delay(self, decoding: Sequence[Request], microbatch_size: int, awaiting_first_token: int) -> float:
        """Return the seconds that prompt chunks may add to a step, for the sake of the streams that are running."""
        prices = self.cost_model.prices()
        if not decoding or not prices:
            return math.inf
        decodes_alone = Work(tokens=microbatch_size, context=microbatch_size * mean_context(decoding))
        # When more requests wait for a first token than are streaming, the streams give way in proportion.
        slowdown = _MOST_SLOWDOWN * max(1, awaiting_first_token / len(decoding))
        seconds_to_add = prices.bottleneck.seconds(decodes_alone) * (slowdown - 1)
        # A step that has any prompt chunk runs on other kernels, which costs a fixed time before the first token.
        return seconds_to_add - prices.bottleneck.ragged

    def _prompt_chunks(self, prefilling: Sequence[Request], tokens: int, seconds: float) -> list[Chunk]:
        """Take chunks of the first prompts, with at most `tokens` in all, that add about `seconds` at most."""
        # Cut the prompts so that every lane gets a step to work on, but not so finely that steps become inefficient.
        for_each_lane = ceil_div(_backlog(prefilling), self._limits.lanes)
        tokens = min(tokens, max(for_each_lane, int(self._limits.tokens * _EFFICIENT_SHARE)))
        if prices := self.cost_model.prices():
            return self._chunks_within_time(prefilling, tokens, seconds, prices.bottleneck)

        chunks = []  # No step has been timed yet, so only the tokens count.
        for request in prefilling:
            if not tokens:
                break
            count = min(tokens, self._longest_chunk(request))
            chunks.append(_take(request, count))
            tokens -= count
        return chunks

    def _chunks_within_time(
        self, prefilling: Sequence[Request], tokens: int, seconds: float, prices: Prices
    ) -> list[Chunk]:
        """Take prompt chunks as `_prompt_chunks` does, by the prices at the ring's bottleneck."""
        streams_are_running = math.isfinite(seconds)
        least_share = _LEAST_SHARE_BESIDE_STREAMS if streams_are_running else _EFFICIENT_SHARE
        guaranteed = min(tokens, max(1, int(self._limits.tokens * least_share)))  # These go in, whatever they cost.
        # Attention costs more late in a prompt. Allowing only the time of a chunk at position 0 keeps steps equal.
        seconds = min(seconds, prices.chunk_seconds(0, tokens))

        chunks = []
        for request in prefilling:
            start = request.scheduling.scheduled
            affordable = max(guaranteed, prices.tokens_within(start, seconds))
            count = min(tokens, affordable, self._longest_chunk(request))
            if not count:
                break
            chunks.append(_take(request, count))
            if count == affordable:  # The time is used up, and what is left would buy the next prompt only a sliver.
                break
            tokens -= count
            guaranteed = max(0, guaranteed - count)
            seconds -= prices.chunk_seconds(start, count)
        return chunks

    def _longest_chunk(self, request: Request) -> int:
        """Count the tokens up to the prompt's end, a recurrent state's snapshot, or an image that is not ready."""
        tokens = self._cache.chunk_limit(request) - request.scheduling.scheduled
        return min(tokens, self._images.ready_tokens(request)) if request.images else tokens


def _longest_waiting(decoding: Sequence[Request], count: int) -> list[Request]:
    """Return up to `count` of the requests that wait for a step, those first whose last step came back earliest.

    In any other order, some request could be passed over at every step.
    """
    idle = [request for request in decoding if request.scheduling.in_flight == request.draft.stale_steps]
    if len(idle) > count:
        idle.sort(key=lambda request: request.scheduling.last_step)
    return idle[:count]


def _recompute_as_prompts_if_busy(requests: Sequence[Request], free_tokens: int, queued: int) -> None:
    """Treat the tokens that a rewound state must compute again as a prompt, unless a step of decodes has room."""
    is_quiet = not queued and all(request.scheduling.decoding for request in requests)
    if is_quiet and sum(max(0, request.unscheduled_tokens) for request in requests) <= free_tokens:
        return
    for request in requests:
        if request.unscheduled_tokens > 1:
            request.scheduling.decoding = False


def _backlog(requests: Sequence[Request]) -> int:
    """Count the tokens of these requests that are still to be scheduled."""
    return sum(request.unscheduled_tokens for request in requests)


def _take(request: Request, count: int) -> Chunk:
    """Schedule a request's next `count` tokens, and its draft if it has one."""
    state = request.scheduling
    start = state.scheduled
    state.scheduled += count
    state.in_flight += 1
    state.decoding = state.scheduled == len(request.tokens)
    if not state.decoding:
        return Chunk(request, start, state.scheduled, samples=0)
    guesses = len(request.draft.guesses)
    state.scheduled += guesses
    return Chunk(request, start, state.scheduled, samples=1 + guesses)  # After its last token, and after each guess.
