"""The routes under /v1/responses."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.http_input import openapi_body, receive_body
from stagewise_router.api.intake import Intake, ParsedRequest
from stagewise_router.api.parts_reply import PartsReply
from stagewise_router.api.prompts import ShownImages
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.responses.input_items import MoreToolsItem
from stagewise_router.api.responses.response_history import ResponseHistory, unpack_items
from stagewise_router.api.responses.response_store import ResponseStore
from stagewise_router.api.responses.response_tools import FlatTool, flatten
from stagewise_router.api.responses.response_writer import ResponseWriter
from stagewise_router.api.responses.responses_body import ResponsesBody
from stagewise_router.api.schemas import ChatBody


def add_response_routes(routes: APIRouter, shared_intake: Intake) -> None:
    """Add the routes of the Responses API, with an empty store."""
    store = ResponseStore()

    async def read(intake: Intake, data: bytes, packed_items: bytes = b"") -> tuple[ResponsesBody, ResponseHistory]:
        body = await intake.on_thread(len(data), lambda: intake.parse(ResponsesBody, data))
        brought = await intake.on_thread(len(packed_items), lambda: unpack_items(packed_items)) if packed_items else []
        return body, ResponseHistory(store, intake.caller.owner, body, intake.max_model_len, brought)

    @routes.post("/v1/responses", openapi_extra=openapi_body(ResponsesBody))
    async def create_response(request: Request) -> Response:
        """Write the assistant's next items in a conversation, as OpenAI's Responses API does."""
        intake = shared_intake.for_request(request)

        async def prepare(data: bytes, identity: ReplyIdentity) -> Reply:
            body, history = await read(intake, data, identity.stored_items)
            size = len(data) + history.stored_bytes
            return await intake.with_images(size, lambda: _parse_for_reply(intake, body, history, identity))

        return await intake.admit(request, prepare, has_store=True)

    @routes.post("/v1/responses/input_tokens", openapi_extra=openapi_body(ResponsesBody))
    async def count_input_tokens(request: Request) -> Response:
        """Count the tokens of a request's prompt."""
        intake = shared_intake.for_request(request)
        async with receive_body(request) as data:
            body, history = await read(intake, data)
            size = len(data) + history.stored_bytes
            return await intake.with_images(size, lambda: _parse_for_count(intake, body, history))

    @routes.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        """Return a stored response."""
        if request.query_params.get("stream") == "true":
            raise ApiError("A stored response cannot be streamed. Leave out stream.", param="stream")
        owner = shared_intake.for_request(request).caller.owner
        return Response(store.get(owner, response_id).json, media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Json:
        """Forget a stored response."""
        store.delete(shared_intake.for_request(request).caller.owner, response_id)
        return {"id": response_id, "object": "response", "deleted": True}


def _translate(body: ResponsesBody, history: ResponseHistory) -> tuple[ChatBody, dict[str, FlatTool]]:
    """Return the chat request for a body, and its tools by the names that the model knows."""
    items = history.take_items()
    more_tools = [tool for item in items if isinstance(item, MoreToolsItem) for tool in item.tools]
    tools = flatten(body.tools + more_tools)
    return body.as_chat(items, tools), tools


def _parse_for_reply(
    intake: Intake, body: ResponsesBody, history: ResponseHistory, identity: ReplyIdentity
) -> ParsedRequest[Reply]:
    if identity.journal is not None:
        identity.stored_items = history.pack_stored_items()
    chat, tools = _translate(body, history)

    def new_reply(images: ShownImages | None) -> Reply:
        generation, headers = intake.new_generation(chat, body, images)
        echo = {"model": intake.router.settings.model_name} | body.echo(generation.text.defaults)
        choice = generation.choices[0]
        writer = ResponseWriter(choice, identity, echo, tools, body.wants_sealed_reasoning, history.add_response)
        reply = PartsReply(generation, writer, body.stream, identity)
        reply.extra_headers |= headers
        return reply

    return ParsedRequest(chat, new_reply)


def _parse_for_count(intake: Intake, body: ResponsesBody, history: ResponseHistory) -> ParsedRequest[Response]:
    chat, _ = _translate(body, history)

    def count(images: ShownImages | None) -> Response:
        headers = intake.report_ignored(chat, body)
        reply = {"object": "response.input_tokens", "input_tokens": intake.count_tokens(chat, images)}
        return JSONResponse(reply, headers=headers)

    return ParsedRequest(chat, count)
