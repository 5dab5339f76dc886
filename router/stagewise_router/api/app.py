"""The routes."""

import asyncio
import secrets
import time
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stagewise_proto import VERSION
from stagewise_router.api.errors import ApiError, translate
from stagewise_router.api.formats import ChatFormat, CompletionFormat, Json
from stagewise_router.api.generation import Generation, check_text
from stagewise_router.api.reply import Reply
from stagewise_router.api.schemas import ChatBody, CompletionBody, GenerationBody
from stagewise_router.router import Router, Serving
from stagewise_router.streams import Overloaded, Unavailable
from stagewise_router.tokenizer import ChatFormatError

_Body = TypeVar("_Body", bound=GenerationBody)
_MAX_BODY_BYTES = 16 << 20


async def _read(request: Request, schema: type[_Body], model: str) -> _Body:
    data, too_large = bytearray(), ApiError(f"The body is over the limit of {_MAX_BODY_BYTES} bytes. Shorten it.", 413)
    if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise too_large
    try:
        async for part in request.stream():
            data += part
            if len(data) > _MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError("The body was cut short.") from error
    body = schema.parse(bytes(data))
    _check_model(body.model or model, model)
    return body


def _check_model(asked: str, served: str) -> None:
    if asked != served:
        raise ApiError(f"The model {asked!r} is not served here. Use {served!r}.", 404, "model", "model_not_found")


async def _on_error(request: Request, error: Exception) -> Response:
    return translate(error).response()


def create_app(router: Router) -> FastAPI:
    model, api_key, created = router.settings.model_name, router.settings.api_key, int(time.time())

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), (api_key or "").encode())):
            raise ApiError("Send the API key as 'Authorization: Bearer KEY'.", 401, code="invalid_api_key")

    def admit() -> Serving:
        """Before the body is read, so that a refusal costs next to nothing."""
        serving = router.serving()
        serving.engine.check_room()
        return serving

    app = FastAPI(title="Stagewise", version=VERSION, openapi_url=None)
    for kind in ApiError, HTTPException, ChatFormatError, Unavailable, Overloaded, Exception:
        app.add_exception_handler(kind, _on_error)
    guarded = APIRouter(dependencies=[Depends(authorize)] if api_key else [])

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        serving, body = admit(), await _read(request, CompletionBody, model)
        prompt = body.prompt
        check_text(len(prompt) if isinstance(prompt, str) else 0, serving)
        ids = await asyncio.to_thread(serving.tokenizer.encode, prompt) if isinstance(prompt, str) else prompt
        generation = Generation(serving, body, ids, body.max_tokens, body.logprobs or 0, continues_prompt=True)
        spelling = CompletionFormat(serving.tokenizer, body.logprobs is not None, body.return_tokens_as_token_ids)
        return Reply(generation, spelling, body, model)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        serving, body = admit(), await _read(request, ChatBody, model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        check_text(sum(len(each.content) for each in body.messages), serving)
        ids = await asyncio.to_thread(serving.tokenizer.encode_chat, [each.for_template() for each in body.messages])
        max_tokens = body.max_completion_tokens or body.max_tokens
        generation = Generation(serving, body, ids, max_tokens, body.top_logprobs, continues_prompt=False)
        spelling = ChatFormat(serving.tokenizer, body.logprobs, body.return_tokens_as_token_ids)
        return Reply(generation, spelling, body, model)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model_card(model)]}

    @guarded.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Json:
        _check_model(name, model)
        limit = router.serving().engine.pipeline.max_model_len
        return {"id": model, "object": "model", "created": created, "owned_by": "stagewise", "max_model_len": limit}

    @guarded.get("/status")
    async def status() -> Json:
        return router.status()

    @app.get("/health")
    async def health() -> Json:
        router.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(guarded)
    return app
