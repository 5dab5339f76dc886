"""Reads the body of an HTTP request, within limits on its size and time, and describes the bodies for OpenAPI.

FastAPI would read a body of any size before a route could refuse it. So the routes read their own, and FastAPI has to
be told what they take.
"""

from contextlib import AbstractAsyncContextManager

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema

from stagewise_router.api.anthropic.anthropic_body import MessagesBody
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json, ModelBody
from stagewise_router.api.connections.uploads import receive_within
from stagewise_router.api.responses.responses_body import ResponsesBody
from stagewise_router.api.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody

_BODIES = CompletionBody, ChatBody, ResponsesBody, MessagesBody, TokenizeBody, DetokenizeBody
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


def receive_body(request: Request, extra_bytes: int = 0) -> AbstractAsyncContextManager[bytes]:
    """Yield the bytes of a request's body. Parse them inside the block, and leave it before the reply is generated."""
    return receive_within(request.app.state.body_budget, request, extra_bytes)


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
