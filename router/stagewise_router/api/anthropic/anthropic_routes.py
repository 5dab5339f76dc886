"""The routes under /v1/messages."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from stagewise_router.api.anthropic.anthropic_body import MessagesBody
from stagewise_router.api.anthropic.anthropic_chat import as_chat
from stagewise_router.api.anthropic.anthropic_errors import MESSAGES_PATH
from stagewise_router.api.anthropic.message_writer import MessageWriter
from stagewise_router.api.http_input import openapi_body, receive_body
from stagewise_router.api.intake import Intake, ParsedRequest
from stagewise_router.api.parts_reply import PartsReply
from stagewise_router.api.prompts import ShownImages
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity


def add_anthropic_routes(routes: APIRouter, shared_intake: Intake) -> None:
    """Add the routes of the Messages API."""

    @routes.post(MESSAGES_PATH, openapi_extra=openapi_body(MessagesBody))
    async def create_message(request: Request) -> Response:
        """Write the assistant's next message in a conversation, as Anthropic's Messages API does."""
        intake = shared_intake.for_request(request)

        async def prepare(data: bytes, identity: ReplyIdentity) -> Reply:
            return await intake.with_images(len(data), lambda: _parse_for_reply(intake, data, identity))

        return await intake.admit(request, prepare)

    @routes.post(f"{MESSAGES_PATH}/count_tokens", openapi_extra=openapi_body(MessagesBody))
    async def count_message_tokens(request: Request) -> Response:
        """Count the tokens of a request's prompt."""
        intake = shared_intake.for_request(request)
        async with receive_body(request) as data:
            return await intake.with_images(len(data), lambda: _parse_for_count(intake, data))


def _parse_for_reply(intake: Intake, data: bytes, identity: ReplyIdentity) -> ParsedRequest[Reply]:
    body = intake.parse(MessagesBody, data)
    chat = as_chat(body, intake.router.serving().text.renderer)

    def new_reply(images: ShownImages | None) -> Reply:
        generation, headers = intake.new_generation(chat, body, images)
        writer = MessageWriter(generation.choices[0], identity, body, intake.router.settings.model_name)
        reply = PartsReply(generation, writer, body.stream, identity)
        reply.extra_headers |= headers | {"request-id": identity.request_id}
        return reply

    return ParsedRequest(chat, new_reply)


def _parse_for_count(intake: Intake, data: bytes) -> ParsedRequest[Response]:
    body = intake.parse(MessagesBody, data)
    chat = as_chat(body, intake.router.serving().text.renderer)

    def count(images: ShownImages | None) -> Response:
        headers = intake.report_ignored(chat, body)
        return JSONResponse({"input_tokens": intake.count_tokens(chat, images)}, headers=headers)

    return ParsedRequest(chat, count)
