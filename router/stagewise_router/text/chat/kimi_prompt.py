"""Renders Kimi K3's prompts.

The model has no chat template. Its repository renders prompts with Python code, which we never run, so this module
does the same work. `kimi` describes the elements that a prompt is made of.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from stagewise_router.text.chat import kimi
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, PromptPart, Renderer, SpecialToken
from stagewise_router.text.chat.efforts import NO_EFFORT, nearest_level
from stagewise_router.text.tokenizer import Tokenizer

_Json = Mapping[str, Any]

_OPEN = SpecialToken(kimi.OPEN)
_CLOSE = SpecialToken(kimi.CLOSE)
_SEPARATOR = SpecialToken(kimi.SEPARATOR)
_END_OF_MESSAGE = SpecialToken(kimi.END_OF_MESSAGE)
_JSON_TYPES: Final = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
_EFFORTS: Final = "low", "high", "max"
_TEMPLATE_KWARGS: Final = frozenset(["thinking", "enable_thinking", "thinking_effort"])

# The model was trained on these exact texts, so they must not be reworded.
_TOOLS_TEXT = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS_TEXT = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT_TEXT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_INVOKED_TEXT = "The system is invoked with `{}={}`.\n"
_TOOL_CHOICE_TEXTS: Final = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
_RAW_JSON_TEXT = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA_TEXT = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


class KimiRenderer(Renderer):
    """Renders a conversation as Kimi K3's elements."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def nearest_effort(self, effort: str) -> str | None:
        """Return the nearest of none, low, high and max."""
        return nearest_level(effort, (NO_EFFORT, *_EFFORTS))

    def render(self, chat: Conversation) -> Iterator[PromptPart]:
        """Yield the tools and the effort, the messages, the notices about the reply, and then the reply's opening."""
        kwargs = chat.template_kwargs
        if unknown := kwargs.keys() - _TEMPLATE_KWARGS:
            raise ChatFormatError(f"Kimi K3 has no chat_template_kwargs named {min(unknown)!r}. Leave it out.")
        thinking = bool(kwargs.get("thinking", kwargs.get("enable_thinking", chat.reasoning_effort != "none")))
        effort = kwargs.get("thinking_effort", chat.reasoning_effort or "max")
        if thinking and effort not in _EFFORTS:
            raise ChatFormatError(f"Kimi K3's reasoning effort is none, low, high or max, not {effort!r}.")
        if chat.continue_final_message and chat.messages[-1]["role"] != "assistant":
            raise ChatFormatError("Kimi K3 can continue only an assistant's message. Leave out continue_final_message.")

        if chat.tools:
            yield from _message(_TOOLS_TEXT.format(_compact(chat.tools)), role="system", type="tool-declare")
        if thinking:
            yield from _message(_EFFORT_TEXT.format(effort), role="system", type="thinking-effort")
        closed_messages = chat.messages[:-1] if chat.continue_final_message else chat.messages
        yield from _history(closed_messages, thinking)
        yield from _notices(chat)
        yield from _reply_opening(chat, thinking)

    def encode(self, parts: Iterable[PromptPart]) -> list[int]:
        """Tokenize each part by itself, so that a user's text never becomes a marker."""
        ids = []
        for part in parts:
            if isinstance(part, SpecialToken):
                ids.append(self._tokenizer.added[part.name])
            else:
                ids += self._tokenizer.encode_plain(part)
        return ids


def _history(messages: Sequence[_Json], thinking: bool) -> Iterator[PromptPart]:
    """Yield the messages. Tool results answer the calls of the last assistant's message before them."""
    calls: Sequence[_Json] = ()
    answered = 0
    for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            yield from _tool_results(run, calls, answered)
            answered += len(run)
        else:
            for message in run:
                yield from _turn(message, thinking)
        if role == "assistant":
            calls = run[-1].get("tool_calls", ())
            answered = 0


def _notices(chat: Conversation) -> Iterator[PromptPart]:
    """Yield the system messages that tell the model of the request's `tool_choice` and `response_format`."""
    if chat.tool_choice in _TOOL_CHOICE_TEXTS:
        notice = _INVOKED_TEXT.format("tool_choice", chat.tool_choice) + _TOOL_CHOICE_TEXTS[chat.tool_choice]
        yield from _message(notice, role="system", type="tool-choice")
    if chat.response_format in ("json_object", "json_schema"):
        notice = _INVOKED_TEXT.format("response_format", chat.response_format) + _RAW_JSON_TEXT
        if chat.response_format == "json_schema":
            notice += _SCHEMA_TEXT.format(_compact(chat.schema))
        yield from _message(notice, role="system", type="response-format")


