"""Harmony, the chat format of gpt-oss.

A reply is a run of messages. Each has a header that names its channel, and the tool if the message is a call:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

An answer is a message in the channel `final`.
"""

import re
from typing import Any

from stagewise_router.text.chat import call_history, turn_order
from stagewise_router.text.chat.chat_format import AllowedReply, ChatFormat, ReplyStart
from stagewise_router.text.chat.cursor import MalformedCall, Parsing
from stagewise_router.text.chat.json_calls import parse_arguments
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.lark_builder import LarkBuilder

CHANNEL = "<|channel|>"
_START = "<|start|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CALL = "<|call|>"
_RETURN = "<|return|>"

_REASONING_CHANNEL = f"{CHANNEL}analysis"
_ANSWER_CHANNEL = f"{CHANNEL}final"
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_TOOL_PREFIX = "functions."  # A recipient that starts with this is one of the client's tools.

_Json = dict[str, Any]


class HarmonyFormat(ChatFormat):
    """Parses and forces gpt-oss's replies, and rearranges conversations for its template."""

    markers = CHANNEL, _MESSAGE, _END, _START, _CALL, _CONSTRAIN
    stop_markers = _RETURN, _CALL
    non_stop_markers = (_END,)

    def start_after_prompt(self, prompt_tail: str) -> ReplyStart:
        """Leave it undecided, because the model chooses the channel of its first message."""
        return "undecided"

    def parse(self, state: ParseState, start: ReplyStart) -> Parsing[None]:
        """Read one message after another until the reply ends."""
        if start == "answer":  # The reply continues a message, whose header is in the prompt.
            yield from _parse_body(state, _ANSWER_CHANNEL)
        while (yield from state.cursor.peek()):
            header = yield from _parse_header(state)
            yield from _parse_body(state, header)

    def grammar(self, lark: LarkBuilder, start: ReplyStart, allowed: AllowedReply) -> str:
        """Return the Lark expression for an optional message of reasoning, and then one call or an answer."""
        text = lark.text_without(_END)
        answer = allowed.answer_rule or text
        if start == "answer":
            return answer
        options = []
        for tool in allowed.tools:
            header = f"{CHANNEL}commentary to={_TOOL_PREFIX}{tool.name} {_CONSTRAIN}json"
            options.append(f"{lark.literal(header + _MESSAGE)} {lark.schema(tool.schema)}")
        if allowed.may_answer:
            options.append(f"{lark.literal(_ANSWER_CHANNEL + _MESSAGE)} {answer}")
        reasoning = f"{lark.literal(_REASONING_CHANNEL + _MESSAGE)} {lark.text_through(_END)}"
        next_message = lark.literal(f"{_START}assistant")
        return f"({reasoning} {next_message})? {lark.any_of(options)}"

    def for_template(self, messages: list[_Json]) -> list[_Json]:
        """Rearrange the messages for gpt-oss's template, which reads one opening instruction and one call a message."""
        leading, rest = turn_order.split_leading_instructions(messages)
        instructions = [turn_order.joined(leading) | {"role": "system"}] if leading else []
        return instructions + [_with_thinking(message) for message in call_history.with_one_call_each(rest)]


def _parse_header(state: ParseState) -> Parsing[str]:
    """Take a message's header, and return it."""
    parts: list[str] = []
    marker = yield from state.cursor.stream_until(_MESSAGE, sink=parts.append)
    state.cursor.take(len(marker))
    header = "".join(parts)
    if not marker and CHANNEL not in header and _START not in header:
        state.add_content(header)  # The model ignored the format, and wrote plain text.
    return header


def _parse_body(state: ParseState, header: str) -> Parsing[None]:
    """Read the rest of a message as a call, as reasoning or as content, whichever its header says."""
    found = _RECIPIENT.search(header)
    recipient = found[1] if found else ""
    sink = state.add_content
    if state.tools and recipient.startswith(_TOOL_PREFIX):
        yield from state.try_calls(_parse_call(state, recipient.removeprefix(_TOOL_PREFIX)))
    elif _REASONING_CHANNEL in header:
        sink = state.add_reasoning
    marker = yield from state.cursor.stream_until(_END, _CALL, sink=sink)
    state.cursor.take(len(marker))


def _parse_call(state: ParseState, name: str) -> Parsing[None]:
    """Read a call's arguments. Only a marker or the end of the reply may follow them."""
    state.start_call(name)
    yield from parse_arguments(state)
    yield from state.cursor.read_spaces()
    if (yield from state.cursor.peek()) not in ("", "<"):
        raise MalformedCall
    state.end_call()


def _with_thinking(message: _Json) -> _Json:
    """Move the reasoning and the text before a call to `thinking`, beside which the template allows no content."""
    if not message.get("tool_calls"):
        return message
    thinking = "\n".join(text for text in (message.get("reasoning"), message["content"]) if text)
    return {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": message["tool_calls"]}
