"""The thin driver between the API, the scheduler and the ring. Everything here runs on one event loop."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router import wire
from stagewise_router.cache import Cache
from stagewise_router.metrics import Metrics
from stagewise_router.pages import PrefixHasher
from stagewise_router.request import Request
from stagewise_router.ring import Ring, RingBroken
from stagewise_router.scheduler import Scheduler
from stagewise_router.startup import Pipeline

_log = logging.getLogger(__name__)


class Unavailable(Exception):
    """The ring cannot serve."""


class GenerationFailed(Exception):
    """One request went wrong, and no other."""


class TokenStream:
    """Unbounded, so that a slow client never holds up the ring. `max_tokens` bounds it in practice."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self._tokens: list[wire.Token] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, token: wire.Token) -> None:
        self._tokens.append(token)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def take(self) -> list[wire.Token]:
        """Every token since the last call, and at least one."""
        while not self._tokens:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        tokens, self._tokens = self._tokens, []
        return tokens


class Engine:
    def __init__(self, pipeline: Pipeline, ring: Ring, metrics: Metrics) -> None:
        self.pipeline = pipeline
        self.fault: str | None = None
        hasher = PrefixHasher(pipeline.fingerprints, pipeline.page_size)
        cache = Cache(pipeline.groups, pipeline.pools, hasher, pipeline.limits.tokens_in_flight)
        self.scheduler = Scheduler(pipeline.limits, cache)
        self._ring, self._metrics = ring, metrics
        self._streams: dict[Request, TokenStream] = {}
        metrics.watch(self.scheduler)
        metrics.up.set(1)

    async def run(self) -> None:
        try:
            await self._ring.run(self._on_result)
        except RingBroken as error:
            error.stage.state = "failed"
            self.stop(f"The ring is broken: {error}. Restart the server, and that stage if it is down.")
            _log.error("%s", self.fault)

    def stop(self, reason: str) -> None:
        """End every request with `reason`, and refuse new ones."""
        self.fault = self.fault or reason
        self._metrics.up.set(0)
        for request in list(self._streams):
            self._fail(request, Unavailable(reason))

    @contextmanager
    def generate(self, request: Request) -> Iterator[TokenStream]:
        """Leaving the block cancels whatever is left of the request."""
        if self.fault:
            raise Unavailable(self.fault)
        self._streams[request] = stream = TokenStream()
        self.scheduler.add(request)
        self._feed_ring()
        try:
            yield stream
        finally:
            if request in self._streams:
                self._end(request, request.finish_reason or "cancelled")
                self._feed_ring()

    def _feed_ring(self) -> None:
        preemptions = self.scheduler.preemptions
        while not self.fault and (step := self.scheduler.schedule()):
            self._ring.send(wire.encode(step, self._ring.epoch, self.scheduler.cache.groups))
        self._metrics.preemptions.inc(self.scheduler.preemptions - preemptions)

    def _on_result(self, result: pb.Result) -> None:
        sampled = wire.Sampled(result)
        advanced = self.scheduler.complete(sampled.token_ids)
        self._feed_ring()
        # The ring's writer is now due to run. Clients are served after it, while the stages compute.
        asyncio.get_running_loop().call_soon(self._deliver, result, sampled, advanced)

    def _deliver(self, result: pb.Result, sampled: wire.Sampled, advanced: list[tuple[int, Request]]) -> None:
        self._metrics.record_step(result.timings)
        self._metrics.generation_tokens.inc(len(advanced))
        for row, request in advanced:
            if stream := self._streams.get(request):
                token = sampled.token(row, request)
                if not math.isfinite(token.logprob):
                    remedy = "The weights may be damaged, or overflow in this dtype: try --dtype bfloat16 or float32."
                    self._fail(request, GenerationFailed(f"The model's logits are not finite. {remedy}"))
                    continue
                if len(request.tokens) == request.prompt_tokens + 1:
                    self._metrics.first_token.observe(time.monotonic() - stream.started)
                    self._metrics.prompt_tokens.inc(request.prompt_tokens)
                    self._metrics.cached_tokens.inc(request.cached_tokens or 0)
                stream.put(token)

    def _fail(self, request: Request, error: Exception) -> None:
        self._streams[request].fail(error)
        self._end(request, "error")
        self._feed_ring()

    def _end(self, request: Request, outcome: str) -> None:
        del self._streams[request]
        self.scheduler.cancel(request)
        self._metrics.requests.labels(outcome).inc()
