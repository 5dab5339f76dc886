"""Sees one request through, on as many routers in turn as that takes."""

import logging
from contextlib import ExitStack, closing
from http import HTTPStatus

from stagewise_router.api.api_errors import ApiError, unavailable
from stagewise_router.api.relay.relay_frames import FrameKind
from stagewise_router.gateway.client_reply import ClientReply
from stagewise_router.gateway.fleet import Fleet
from stagewise_router.gateway.forwarded_request import ForwardedRequest, PlainAnswer
from stagewise_router.gateway.gateway_metrics import GatewayMetrics
from stagewise_router.gateway.itinerary import Itinerary
from stagewise_router.gateway.leg import Leg, RouterLost, RouterUnreachable
from stagewise_router.gateway.prompt_outline import PromptOutline
from stagewise_router.gateway.replica import Replica, ReplicaState
from stagewise_router.gateway.replica_choice import choose

_log = logging.getLogger(__name__)
# A proxy in front of a router answers with these while that router is away.
_PROXY_ERRORS = HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT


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
        self._refusal: PlainAnswer | None = None  # It is the client's if no other router does better.

    async def run(self) -> None:
        """Send the client the reply, or the reason why there is none."""
        try:
            while not (self._answer or self._reply.is_complete):
                if replica := await self._next_replica():
                    leg = await self._open(replica)
                    while leg:
                        leg = await self._relay(leg)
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

    async def _next_replica(self) -> Replica | None:
        """Return the router to try next, and wait for one if need be. Return None if there is no hope of one."""
        while True:
            replicas = self._fleet.of_model(self._outline.model)
            if candidates := self._itinerary.candidates(replicas):
                return self._choose(candidates)
            if not self._itinerary.is_worth_waiting(replicas):
                return None
            await self._reply.keep_alive()
            await self._fleet.wait_for_probe()

    def _choose(self, candidates: list[Replica]) -> Replica:
        by_usage = {replica.usage: replica for replica in candidates}
        return by_usage[choose(list(by_usage), self._outline)]

    async def _open(self, replica: Replica) -> Leg | None:
        """Send the request to a router. Return the open leg if it answers in frames, and otherwise note the outcome."""
        self._metrics.requests.labels(replica.url).inc()
        with ExitStack() as unless_accepted:
            leg = unless_accepted.enter_context(closing(Leg(replica)))
            try:
                answer = await leg.open(self._request, bytes(self._reply.journal))
            except RouterUnreachable:
                self._itinerary.note_unreachable(leg)
            except RouterLost as loss:
                self._note_loss(leg, loss)
            else:
                if answer is None:
                    unless_accepted.pop_all()
                    return leg
                self._take_plain_answer(leg, answer)
        return None

    async def _relay(self, leg: Leg) -> Leg | None:
        """Pass on a router's frames, and close its leg. If another router has taken over, return the leg to that."""
        self._reply.start_attempt(leg.cors_headers)
        self._itinerary.note_acceptance()
        self._refusal = None
        with closing(leg):
            try:
                while self._take_frames(leg, await leg.read()):
                    await self._reply.flush()
                    if self._reply.is_complete:
                        return None
                    if leg.replica.should_be_left and (successor := await self._open_successor(leg)):
                        return successor
            except RouterLost as loss:
                self._note_loss(leg, loss)
        return None

    def _take_frames(self, leg: Leg, frames: list[tuple[int, bytearray]]) -> bool:
        """Give frames to the client's reply. Return False if the router has given up."""
        for kind, payload in frames:
            if kind == FrameKind.GIVE_UP:
                self._itinerary.note_refusal(leg)
                self._refusal = PlainAnswer.of_error(unavailable(payload.decode()), self._request.path)
                self._note_move(leg, "gave_up")
                return False
            self._reply.take(kind, payload)
            if kind == FrameKind.TOKENS or kind == FrameKind.NOTE:
                self._itinerary.note_progress(has_tokens=kind == FrameKind.TOKENS)
        return True

    async def _open_successor(self, leg: Leg) -> Leg | None:
        """Offer the request to a router that is better off. Unless that accepts, the present one goes on with it."""
        state = leg.replica.state
        if not (self._reply.journal and self._reply.is_resumable and self._itinerary.may_leave(state)):
            return None
        others = self._itinerary.candidates(self._fleet.of_model(self._outline.model))
        better = [each for each in others if each.state is ReplicaState.SERVING and each.is_like(leg.replica)]
        successor = await self._open(self._choose(better)) if better else None
        if successor:
            self._itinerary.note_leaving(state)
            self._note_move(leg, state)
        return successor

    def _take_plain_answer(self, leg: Leg, answer: PlainAnswer) -> None:
        """Decide whether an answer is the client's, or whether another router may do better."""
        was_accepted = bool(self._reply.journal)
        if answer.status in _PROXY_ERRORS:
            self._itinerary.note_unreachable(leg)
        elif was_accepted and answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._itinerary.note_busy(leg)
        elif was_accepted or answer.status == HTTPStatus.SERVICE_UNAVAILABLE:
            self._itinerary.note_refusal(leg)
        elif answer.is_about_the_store(self._request.path):
            self._itinerary.note_miss(leg)
        elif answer.status == HTTPStatus.UNAUTHORIZED and self._outline.model is None:
            # A request for a stored response names no model, and only another model's routers may know its key.
            self._itinerary.note_miss(leg)
            answer = self._refusal or answer
        else:
            self._answer = answer
            return
        self._refusal = answer

    def _note_loss(self, leg: Leg, loss: RouterLost) -> None:
        self._itinerary.note_loss(leg)
        self._note_move(leg, loss.reason)

    def _note_move(self, leg: Leg, reason: str) -> None:
        """Note that a router has not finished the request, and raise an error if no other can."""
        if not self._reply.is_resumable:
            raise unavailable("Its router was lost, and the reply is too large to resume. Ask for fewer logprobs.")
        self._metrics.moves.labels(reason).inc()
        facts = {"request_id": self._request.id, "router": leg.replica.url, "reason": str(reason)}
        _log.info("Moving a request", extra={"facts": facts})

    def _no_router(self) -> ApiError:
        return unavailable(f"No router can serve the model. {self._fleet.describe(self._outline.model)}")
