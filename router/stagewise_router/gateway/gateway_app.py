"""The gateway's HTTP application: the routes that it answers itself, and those that it passes to a router."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import aiohttp
import pydantic_core
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from stagewise_proto import VERSION
from stagewise_router.api.anthropic.anthropic_errors import error_response
from stagewise_router.api.api_errors import ApiError, unavailable
from stagewise_router.api.connections.body_budget import BodyBudget
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.responding import until_disconnect
from stagewise_router.api.connections.uploads import receive_within
from stagewise_router.gateway.client_reply import ClientReply
from stagewise_router.gateway.exchange import Exchange
from stagewise_router.gateway.fleet import Fleet
from stagewise_router.gateway.forwarded_request import ForwardedRequest, PlainAnswer
from stagewise_router.gateway.gateway_metrics import GatewayMetrics
from stagewise_router.gateway.gateway_settings import GatewaySettings
from stagewise_router.gateway.prompt_outline import PromptOutline, outline_of
from stagewise_router.gateway.replica import Replica, ReplicaState

_MODELS_PATH = "/v1/models"
# Nothing else is passed on. A router takes the gateway for a local caller if they share a host, and trusts it more.
_API_PREFIX = "/v1/"
_OTHER_API_PATHS = "/tokenize", "/detokenize"
_MOST_BYTES_ON_LOOP = 64 << 10  # A larger body is outlined on a thread, so that streams go on meanwhile.


class GatewayApp:
    """The ASGI application. It is not built on a framework, whose layers each token would have to pass."""

    def __init__(self, settings: GatewaySettings, fleet: Fleet, limits: ClientLimits) -> None:
        self.is_draining = False
        self._settings = settings
        self._fleet = fleet
        self._bodies = BodyBudget(limits)
        self._metrics = GatewayMetrics(fleet)
        self._outliner = ThreadPoolExecutor(1, "outlines")
        self._own_routes: dict[str, Callable[[], Response]] = {
            "/health": self._health,
            "/metrics": self._prometheus,
            "/status": lambda: JSONResponse(self._status()),
            "/version": lambda: JSONResponse({"version": VERSION}),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request."""
        try:
            response = await self._answer(Request(scope, receive), send)
        except ApiError as error:
            response = error_response(error, scope["path"])
        if response:
            await response(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        """Return the response to a request, or else send it."""
        path = request.scope["path"]
        if path in self._own_routes and request.method in ("GET", "HEAD"):
            return self._own_routes[path]()
        if not _is_api_path(path):
            own = ", ".join(self._own_routes)
            problem = f"This is a gateway, which has the APIs under {_API_PREFIX}, and {own}."
            raise ApiError(f"{problem} The dashboard and /docs are on each router.", HTTPStatus.NOT_FOUND)
        self._check_not_draining()
        if path == _MODELS_PATH and request.method == "GET":
            return await self._list_models(ForwardedRequest.of(request.scope, b""))
        # The body is kept until the reply has ended, in case another router must resume it.
        async with receive_within(self._bodies, request) as body:
            outline = await self._outline(path, request.method, body)
            reply = ClientReply(path, send)
            forwarded = ForwardedRequest.of(request.scope, body)
            exchange = Exchange(forwarded, outline, reply, self._fleet, self._metrics, self._settings.recovery_timeout)
            await until_disconnect(request.receive, exchange.run())
        return None

    async def _outline(self, path: str, method: str, body: bytes) -> PromptOutline:
        """Return a request's outline, having checked that it names a model wherever that is needed."""
        if len(body) <= _MOST_BYTES_ON_LOOP:
            outline = outline_of(body)
        else:
            outline = await asyncio.get_running_loop().run_in_executor(self._outliner, outline_of, body)
        if path.startswith(f"{_MODELS_PATH}/") and method == "GET":
            outline = PromptOutline(model=path.removeprefix(f"{_MODELS_PATH}/"))
        # Any router can answer a request with no body, or say what is wrong with one that cannot be read.
        if outline.is_readable or not self._fleet.of_model(None):
            return replace(outline, model=self._fleet.check_model(outline.model))
        return outline

    async def _list_models(self, request: ForwardedRequest) -> Response:
        """Join the lists of one router for each model. They leave out those for which the client has no key."""
        by_model = defaultdict[tuple[str, ...], list[Replica]](list)
        for replica in sorted(self._fleet.replicas, key=lambda each: each.is_doubted):
            if replica.state not in (ReplicaState.DOWN, ReplicaState.STARTING):
                by_model[replica.models].append(replica)
        asked = await asyncio.gather(*(self._ask_any(replicas, request) for replicas in by_model.values()))
        answers = [answer for answer in asked if answer]
        if not answers:
            raise unavailable(f"No router is serving. {self._fleet.describe()}")
        lists = [answer for answer in answers if answer.status == HTTPStatus.OK]
        first = (lists or answers)[0]
        headers = {name.decode(): value.decode("latin-1") for name, value in first.headers if name != b"content-length"}
        if not lists:
            return Response(first.body, first.status, headers)
        cards = {card["id"]: card for answer in lists for card in pydantic_core.from_json(answer.body)["data"]}
        return JSONResponse({"object": "list", "data": list(cards.values())}, headers=headers)

    async def _ask_any(self, replicas: list[Replica], request: ForwardedRequest) -> PlainAnswer | None:
        """Return the answer of the first of these routers that gives one."""
        for replica in replicas:
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                async with (
                    asyncio.timeout(self._settings.router_timeout),
                    await replica.request(request.method, request.target, request.headers) as response,
                ):
                    return await PlainAnswer.read(response)
        return None

    def _check_not_draining(self) -> None:
        if self.is_draining:
            raise unavailable("The gateway is shutting down.")

    def _health(self) -> Response:
        self._check_not_draining()
        if self._status()["state"] != "serving":
            raise unavailable(f"No router is serving. {self._fleet.describe()}")
        return JSONResponse({"status": "ok"})

    def _prometheus(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _status(self) -> dict[str, Any]:
        replicas = self._fleet.replicas
        state = "serving" if any(replica.state is ReplicaState.SERVING for replica in replicas) else "waiting"
        routers = [
            {
                "url": replica.url,
                "state": replica.state,
                "error": replica.problem or None,
                "models": replica.models,
                "requests": replica.usage.requests,
                "own_requests": replica.usage.own_requests,
            }
            for replica in replicas
        ]
        return {"version": VERSION, "state": "draining" if self.is_draining else state, "routers": routers}


def _is_api_path(path: str) -> bool:
    """Say whether a path is one of the APIs'. A proxy behind the gateway would follow a `..` out of them."""
    return (path.startswith(_API_PREFIX) and ".." not in path.split("/")) or path in _OTHER_API_PATHS
