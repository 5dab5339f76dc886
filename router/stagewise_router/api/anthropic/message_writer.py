"""Writes a reply as a message of Anthropic's Messages API, and as the events that lead up to it."""

from collections.abc import Iterator

from stagewise_router.api.anthropic.anthropic_body import MessagesBody
from stagewise_router.api.anthropic.anthropic_errors import anthropic_error
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json, json_object
from stagewise_router.api.choice import Choice
from stagewise_router.api.parts import PartWriter, TextKind
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.sealed_text import seal


class MessageWriter(PartWriter):
    """Makes one content block of each part. Reasoning that the request did not ask for is dropped."""

    def __init__(self, choice: Choice, identity: ReplyIdentity, body: MessagesBody, model: str) -> None:
        self._choice = choice
        self._identity = identity
        self._max_tokens = body.max_tokens
        self._has_thinking_blocks = body.wants_reasoning
        self._displays_thinking = body.wants_reasoning and body.thinking.display != "omitted"
        self._envelope = {"id": self._identity.new_id("msg"), "type": "message", "role": "assistant", "model": model}
        self._content: list[Json] = []  # The finished blocks.
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def open_text(self, kind: TextKind) -> Iterator[Json]:
        if kind == "content":
            yield self._block_start({"type": "text", "text": ""})
        elif self._has_thinking_blocks:
            yield self._block_start({"type": "thinking", "thinking": "", "signature": ""})

    def add_text(self, kind: TextKind, text: str) -> Iterator[Json]:
        if kind == "content":
            yield self._block_delta("text_delta", text=text)
        elif self._displays_thinking:
            yield self._block_delta("thinking_delta", thinking=text)

    def close_text(self, kind: TextKind, whole_text: str, is_cut_short: bool) -> Iterator[Json]:
        if kind == "content":
            yield self._block_stop({"type": "text", "text": whole_text})
        elif self._has_thinking_blocks:
            displayed, hidden = (whole_text, "") if self._displays_thinking else ("", whole_text)
            signature = seal(hidden)
            yield self._block_delta("signature_delta", signature=signature)
            yield self._block_stop({"type": "thinking", "thinking": displayed, "signature": signature})

    def add_call(self, name: str, arguments: str) -> Iterator[Json]:
        parsed = json_object(arguments)
        if parsed is None:  # No request could bring these back, as they nest too deeply or have half a character.
            text = f"{name} {arguments}"
            yield from self.open_text("content")
            yield from self.add_text("content", text)
            yield from self.close_text("content", text, is_cut_short=False)
            return
        block: Json = {"type": "tool_use", "id": self._identity.new_id("toolu"), "name": name}
        yield self._block_start(block | {"input": {}})
        yield self._block_delta("input_json_delta", partial_json=arguments)
        yield self._block_stop(block | {"input": parsed})

    def end(self, finish_reason: str) -> Iterator[Json]:
        reason = self._stop_reason(finish_reason)
        matched = self._choice.stop_strings.matched if reason == "stop_sequence" else None
        self._ending = {"stop_reason": reason, "stop_sequence": matched}
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error(error)

    def whole(self) -> Json:
        return self._envelope | {"content": list(self._content), **self._ending, "usage": self._usage()}

    def error_body(self, error: ApiError) -> Json:
        return anthropic_error(error)

    def _stop_reason(self, finish_reason: str) -> str:
        choice = self._choice
        if finish_reason == "length":
            fills_context = choice.generated < (self._max_tokens or 0)
            return "model_context_window_exceeded" if fills_context else "max_tokens"
        if any(block["type"] == "tool_use" for block in self._content):
            return "tool_use"
        return "stop_sequence" if choice.stop_strings.stopped else "end_turn"

    def _usage(self) -> Json:
        """Return the token counts. As in Anthropic's API, `input_tokens` leaves out those from the cache."""
        request = self._choice.request
        cached = request.cached_tokens or 0
        return {
            "input_tokens": request.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._choice.generated,
        }

    def _block_start(self, block: Json) -> Json:
        return {"type": "content_block_start", "index": len(self._content), "content_block": block}

    def _block_delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._content), "delta": {"type": kind, **fields}}

    def _block_stop(self, block: Json) -> Json:
        self._content.append(block)
        return {"type": "content_block_stop", "index": len(self._content) - 1}
