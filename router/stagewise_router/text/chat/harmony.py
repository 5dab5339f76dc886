"""Harmony, the chat format of gpt-oss.

A reply is a run of messages. Each has a header that names its channel, and the tool if the message is a call:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

An answer is a message in the channel `final`.
"""

import re
from collections import deque
from typing import Any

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
_INSTRUCTION_ROLES = "system", "developer"

_Json = dict[str, Any]


class HarmonyFormat(ChatFormat):
    """Parses and forces gpt-oss's replies, and rearranges conversations for its template."""

    markers = CHANNEL, _MESSAGE, _END, _START, _CALL, _CONSTRAIN
    stop_markers = _RETURN, _CALL
    non_stop_markers = (_END,)
    reasoning_efforts = "low", "medium", "high"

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
            options.append(f"{lark.literal(header + _MESSAGE)} {tool.arguments}")
        if allowed.may_answer:
            options.append(f"{lark.literal(_ANSWER_CHANNEL + _MESSAGE)} {answer}")
        reasoning = f"{lark.literal(_REASONING_CHANNEL + _MESSAGE)} {lark.text_through(_END)}"
        next_message = lark.literal(f"{_START}assistant")
        return f"({reasoning} {next_message})? {lark.any_of(options)}"

    def for_template(self, messages: list[_Json]) -> list[_Json]:
        """Rearrange the messages so that gpt-oss's template drops nothing.

        The template reads instructions only from the first message, and only one tool call from each message.
        """
        return _split_calls(_merge_instructions(messages))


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


def _merge_instructions(messages: list[_Json]) -> list[_Json]:
    """Join all system and developer messages into one system message at the start."""
    instructions = [each["content"] for each in messages if each["role"] in _INSTRUCTION_ROLES]
    others = [each for each in messages if each["role"] not in _INSTRUCTION_ROLES]
    if not instructions:
        return others
    return [{"role": "system", "content": "\n\n".join(instructions)}, *others]


def _split_calls(messages: list[_Json]) -> list[_Json]:
    """Replace each message that has tool calls with one message for each call."""
    rearranged = []
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        if not message.get("tool_calls"):
            rearranged.append(message)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        rearranged += _pair_calls_with_results(message, results)
    return rearranged


def _pair_calls_with_results(message: _Json, results: list[_Json]) -> list[_Json]:
    """Put each of a message's calls just before its result. Calls that have no result come last."""
    unanswered = list(message["tool_calls"])
    paired = []
    for result in results:
        if unanswered:
            paired.append(_call_message(_pop_answered_call(unanswered, result)))
        paired.append(result)
    paired += [_call_message(call) for call in unanswered]
    # The template takes the reasoning before a call as `thinking`, and allows no content beside it.
    texts = message.get("reasoning"), message["content"]
    paired[0]["thinking"] = "\n".join(text for text in texts if text)
    return paired


def _pop_answered_call(calls: list[_Json], result: _Json) -> _Json:
    """Remove and return the call whose id the result gives, or else the first call."""
    for index, call in enumerate(calls):
        if call["id"] == result.get("tool_call_id"):
            return calls.pop(index)
    return calls.pop(0)


def _call_message(call: _Json) -> _Json:
    return {"role": "assistant", "content": "", "thinking": "", "tool_calls": [call]}
