"""Writes a reply as a response of OpenAI's Responses API, and as the events that lead up to it."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json, json_object
from stagewise_router.api.choice import Choice
from stagewise_router.api.parts import PartWriter, TextKind
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.responses.response_tools import CUSTOM_ARGUMENT, FlatTool
from stagewise_router.api.sealed_text import seal


class ResponseWriter(PartWriter):
    """Makes one output item of each part.

    `echo` has the request's options that a response repeats. `on_end` gets the finished response before the client
    does, so that the client's next request finds it stored.
    """

    def __init__(
        self,
        choice: Choice,
        identity: ReplyIdentity,
        echo: Json,
        tools: Mapping[str, FlatTool],
        seals_reasoning: bool,
        on_end: Callable[[Json], None],
    ) -> None:
        self._choice = choice
        self._identity = identity
        self._tools = tools
        self._seals_reasoning = seals_reasoning
        self._on_end = on_end
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # The finished items.
        self._item_id = ""  # The id of the item under way.
        self._response: Json = {
            "id": self._identity.new_id("resp"),
            "object": "response",
            "created_at": identity.created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            **echo,
        }

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def open_text(self, kind: TextKind) -> Iterator[Json]:
        self._item_id = self._identity.new_id("rs" if kind == "reasoning" else "msg")
        yield self._item_added(self._text_item(kind, [], "in_progress"))
        yield self._item_event("content_part.added", content_index=0, part=_text_part(kind, ""))

    def add_text(self, kind: TextKind, text: str) -> Iterator[Json]:
        yield self._text_event(kind, "delta", delta=text)

    def close_text(self, kind: TextKind, whole_text: str, is_cut_short: bool) -> Iterator[Json]:
        part = _text_part(kind, whole_text)
        item = self._text_item(kind, [part], "incomplete" if is_cut_short else "completed")
        if kind == "reasoning" and self._seals_reasoning:
            item["encrypted_content"] = seal(whole_text)
        yield self._text_event(kind, "done", text=whole_text)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_done(item)

    def add_call(self, name: str, arguments: str) -> Iterator[Json]:
        tool = self._tools.get(name) or FlatTool({}, name, "", is_custom=False)  # The model may make up a name.
        if tool.is_custom:
            kind, id_prefix, field, text = "custom_tool_call", "ctc", "input", _custom_input(arguments)
        else:
            kind, id_prefix, field, text = "function_call", "fc", "arguments", arguments
        self._item_id = self._identity.new_id(id_prefix)
        item = {"id": self._item_id, "type": kind, "call_id": self._identity.new_id("call"), "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        yield self._item_added(item | {field: "", "status": "in_progress"})
        yield self._item_event(f"{kind}_{field}.delta", delta=text)
        yield self._item_event(f"{kind}_{field}.done", name=tool.name, **{field: text})
        yield self._item_done(item | {field: text, "status": "completed"})

    def end(self, finish_reason: str) -> Iterator[Json]:
        if finish_reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response["usage"] = self._usage()
        self._on_end(self.whole())
        yield self._event(self._response["status"], response=self.whole())

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.whole())

    def fail(self, error: ApiError) -> Iterator[Json]:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._event("failed", response=self.whole())

    def whole(self) -> Json:
        return self._response | {"output": list(self._output)}

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": choice.request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.request.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": choice.generated,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": choice.request.prompt_tokens + choice.generated,
        }

    def _text_item(self, kind: TextKind, content: list[Json], status: str) -> Json:
        own = {"type": "reasoning", "summary": []} if kind == "reasoning" else {"type": "message", "role": "assistant"}
        return {"id": self._item_id, **own, "content": content, "status": status}

    def _text_event(self, kind: TextKind, step: str, **fields: object) -> Json:
        if kind == "reasoning":
            return self._item_event(f"reasoning_text.{step}", content_index=0, **fields)
        return self._item_event(f"output_text.{step}", content_index=0, logprobs=[], **fields)

    def _item_added(self, item: Json) -> Json:
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _item_done(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._sequence_numbers), **fields}


def _text_part(kind: TextKind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Return the text for a custom tool. If the arguments lack that string, the tool gets them as they are."""
    text = (json_object(arguments) or {}).get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else arguments
