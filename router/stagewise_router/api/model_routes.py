"""The routes that describe the model and run its tokenizer: /v1/models, /tokenize and /detokenize."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from stagewise_router.api import prompts
from stagewise_router.api.body import Json, ModelBody
from stagewise_router.api.http_input import check_model, openapi_body, receive_body
from stagewise_router.api.intake import Intake, ParsedRequest
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.prompt_checks import check_token_ids
from stagewise_router.api.prompts import ShownImages
from stagewise_router.api.schemas import DetokenizeBody, TokenizeBody
from stagewise_router.api.token_budget import TokenBudget
from stagewise_router.router import Serving
from stagewise_router.text.detokenizer import Detokenizer

_Body = TypeVar("_Body", bound=ModelBody)


def add_model_routes(routes: APIRouter, intake: Intake) -> None:
    """Add the routes for the tokenizer and the list of models."""
    model_names = intake.router.settings.model_names
    created = int(time.time())

    async def answer(
        request: Request, schema: type[_Body], work: Callable[[_Body, Serving, ShownImages | None], Json]
    ) -> Response:
        serving = intake.router.serving()

        def parse(data: bytes) -> ParsedRequest[Response]:
            body = intake.parse(schema, data)

            def respond(images: ShownImages | None) -> Response:
                headers = intake.report_ignored(body)
                return Response(to_json(work(body, serving, images)), headers=headers, media_type="application/json")

            return ParsedRequest(body, respond)

        async with receive_body(request) as data:
            return await intake.for_request(request).with_images(len(data), lambda: parse(data))

    @routes.post("/tokenize", openapi_extra=openapi_body(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        """Return the tokens of a prompt, or of messages after the chat template."""
        return await answer(request, TokenizeBody, _tokenize)

    @routes.post("/detokenize", openapi_extra=openapi_body(DetokenizeBody), response_model=Json)
    async def detokenize(request: Request) -> Response:
        """Return the text of tokens, special ones included."""
        return await answer(request, DetokenizeBody, _detokenize)

    @routes.get("/v1/models")
    async def models() -> Json:
        """List the served model, once under each of its names."""
        return {"object": "list", "data": [await model_card(name) for name in model_names]}

    @routes.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Json:
        """Describe the served model."""
        check_model(name, model_names)
        limit = intake.max_model_len
        return {"id": name, "object": "model", "created": created, "owned_by": "stagewise", "max_model_len": limit}


def _tokenize(body: TokenizeBody, serving: Serving, images: ShownImages | None) -> Json:
    tokenizer = serving.text.tokenizer
    max_model_len = serving.engine.pipeline.max_model_len
    if body.prompt is None:
        ids = prompts.tokenize_messages(body, serving.text, max_model_len, images)
    else:
        TokenBudget(tokenizer, max_model_len, may_overflow=True).check(body.prompt)
        ids = tokenizer.encode(body.prompt, body.add_special_tokens)
    names = (tokenizer.piece(token) for token in ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": max_model_len, "tokens": ids, "token_strs": names}


def _detokenize(body: DetokenizeBody, serving: Serving, _: ShownImages | None) -> Json:
    check_token_ids(body.tokens, serving.engine.pipeline.plan.model.vocab_size, "tokens")
    decode = functools.partial(serving.text.tokenizer.decode, skip_special_tokens=False)
    return {"prompt": Detokenizer(decode).decode_rest(body.tokens)}
