"""The items of a Responses conversation, and the chat messages that they make."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Echoed, Json, LeftOut
from stagewise_router.api.messages import MAX_TOOLS
from stagewise_router.api.responses.response_tools import CUSTOM_ARGUMENT, OfferedTool, flat_name
from stagewise_router.api.sealed_text import unseal


class ContentPart(Echoed):
    """Some text of a message, of a tool's output or of reasoning."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_files(cls, kind: Any) -> Any:
        if kind in ("input_file", "input_audio"):
            raise ValueError("files and audio are not supported; send their text in a part of the type input_text")
        return kind

    def for_chat(self) -> Json:
        """Return the part as a chat message has it."""
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url}}
        return {"type": "text", "text": self.text or self.refusal}


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_Parts = Annotated[
    list[ContentPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart]),
]


class MessageItem(Echoed):
    """A message."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts = Field(default=[])


class ReasoningItem(Echoed):
    """The reasoning before one of the assistant's messages or calls."""

    type: Literal["reasoning"]
    content: _Parts = Field(default=[])
    encrypted_content: str = ""
    summary: _Parts = Field(default=[])

    def text(self) -> str:
        """Return the reasoning, from the first field that has it. Clients differ in which ones they send back."""
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return content or unseal(self.encrypted_content) or summary


class CallItem(Echoed):
    """An earlier call: of a function with `arguments`, or of a custom tool with `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def for_chat(self) -> Json:
        """Return the call as an entry of a chat message's `tool_calls`."""
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        return {"id": self.call_id, "function": {"name": flat_name(self.namespace, self.name), "arguments": arguments}}


class CallOutputItem(Echoed):
    """What a call returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Parts = Field(default=[])


class MoreToolsItem(Echoed):
    """Tools that are offered in the conversation, beside those of the request."""

    type: Literal["additional_tools"]
    tools: list[OfferedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ItemReference(Echoed):
    """The id of an item that a stored response has."""

    type: Literal["item_reference"] = "item_reference"
    id: str


_TAG_OF_TYPE = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "call",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "additional_tools": "additional_tools",
    "item_reference": "item_reference",
}


def _tag_of(item: Any) -> str:
    """Say which class an item belongs to. A message and a reference need not give their type."""
    if not isinstance(item, dict):
        return "message"
    is_reference = "id" in item and "role" not in item
    kind = item.get("type") or ("item_reference" if is_reference else "message")
    return _TAG_OF_TYPE.get(kind, "other") if isinstance(kind, str) else "other"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("call")]
    | Annotated[CallOutputItem, Tag("output")]
    | Annotated[MoreToolsItem, Tag("additional_tools")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[LeftOut, Tag("other")],
    Discriminator(_tag_of),
]


def chat_messages(items: Iterable[InputItem]) -> list[Json]:
    """Return the messages that some items make. The reasoning, text and calls of one reply make one message."""
    messages: list[Json] = []
    for item in items:
        match item:
            case ReasoningItem():
                if reasoning := item.text():
                    messages.append(_empty_reply() | {"reasoning": reasoning})
            case MessageItem(role="assistant"):
                _open_reply(messages)["content"] += _for_chat(item.content)
            case CallItem():
                _open_reply(messages)["tool_calls"].append(item.for_chat())
            case MessageItem():
                messages.append({"role": item.role, "content": _for_chat(item.content)})
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _for_chat(item.output)})
            case LeftOut(type="compaction"):
                message = (
                    "A compaction item can be read only by the server that made it. Send the items that it replaced."
                )
                raise ApiError(message, param="input")
    return messages


def _open_reply(messages: list[Json]) -> Json:
    """Return the last message if it is the assistant's, or else add one of the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(_empty_reply())
    return messages[-1]


def _empty_reply() -> Json:
    return {"role": "assistant", "content": [], "tool_calls": []}


def _for_chat(parts: list[ContentPart]) -> list[Json]:
    return [part.for_chat() for part in parts]