def _reply_opening(chat: Conversation, thinking: bool) -> Iterator[PromptPart]:
    """Yield the start of the message that the model is to write or to continue."""
    if chat.continue_final_message:
        final_message = chat.messages[-1]
        yield from _opening_tag("message", role="assistant")
        if thinking:
            yield from _reasoning(final_message)
        yield from _opening_tag("response")
        yield final_message["content"]
    elif chat.add_generation_prompt:
        yield from _opening_tag("message", role="assistant")
        yield from _opening_tag("think" if thinking else "response")


def _turn(message: _Json, thinking: bool) -> Iterator[PromptPart]:
    """Render any message but a tool's result."""
    role = "system" if message["role"] == "developer" else message["role"]
    if role == "system" and message.get("tools"):
        return _message(_MORE_TOOLS_TEXT.format(_compact(message["tools"])), role=role, type="tool-declare")
    body = _assistant_body(message, thinking) if role == "assistant" else [message["content"]]
    if name := message.get("name"):
        return _message(*body, role=role, name=name)
    return _message(*body, role=role)


def _assistant_body(message: _Json, thinking: bool) -> Iterator[PromptPart]:
    if thinking:
        yield from _reasoning(message)
    yield from _element("response", message["content"])
    if calls := message.get("tool_calls"):
        rendered: list[PromptPart] = []
        for index, call in enumerate(calls, 1):
            rendered += _call(index, call["function"])
        yield from _element("tools", *rendered)


def _reasoning(message: _Json) -> Iterator[PromptPart]:
    reasoning = message.get("reasoning", "")
    return _element("think", reasoning if reasoning.strip() else "")


def _call(index: int, function: _Json) -> Iterator[PromptPart]:
    """Render a call with one element for each argument. Arguments that are not valid JSON stay one text."""
    arguments = function["arguments"]
    body: list[PromptPart] = []
    if isinstance(arguments, str):
        body += _element("json", arguments, type="object")
    else:
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            body += _element("argument", text, key=key, type=_JSON_TYPES.get(type(value), "null"))
    return _element("call", *body, tool=function["name"], index=index)


def _tool_results(results: list[_Json], calls: Sequence[_Json], answered: int) -> Iterator[PromptPart]:
    """Yield consecutive tool results. `answered` results for the same calls came earlier in the conversation.

    If each result gives the id of a call, they are put in the order of the calls. Otherwise they stay as they came.
    """
    ids = [call["id"] for call in calls]
    if all(result.get("tool_call_id") in ids for result in results):
        places = [ids.index(result["tool_call_id"]) for result in results]
        named: list[_Json] = [
            {**result, "name": calls[place]["function"]["name"]} for result, place in zip(results, places, strict=True)
        ]
        results = sorted(named, key=lambda result: ids.index(result["tool_call_id"]))
    for place, result in enumerate(results, answered):
        name = result.get("name")
        if not name and place < len(calls):
            name = calls[place]["function"]["name"]
        if not name:
            raise ChatFormatError("A tool result matches no call. Give it a call's tool_call_id, or the tool's name.")
        yield from _message(result["content"], role="tool", tool=name, index=place + 1)


def _message(*body: PromptPart, **attributes: object) -> Iterator[PromptPart]:
    yield from _element("message", *body, **attributes)
    yield _END_OF_MESSAGE


def _element(tag: str, *body: PromptPart, **attributes: object) -> Iterator[PromptPart]:
    yield from _opening_tag(tag, **attributes)
    yield from body
    yield from (_CLOSE, tag, _SEPARATOR)


def _opening_tag(tag: str, **attributes: object) -> Iterator[PromptPart]:
    """Yield an opening tag. Each part is tokenized by itself, so joining two of them would change the prompt."""
    yield from (_OPEN, tag)
    for name, value in attributes.items():
        escaped = str(value).replace("&", "&amp;").replace('"', "&quot;")
        yield from (f" {name}", '="', escaped, '"')
    yield _SEPARATOR


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
