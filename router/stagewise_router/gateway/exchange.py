"""Sees one request through, on as many routers in turn as that takes."""

import asyncio
import logging
from http import HTTPStatus

import aiohttp

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.relay.relay_frames import FRAMES_TYPE, JOURNAL_HEADER, FrameKind, FrameReader
from stagewise_router.gateway.client_reply import ClientReply
from stagewise_router.gateway.fleet import Fleet
from stagewise_router.gateway.forwarded_request import ForwardedRequest, PlainAnswer, cors_headers
from stagewise_router.gateway.gateway_metrics import GatewayMetrics
from stagewise_router.gateway.itinerary import Itinerary
from stagewise_router.gateway.prompt_outline import PromptOutline
from stagewise_router.gateway.replica import Replica, ReplicaState
from stagewise_router.gateway.replica_choice import choose

_log = logging.getLogger(__name__)
# A proxy in front of a router answers with the first or the last of these while that router is away.
_UNAVAILABLE = HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT


class Exchange:
    """One client's request, from its first router to the end of its reply."""

    def __init__(
        self,
        request: ForwardedRequest,
        outline: PromptOutline,
        reply: ClientReply,
        fleet: Fleet,
        metrics: GatewayMetrics,
        recovery_timeout: float,
    ) -> None:
        self._request = request
        self._outline = outline
        self._reply = reply
        self._fleet = fleet
        self._metrics = metrics
        self._itinerary = Itinerary(recovery_timeout)
        self._answer: PlainAnswer | None = None  # One that is the client's, whatever its status.
        self._refusal: PlainAnswer | None = None  # The latest one. It is the client's if no other router does better.

    async def run(self) -> None:
        """Send the client the reply, or the reason why there is none."""
        try:
            while not (self._answer or self._reply.is_complete):
                if replica := await self._next_replica():
                    await self._attempt(replica)
                elif self._refusal and not self._reply.has_begun:
                    self._answer = self._refusal
                else:
                    raise self._refusal.as_error() if self._refusal else self._no_router()
        except ApiError as error:
            _log.warning("Request failed: %s", error.message, extra={"facts": {"request_id": self._request.id}})
            self._metrics.failures.inc()
            await self._reply.fail(error)
            return
        if self._answer:
            await self._reply.send_whole(self._answer.status, self._answer.headers, self._answer.body)
        else:
            await self._reply.flush()

    async def _next_replica(self) -> Replica | None:
        """Return the router to try next, and wait for one if need be. Return None if there is no hope of one."""
        while True:
            replicas = self._fleet.of_model(self._outline.model)
            if candidates := self._itinerary.candidates(replicas):
                by_usage = {replica.usage: replica for replica in candidates}
                return by_usage[choose(list(by_usage), self._outline)]
            # A router that is down has lost its store, so there is no point in waiting for it.
            seeks_stored = self._refusal is not None and self._refusal.is_about_the_store(self._request.path)
            if not self._itinerary.is_worth_waiting(replicas, only_if_up=seeks_stored and not self._reply.journal):
                return None
            await self._reply.keep_alive()
            await self._fleet.wait_for_probe()

    async def _attempt(self, replica: Replica) -> None:
        """Let one router carry the request until it has answered, is lost, or had better be left."""
        self._itinerary.begin(replica)
        self._metrics.requests.labels(replica.url).inc()
        interruption = asyncio.timeout(None)

        def reconsider() -> None:
            if (replica.is_silent or self._has_better_than(replica)) and interruption.when() is None:
                interruption.reschedule(asyncio.get_running_loop().time())

        replica.usage.own_requests += 1
        try:
            async with interruption:
                replica.watchers.add(reconsider)
                await self._send_to(replica)
        except aiohttp.ClientConnectorError:
            self._itinerary.note_unreachable(replica)
        except aiohttp.ClientError:
            self._leave(replica, "lost")
        except TimeoutError:
            self._leave(replica, "silent" if replica.state is ReplicaState.DOWN else replica.state)
        finally:
            replica.watchers.discard(reconsider)
            replica.usage.own_requests -= 1

    async def _send_to(self, replica: Replica) -> None:
        request, journal = self._request, self._reply.journal
        headers = *request.headers, (JOURNAL_HEADER, str(len(journal)))
        async with replica.request(request.method, request.target, headers, bytes(journal) + request.body) as response:
            if response.headers.get("content-type") == FRAMES_TYPE:
                await self._relay(replica, response)
            else:
                self._take_plain_answer(replica, await PlainAnswer.read(response))

    async def _relay(self, replica: Replica, response: aiohttp.ClientResponse) -> None:
        """Pass on a router's frames until its response ends."""
        reply, reader = self._reply, FrameReader()
        reply.start_attempt(cors_headers(response))
        self._refusal = None
        async for data in response.content.iter_any():
            for kind, payload in reader.feed(data):
                if kind == FrameKind.GIVE_UP:
                    self._itinerary.note_refusal(replica)
                    self._refusal = PlainAnswer.of_error(_unavailable(payload.decode()), self._request.path)
                    self._leave(replica, "gave_up")
                    return
                reply.take(kind, payload)
                if kind == FrameKind.TOKENS or kind == FrameKind.NOTE:
                    self._itinerary.note_progress(has_tokens=kind == FrameKind.TOKENS)
            if not reply.is_complete:  # The rest is sent once this connection is back in the pool.
                await reply.flush()
        if not reply.is_complete:
            raise aiohttp.ClientPayloadError

    def _take_plain_answer(self, replica: Replica, answer: PlainAnswer) -> None:
        """Decide whether an answer is the client's, or whether another router may do better."""
        was_accepted = bool(self._reply.journal)
        if was_accepted and answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._itinerary.note_busy(replica)
        elif was_accepted or answer.status in _UNAVAILABLE:
            self._itinerary.note_refusal(replica)
        elif answer.is_about_the_store(self._request.path):
            self._itinerary.note_refusal(replica, doubt=False)
        else:
            self._answer = answer
            return
        self._refusal = answer

    def _has_better_than(self, replica: Replica) -> bool:
        if not replica.should_be_left or not self._reply.is_resumable:
            return False
        others = self._itinerary.candidates(self._fleet.of_model(self._outline.model))
        return any(each.state is ReplicaState.SERVING and each.vocabulary == replica.vocabulary for each in others)

    def _leave(self, replica: Replica, reason: str) -> None:
        """Note that a router has not finished the request, and raise an error if no other can."""
        if self._reply.is_complete or self._answer:
            return
        if not self._reply.is_resumable:
            raise _unavailable("Its router was lost, and the reply is too large to resume. Ask for fewer logprobs.")
        if reason in ("lost", "silent"):
            self._itinerary.note_loss(replica)
        self._metrics.moves.labels(reason).inc()
        facts = {"request_id": self._request.id, "router": replica.url, "reason": str(reason)}
        _log.info("Moving a request", extra={"facts": facts})

    def _no_router(self) -> ApiError:
        return _unavailable(f"No router can serve the model. {self._fleet.describe(self._outline.model)}")


def _unavailable(message: str) -> ApiError:
    return ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE, code="unavailable")
