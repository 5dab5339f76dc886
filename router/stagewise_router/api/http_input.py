"""Reads the body of an HTTP request, within limits on its size and time, and describes the bodies for OpenAPI.

FastAPI would read a body of any size before a route could refuse it. So the routes read their own, and FastAPI has to
be told what they take.
"""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.types import Message

from stagewise_router.api.anthropic.anthropic_body import MessagesBody
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json, ModelBody
from stagewise_router.api.connections.body_budget import BodyBudget, BodyShare
from stagewise_router.api.responses.responses_body import ResponsesBody
from stagewise_router.api.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody

_BODIES = CompletionBody, ChatBody, ResponsesBody, MessagesBody, TokenizeBody, DetokenizeBody
_SCHEMA_REFERENCE = "#/components/schemas/{model}"
_CHECKS_PER_LAG = 5  # A stalled upload wakes this often in `crowded_lag_seconds`, to see whether others wait for it.


@contextlib.asynccontextmanager
async def receive_body(request: Request) -> AsyncIterator[bytes]:
    """Yield the bytes of a request's body, and hold their share of the budget during the block.

    Parse them inside the block, and leave it before the reply is generated.
    """
    budget: BodyBudget = request.app.state.body_budget
    with budget.share() as share:
        yield await _Upload(request, budget, share).receive()


class _Upload:
    """A body on its way in. It must keep up a minimum rate, since it holds memory that others may need."""

    def __init__(self, request: Request, budget: BodyBudget, share: BodyShare) -> None:
        self._request = request
        self._budget = budget
        self._limits = budget.limits
        self._share = share
        self._lag_seconds = 0.0  # How far it is behind the minimum rate. Being fast earns no credit for a later stall.

    async def receive(self) -> bytes:
        """Return the whole body."""
        full_length = int(self._request.headers.get("content-length", self._limits.body_bytes))
        self._check_size(full_length)
        with io.BytesIO() as data:  # Its `getvalue` makes no copy, and closing it frees a refused body at once.
            while True:
                message = await self._next_message()
                if message["type"] == "http.disconnect":
                    raise ApiError("The connection closed before the whole body had arrived.")
                data.write(message["body"])
                self._check_size(data.tell())
                if not message["more_body"]:
                    await self._budget.grow(self._share, data.tell(), data.tell())
                    return data.getvalue()
                await self._budget.grow(self._share, data.tell(), full_length)

    async def _next_message(self) -> Message:
        """Wait for more of the body, or raise a 408 once it has fallen too far behind."""
        limits = self._limits
        message = None
        while message is None:
            is_in_the_way = self._share.size > 0 and self._budget.waiters > 0
            allowed = limits.crowded_lag_seconds if is_in_the_way else limits.body_lag_seconds
            if self._lag_seconds > allowed:
                raise ApiError(
                    f"The body fell {allowed:g} s behind the minimum of {limits.body_bytes_per_second} bytes a second. "
                    "Send it again.",
                    408,
                )
            started = time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.crowded_lag_seconds / _CHECKS_PER_LAG):
                    message = await self._request.receive()
            self._lag_seconds += time.monotonic() - started
        earned_seconds = len(message.get("body", b"")) / limits.body_bytes_per_second
        self._lag_seconds = max(0, self._lag_seconds - earned_seconds)
        return message

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise ApiError(f"The body is over the limit of {self._limits.body_bytes} bytes. Shorten it.", 413)


def check_model(asked: str, names: tuple[str, ...]) -> None:
    """Raise a 404 if a request asks for a model other than the served one."""
    if asked not in names:
        raise ApiError(f"The model {asked!r} is not served here. Use {names[0]!r}.", 404, "model", "model_not_found")


def openapi_body(schema: type[ModelBody]) -> Json:
    """Return the `openapi_extra` of a route that takes this body."""
    content = {"application/json": {"schema": {"$ref": _SCHEMA_REFERENCE.format(model=schema.__name__)}}}
    return {"requestBody": {"required": True, "content": content}}


def add_body_schemas(app: FastAPI) -> None:
    """Add the schemas that `openapi_body` refers to. Call it last, since it fixes the app's OpenAPI document."""
    _, bodies = models_json_schema([(each, "validation") for each in _BODIES], ref_template=_SCHEMA_REFERENCE)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
