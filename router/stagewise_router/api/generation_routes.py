"""The routes /v1/completions and /v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from stagewise_router.api.choices_reply import ChoicesReply
from stagewise_router.api.http_input import openapi_body
from stagewise_router.api.intake import Intake, ParsedRequest
from stagewise_router.api.prompts import ShownImages
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.schemas import ChatBody, CompletionBody


def add_generation_routes(routes: APIRouter, shared_intake: Intake) -> None:
    """Add the routes for completions and chat completions."""

    def parse(
        intake: Intake, schema: type[ChatBody | CompletionBody], data: bytes, identity: ReplyIdentity
    ) -> ParsedRequest[Reply]:
        """Parse a body, and say how to prepare its reply. The reply keeps no hold on the body."""
        body = intake.parse(schema, data)

        def new_reply(images: ShownImages | None) -> Reply:
            generation, headers = intake.new_generation(body, images=images)
            reply = ChoicesReply(generation, body, intake.router.settings.model_name, identity)
            reply.extra_headers |= headers
            return reply

        return ParsedRequest(body, new_reply)

    async def answer(request: Request, schema: type[ChatBody | CompletionBody]) -> Response:
        intake = shared_intake.for_request(request)

        async def prepare(data: bytes, identity: ReplyIdentity) -> Reply:
            return await intake.with_images(len(data), lambda: parse(intake, schema, data, identity))

        return await intake.admit(request, prepare)

    @routes.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
    async def completions(request: Request) -> Response:
        """Continue a prompt, or each of a list of prompts."""
        return await answer(request, CompletionBody)

    @routes.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
    async def chat_completions(request: Request) -> Response:
        """Write the assistant's next message in a conversation."""
        return await answer(request, ChatBody)
