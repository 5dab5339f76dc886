"""The thin driver between the API, the scheduler and the ring. Everything here runs on one event loop."""

import asyncio
import logging
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from stagewise_proto.errors import gib
from stagewise_proto.features import Feature
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.engine.image_feed import ImageFeed
from stagewise_router.engine.stream_traces import StreamTraces
from stagewise_router.engine.streams import GenerationFailed, Overloaded, TokenStream, Unavailable
from stagewise_router.keys.caller import Caller
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.placement.pipeline import Pipeline
from stagewise_router.requests.request import Request
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import DrafterKind, Step
from stagewise_router.scheduling.windows import LogitsNotFinite, NewToken
from stagewise_router.settings import RouterSettings
from stagewise_router.telemetry.metrics import Metrics
from stagewise_router.transport.ring import Ring

_log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 1  # A quiet stream hears from us about this often, so that no proxy closes it.
_DRAIN_POLL_SECONDS = 0.05
_MOST_IMAGE_BYTES = 1 << 30  # For the files of all open requests, which are kept for a recovery.
_SHUTTING_DOWN = "The server is shutting down."
_NO_TOWER = "A stage was lost, and the rest cannot run the vision tower. Leave the images out, or see the log."
_NOT_FINITE = (
    "The model's logits are not finite. "
    "The weights may be damaged, or overflow in this dtype: try --dtype bfloat16 or float32."
)


def _new_cache(pipeline: Pipeline) -> Cache:
    hasher = PrefixHasher(pipeline.fingerprints, pipeline.cache.page_size)
    return Cache(pipeline.plan.model.groups, pipeline.cache.pools, hasher, pipeline.plan.limits.tokens_in_flight)


def _prompt_tokens(requests: Sequence[Request]) -> int:
    """Count the tokens that new requests bring: each prompt once, and the output of those that are resumed."""
    prompts = {id(request.shared): request.prompt_tokens for request in requests}
    return sum(prompts.values()) + sum(len(request.tokens) - request.prompt_tokens for request in requests)


def _image_bytes(requests: Iterable[Request]) -> int:
    images = {image for request in requests for image in request.images}  # Choices share them.
    return sum(len(image.file) for image in images)


def _explain_failure(error: Exception) -> GenerationFailed:
    """Return what to tell the client of a request that has gone wrong. An unexpected error goes to the log instead."""
    if isinstance(error, LogitsNotFinite):
        return GenerationFailed(_NOT_FINITE)
    _log.error("A request failed", exc_info=error)
    return GenerationFailed("The server failed on this request. Its log has the cause.")


