"""Takes a request from its bytes to a generation that is ready to run, with none of that work on the event loop."""

import copy
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import Request

from stagewise_proto.v1.journal_pb2 import Journal
from stagewise_router.api import prompts
from stagewise_router.api.access import http_caller
from stagewise_router.api.body import ModelBody
from stagewise_router.api.generation import Generation
from stagewise_router.api.http_input import check_model, receive_body
from stagewise_router.api.ignored_fields import IgnoredFields
from stagewise_router.api.messages import TOOL_IMAGE_FIELD, ChatFields
from stagewise_router.api.prompt_checks import check_output_room, context_exceeded
from stagewise_router.api.prompts import ShownImages
from stagewise_router.api.relay.journals import damaged_journal, journal_length, parse_journal
from stagewise_router.api.relay.resumption import resume
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.schemas import ChatBody, CompletionBody, SamplingFields
from stagewise_router.engine.streams import request_id
from stagewise_router.keys.caller import Caller
from stagewise_router.router import Router

_Body = TypeVar("_Body", bound=ModelBody)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Finished(Generic[_Result]):
    result: _Result


@dataclass(frozen=True)
class ParsedRequest(Generic[_Result]):
    """A request whose body has been parsed, and the rest of the work on it, which needs the body's images."""

    body: ModelBody
    finish: Callable[[ShownImages | None], _Result]


class Intake:
    """The steps that all routes share. Those that are not coroutines can be slow, so call them through `on_thread`."""

    def __init__(self, router: Router, is_strict: bool, caller: Caller | None = None) -> None:
        self.router = router
        self.ignored = IgnoredFields(is_strict)
        self.caller = caller or Caller()

    def for_request(self, request: Request) -> "Intake":
        """Return the intake for one HTTP request, which works under the key that the request has."""
        intake = copy.copy(self)  # They share `ignored`, which remembers what it has logged.
        intake.caller = http_caller(request, self.router.keyring)
        return intake

    @property
    def max_model_len(self) -> int:
        """The context length."""
        return self.router.serving().engine.max_model_len

    async def admit(
        self, request: Request, new_reply: Callable[[bytes, ReplyIdentity], Awaitable[Reply]], has_store: bool = False
    ) -> Reply:
        """Receive a request that generates, and return the reply that `new_reply` makes from its body."""
        # If the ring cannot serve or the queue is full, refuse the request before any time goes into its body.
        self.router.serving().engine.check_room(self.caller)
        journal_bytes = journal_length(request.headers)
        journal = None if journal_bytes is None else Journal()
        async with receive_body(request, extra_bytes=journal_bytes or 0) as data:
            if journal_bytes:
                journal = await self.on_thread(journal_bytes, functools.partial(parse_journal, data[:journal_bytes]))
                data = data[journal_bytes:]
                if journal.stored_items and not has_store:
                    raise damaged_journal()
            reply = await new_reply(data, ReplyIdentity(request_id(request.headers.get("x-request-id")), journal))
            if journal and journal_bytes:
                await self.on_thread(journal_bytes, functools.partial(resume, reply.generation, journal))
            await reply.generation.compile_grammar()
        return reply

    async def on_thread(self, body_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Do some work for a body of this size, on one of the threads for such bodies."""
        return await self.router.serving().text.threads.read(body_bytes, work)

    async def with_images(self, body_bytes: int, parse: Callable[[], ParsedRequest[_Result]]) -> _Result:
        """Parse a request on a thread, and finish it there. If it has images, those are read in between."""

        def begin() -> tuple[ParsedRequest[_Result], dict[str, str]] | _Finished[_Result]:
            parsed = parse()
            urls = self._images_to_read(parsed.body) if isinstance(parsed.body, ChatFields) else {}
            return (parsed, urls) if urls else _Finished(parsed.finish(None))

        begun = await self.on_thread(body_bytes, begin)
        if isinstance(begun, _Finished):
            return begun.result
        parsed, urls = begun
        images = await self._read_images(parsed.body, urls)
        return await self.on_thread(body_bytes, lambda: parsed.finish(images))

    def parse(self, schema: type[_Body], data: bytes) -> _Body:
        """Parse and validate a body, and check that it names the served model or none."""
        body = schema.parse(data, self.max_model_len)
        if body.model:
            check_model(body.model, self.router.settings.model_names)
        return body

    def new_generation(
        self, body: ChatBody | CompletionBody, original: SamplingFields | None = None, images: ShownImages | None = None
    ) -> tuple[Generation, dict[str, str]]:
        """Tokenize and hash a request's prompts, and make its choices. Also return the header for ignored fields.

        If `body` is a translation from another API, `original` is what the client sent.
        """
        serving = self.router.serving()
        prepared = prompts.prepare(body, serving.text, self.max_model_len, images)
        longest = max(map(len, prepared.prompts))
        if self.ignored.is_strict:
            check_output_room(longest, body.output_limit, self.max_model_len)
        headers = self.report_ignored(body, original, self._adjusted_fields(body, longest))
        return Generation(serving, body, prepared, self.router.settings.prefix_caching, self.caller), headers

    def report_ignored(
        self, body: ModelBody, original: ModelBody | None = None, adjusted: Iterable[str] = ()
    ) -> dict[str, str]:
        """Return the header for a request's ignored fields, and for these `adjusted` fields of `body`.

        If `body` is a translation from another API, `original` is what the client sent.
        """
        original = original or body
        left_out = [TOOL_IMAGE_FIELD] if isinstance(body, ChatFields) and body.lacks_tool_images else []
        own_names = map(original.own_name, itertools.chain(left_out, adjusted))
        return self.ignored.report(itertools.chain(own_names, original.ignored_fields()))

    def count_tokens(self, chat: ChatBody, images: ShownImages | None) -> int:
        """Return the length of a chat request's prompt, even if it overflows the context."""
        return len(prompts.tokenize_messages(chat, self.router.serving().text, self.max_model_len, images))

    def _images_to_read(self, chat: ChatFields) -> dict[str, str]:
        """Return the URLs of a chat's images, by their marks. If the model cannot see, first leave out the tools'.

        An agent sends its whole history with each turn, so refusing one screenshot would end its conversation.
        """
        if not self.router.takes_images and not self.ignored.is_strict:
            chat.leave_out_tool_images()
        return chat.image_urls()

    async def _read_images(self, body: ModelBody, urls: dict[str, str]) -> ShownImages:
        max_model_len = self.max_model_len

        def check_tokens(tokens: int) -> None:
            if tokens > max_model_len:
                problem = f"The images alone have {tokens} tokens. Send fewer or smaller ones."
                raise context_exceeded(max_model_len, problem, "messages")

        tools = self.router.image_tools()
        cache_salt = self.caller.cache_salt(body.cache_salt if isinstance(body, ChatBody) else "")
        images = await tools.reader.read(list(urls.values()), cache_salt, check_tokens)
        return ShownImages(dict(zip(urls, images, strict=True)), tools.writer)

    def _adjusted_fields(self, body: ChatBody | CompletionBody, prompt_tokens: int) -> Iterator[str]:
        """Yield the hints that this model can follow only in part, or not at all."""
        if prompt_tokens + (body.output_limit or 0) > self.max_model_len:
            yield "max_tokens"
        text = self.router.serving().text
        if isinstance(body, ChatBody) and prompts.applied_effort(body, text) != body.reasoning_effort:
            yield "reasoning_effort"
