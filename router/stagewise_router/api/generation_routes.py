"""The routes /v1/completions and /v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from stagewise_router.api.choices_reply import ChoicesReply
from stagewise_router.api.http_input import openapi_body
from stagewise_router.api.intake import Intake
from stagewise_router.api.reply import Reply
from stagewise_router.api.schemas import ChatBody, CompletionBody


def add_generation_routes(routes: APIRouter, intake: Intake) -> None:
    """Add the routes for completions and chat completions."""

    def new_reply(schema: type[ChatBody | CompletionBody], data: bytes, request_id: str) -> Reply:
        """Parse a body and prepare its reply. The parsed body lives only as long as this call, on its thread."""
        body = intake.parse(schema, data)
        generation, headers = intake.new_generation(body)
        reply = ChoicesReply(generation, body, intake.router.settings.model_name, request_id)
        reply.extra_headers |= headers
        return reply

    async def answer(request: Request, schema: type[ChatBody | CompletionBody]) -> Response:
        async def prepare(data: bytes, request_id: str) -> Reply:
            return await intake.on_thread(len(data), lambda: new_reply(schema, data, request_id))

        return await intake.admit(request, prepare)

    @routes.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
    async def completions(request: Request) -> Response:
        """Continue a prompt, or each of a list of prompts."""
        return await answer(request, CompletionBody)

    @routes.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
    async def chat_completions(request: Request) -> Response:
        """Write the assistant's next message in a conversation."""
        return await answer(request, ChatBody)