class Engine:
    """Passes requests to the scheduler, its steps to the ring, and the sampled tokens to each request's stream."""

    def __init__(
        self,
        settings: RouterSettings,
        pipeline: Pipeline,
        ring: Ring,
        metrics: Metrics,
        traces: StreamTraces | None = None,
    ) -> None:
        self.pipeline = pipeline
        self.ring = ring
        self.scheduler = Scheduler(pipeline.plan.limits, _new_cache(pipeline), ring.epoch)
        self.fault: str | None = None  # Why no ring serves, while that is so.
        self.is_changing = False  # Whether that is a planned change.
        self.refusal: str | None = None  # Why new requests may not even wait, while that is so.
        self.coming_limit: int | None = None  # A lower `max_model_len`, which a planned change is about to bring.
        self.closing = False
        self.recoveries = 0
        self.changes = 0
        self._settings = settings
        self._metrics = metrics
        self._traces = traces
        self._streams: dict[Request, TokenStream] = {}  # One entry for each open request.
        self._images = ImageFeed(self.scheduler, self._streams.keys(), metrics, self._fail, self._feed_ring)
        self._recovery_deadline: asyncio.TimerHandle | None = None

    # The API calls these.

    @property
    def max_model_len(self) -> int:
        """The most tokens that a new request may have. It must fit the next ring too."""
        return self.coming_limit or self.pipeline.max_model_len

    def check_room(self, caller: Caller) -> None:
        """Raise Unavailable, OverLimit or Overloaded unless a new request of this caller may join the queue.

        A full queue still takes a request whose key has less than an equal share of it. So no key can shut others out.
        """
        if self.refusal:
            raise Unavailable(self.refusal)
        caller.account.check(time.perf_counter())
        limit = self._settings.max_queued_requests
        queue, key_name = self.scheduler.queue, caller.key_name
        if self.scheduler.waiting >= limit and queue.waiting_of(key_name) >= queue.equal_share(limit, key_name):
            self._count_refusal(caller)
            raise Overloaded(f"{limit} requests are waiting already. Try again shortly.")

    @contextmanager
    def generate(self, requests: Sequence[Request], request_id: str, caller: Caller) -> Iterator[TokenStream]:
        """Run requests, and yield the stream of their tokens. Leaving the block cancels whatever is left of them."""
        self.check_room(caller)
        if not all(map(self._shorten_to_fit, requests)):
            raise self._too_long()
        if any(map(self._lacks_tower, requests)):
            raise Unavailable(_NO_TOWER)
        self._check_room_for_images(requests, caller)
        stream = TokenStream(request_id, caller)
        caller.account.charge("prompt", _prompt_tokens(requests), stream.started)
        if self._traces:
            self._traces.begin(stream)
        for request in requests:
            self._streams[request] = stream
            self.scheduler.add(request, caller.key_name)
        self._feed_ring()
        caller.account.open_requests += 1
        try:
            yield stream
        finally:
            caller.account.open_requests -= 1
            for request in requests:
                self._end(request, request.finish_reason or "cancelled")
            self._feed_ring()
            stream.log(requests)
            if self._traces:
                self._traces.end(stream, requests)

    def finish(self, request: Request, outcome: str) -> None:
        """End a request whose text is complete. A stop string may do that before the scheduler would."""
        self._end(request, outcome)
        self._feed_ring()

    # The ring calls this.

    def on_event(self, event: pb.Event) -> None:
        """Take a result or late guesses from the last stage, and send the steps that they make possible."""
        if event.HasField("late_guesses"):
            self._receive_guesses(event.late_guesses.chains)
            self._feed_ring()
        else:
            self._on_result(event.result)

    def _on_result(self, result: pb.Result) -> None:
        """Complete the step that this result belongs to, and send the next."""
        if not self.scheduler.expects(result.epoch, result.number):
            return
        now = time.perf_counter()
        step = self.scheduler.in_flight[0]
        if result.scored_ranks:
            wire.record_scores(result, step)
        sampled = wire.SampledTokens(result)
        new_tokens = self.scheduler.complete(sampled.token_ids)
        if result.HasField("drafter"):
            self._receive_report(result.drafter)
        self._feed_ring()
        # The task that writes to the ring is now due to run. All else comes after it, while the stages compute.
        loop = asyncio.get_running_loop()
        loop.call_soon(self._record_step, self.ring, step, result, now, len(new_tokens))
        loop.call_soon(self._deliver, sampled, new_tokens, now)

    # Recovery calls these.

    def assign_blame(self, fault: str, failed_step: int | None) -> None:
        """Hold a fault against the requests in flight, and fail one that it proves to be the cause."""
        if guilty := self.scheduler.assign_blame(failed_step):
            self._fail(guilty, GenerationFailed(f"This request breaks the ring even when it runs alone: {fault}."))

    @property
    def longest_request(self) -> int:
        """The most tokens that an open request has so far."""
        return max((len(request.tokens) for request in self._streams), default=0)

    def count_outgrowing(self, limit: int) -> int:
        """Count the open requests that may come to have more than `limit` tokens."""
        return sum(request.token_limit > limit for request in self._streams if not request.finish_reason)

    def pause(self, fault: str, seconds_ago: float, is_change: bool = False) -> None:
        """Make requests wait for a ring that stopped `seconds_ago`. They fail when the recovery timeout is over."""
        if self._recovery_deadline:  # A change that fails becomes a recovery.
            self._recovery_deadline.cancel()
        self.fault = fault
        self.is_changing = is_change
        self._images.stop()
        self.scheduler.interrupt()
        timeout = self._settings.recovery_timeout
        reason = f"The ring has not recovered in {timeout:g} s: {fault}. Bring that stage back, and try again."
        if is_change:
            reason = f"The ring is still {fault} after {timeout:g} s. Try again when /health answers 200."
        self._recovery_deadline = asyncio.get_running_loop().call_later(timeout - seconds_ago, self._refuse_all, reason)

    def resume(self, pipeline: Pipeline, ring: Ring) -> None:
        """Go on with the waiting requests, on a new ring."""
        if self._recovery_deadline:
            self._recovery_deadline.cancel()
        cache = self.scheduler.cache if pipeline.has_cache_of(self.pipeline) else _new_cache(pipeline)
        self.pipeline = pipeline
        self.ring = ring
        self.fault = None
        if not self.closing:
            self.refusal = None
        if self.is_changing:
            self.changes += 1
        else:
            self.recoveries += 1
            self._metrics.recoveries.inc()
        self.is_changing = False
        self.coming_limit = None
        if count := self.count_outgrowing(self.max_model_len):
            _log.warning("The new ring limits %d open requests to %d tokens each.", count, self.max_model_len)
        for request in list(self._streams):
            if not request.finish_reason and not self._shorten_to_fit(request):
                self._fail(request, self._too_long())
            elif not request.finish_reason and self._lacks_tower(request):
                self._fail(request, Unavailable(_NO_TOWER))
        self.scheduler.resume(ring.epoch, pipeline.plan.limits, cache)
        self._feed_ring()

    # The router calls these.

    async def keep_streams_alive(self) -> NoReturn:
        """Wake each quiet stream now and then, so that the API sends its client a keep-alive comment."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            for stream in set(self._streams.values()):
                stream.tick()

    async def drain(self) -> None:
        """Refuse new requests, and wait for the open ones to end."""
        self.closing = True
        self.refusal = _SHUTTING_DOWN
        while self._streams:  # noqa: ASYNC110 (it happens once, so polling is simpler than an event)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def stop(self) -> None:
        """Fail every open request at once."""
        self.closing = True
        self._images.stop()
        self.scheduler.interrupt()
        self._refuse_all(_SHUTTING_DOWN)

    def _receive_report(self, report: pb.DrafterReport) -> None:
        policy = self.scheduler.draft_policy
        if report.error:
            _log.error("The drafter has failed, so the ring goes on without it: %s", report.error)
            policy.has_drafter = False
        policy.time_drafter(report.pass_seconds)
        self._receive_guesses(report.chains)

    def _receive_guesses(self, chains: Iterable[pb.GuessChain]) -> None:
        for chain in chains:
            guesses, probabilities = array("i", chain.token_ids), array("f", chain.probabilities)
            self.scheduler.receive_guesses(chain.stream, chain.position, guesses, probabilities)

    def _feed_ring(self) -> None:
        """Send every step that the scheduler has ready, and cancel those that have become stale."""
        scheduler = self.scheduler
        earlier_preemptions = scheduler.preemptions
        while step := scheduler.schedule():
            try:
                self._send(step)
            except Exception:
                self._send_without_faulty_requests(step)
        self._images.feed(self.ring)
        if scheduler.newly_stale:
            self.ring.cancel(scheduler.newly_stale)
            scheduler.newly_stale.clear()
        if scheduler.preemptions > earlier_preemptions:
            self._metrics.preemptions.inc(scheduler.preemptions - earlier_preemptions)

    def _encode(self, step: Step) -> pb.Step:
        repeated_bits = self.ring.last_stage_has(Feature.REPEATED_BITS)
        next_tokens = self.pipeline.plan.limits.drafter is DrafterKind.PREDICTION_LAYER
        message = wire.encode(step, self.scheduler.cache, repeated_bits, next_tokens)
        if self.pipeline.plan.tower:
            wire.add_images(message, step, self.scheduler.images)
        return message

    def _send(self, step: Step) -> None:
        self.ring.send(self._encode(step), int(step.work.tokens), step.prompt_tokens)

    def _send_without_faulty_requests(self, step: Step) -> None:
        """Find the requests that keep a step from being encoded, fail them, and send the rest of the step."""
        errors: dict[Request, Exception] = {}
        for chunk in step.chunks:
            try:
                self._encode(replace(step, chunks=[chunk], decodes=0))
            except Exception as error:
                errors[chunk.request] = error
        if rest := self.scheduler.retract(errors):
            self._send(rest)
        for request, error_of_request in errors.items():
            self._fail(request, _explain_failure(error_of_request))

    def _record_step(self, ring: Ring, step: Step, result: pb.Result, returned: float, generated: int) -> None:
        trip = ring.record_trip(result, returned)
        if not result.cancelled:
            times = ring.timeline.unqueued_times(self.pipeline.plan.limits.lanes, result.drafter.seconds)
            self.scheduler.observe(step, times.bottleneck, times.trip)
        self._metrics.record_trip(trip, ring.addresses, generated, step.waiting_streams)
        if self._traces and not result.cancelled:
            self._traces.record(step, trip, ring.addresses, self._streams)

    def _deliver(self, sampled: wire.SampledTokens, new_tokens: list[NewToken], now: float) -> None:
        for row, request, finish_reason in new_tokens:
            stream = self._streams.get(request)
            if stream is None:  # Its client has gone meanwhile.
                continue
            if request.scheduling.failure:
                self._fail(request, _explain_failure(request.scheduling.failure))
            elif request.grammar and request.grammar.error:
                self._fail(request, GenerationFailed(f"The output format is too complex: {request.grammar.error}"))
                self._feed_ring()  # Its pages may be what another request waits for.
            else:
                self._record_latency(request, stream, now)
                stream.caller.account.charge("output", 1, now)
                stream.put(request, sampled.token(row, request, finish_reason))

    def _record_latency(self, request: Request, stream: TokenStream, now: float) -> None:
        previous = stream.last_token_at.get(request)
        stream.last_token_at[request] = now
        if previous is None:
            stream.first_token_at = stream.first_token_at or now
            self._metrics.record_first_token(now - stream.started, request.prompt_tokens, request.cached_tokens or 0)
        elif now > previous:  # The tokens of an accepted draft come together, and count as one delivery.
            self._metrics.token_gap.observe(now - previous)

    def _shorten_to_fit(self, request: Request) -> bool:
        """Limit a request to what the cache holds, which may be less after a recovery. Say whether it can go on."""
        request.shorten(self.max_model_len)
        return len(request.tokens) < self.max_model_len

    def _check_room_for_images(self, requests: Sequence[Request], caller: Caller) -> None:
        """Raise Overloaded if images fill their memory, unless the caller's key has less than an equal share of it."""
        if not any(request.images for request in requests):
            return
        if _image_bytes([*self._streams, *requests]) <= _MOST_IMAGE_BYTES:
            return
        own = [request for request in self._streams if request.scheduling.key_name == caller.key_name]
        if _image_bytes([*own, *requests]) > self.scheduler.queue.equal_share(_MOST_IMAGE_BYTES, caller.key_name):
            self._count_refusal(caller)
            raise Overloaded(f"The images of open requests fill {gib(_MOST_IMAGE_BYTES)}. Try again shortly.")

    def _count_refusal(self, caller: Caller) -> None:
        self._metrics.outcomes["refused"] += 1
        caller.account.refusals["queue"] += 1

    def _lacks_tower(self, request: Request) -> bool:
        return bool(request.images) and self.pipeline.plan.tower is None

    def _too_long(self) -> Unavailable:
        limit = self.max_model_len
        return Unavailable(
            f"A stage was lost, and the rest hold only {limit} tokens a request. Shorten it, or add hosts."
        )

    def _refuse_all(self, reason: str) -> None:
        self.refusal = reason
        for request in list(self._streams):
            self._fail(request, Unavailable(reason))

    def _fail(self, request: Request, error: Exception) -> None:
        self._streams[request].fail(error)
        self._end(request, "error")

    def _end(self, request: Request, outcome: str) -> None:
        """Take a request out of the scheduler and count its outcome, unless it has ended already."""
        stream = self._streams.pop(request, None)
        if stream is None:
            return
        self.scheduler.cancel(request)
        self._images.stop_if_unwanted(request)
        stream.outcomes.add(outcome)
        self._metrics.outcomes[outcome] += 1
        stream.caller.account.outcomes[outcome] += 1
        if outcome in ("stop", "length"):
            self._metrics.whole_request.observe(time.perf_counter() - stream.started)
