"""The chat format of Kimi K3.

A reply is a tree of elements, as in XML. `<|open|>call tool="f"<|sep|>` opens one, and `<|close|>call<|sep|>` closes
it. Only the markers are special tokens: the names and attributes between them are ordinary text.
"""

import re
from typing import NamedTuple

from stagewise_router.text.chat import strict_json
from stagewise_router.text.chat.chat_format import AllowedReply, ChatFormat, ReplyStart
from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing
from stagewise_router.text.chat.json_calls import parse_arguments
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.lark_builder import LarkBuilder

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"
MARKERS = OPEN, CLOSE, SEPARATOR, END_OF_MESSAGE

_CALL_INDEX = "/[1-9][0-9]?/"  # In a grammar, calls are numbered from 1 to 99.
_ATTRIBUTE = re.compile(r'\b(\w+)="([^"]*)"')  # Without \b, a long word would be read again from each of its letters.


class KimiFormat(ChatFormat):
    """Parses and forces Kimi K3's replies, which hold the elements `think`, `response` and `tools`, in that order."""

    markers = OPEN, CLOSE, SEPARATOR
    stop_markers = (END_OF_MESSAGE,)

    def start_after_prompt(self, prompt_tail: str) -> ReplyStart:
        """Look at which element the prompt opens last: `think` or `response`."""
        return "reasoning" if prompt_tail.endswith(_opening("think")) else "answer"

    def parse(self, state: ParseState, start: ReplyStart) -> Parsing[None]:
        """Read calls as calls, the text of `think` as reasoning, and all other text as content."""
        cursor = state.cursor
        sink = state.add_reasoning if start == "reasoning" else state.add_content
        while (yield from cursor.stream_until(OPEN, CLOSE, sink=sink)):
            if state.tools and (yield from cursor.sees(f"{OPEN}call ")):
                yield from state.try_calls(_parse_call(state))
            else:
                tag: list[str] = []
                marker = yield from cursor.stream_until(SEPARATOR, sink=tag.append)
                cursor.take(len(marker))
                sink = state.add_reasoning if "".join(tag) == f"{OPEN}think" else state.add_content

    def grammar(self, lark: LarkBuilder, start: ReplyStart, allowed: AllowedReply) -> str:
        """Return the Lark expression for the rest of the message that the prompt opened."""
        text = f"{lark.text_without(CLOSE)}?"
        end_of_response = lark.literal(_closing("response"))
        options = []
        if allowed.tools:
            calls = f"{end_of_response} {_tools_element(lark, allowed)}"
            options.append(f"{text} {calls}" if allowed.free_text else calls)
        if allowed.may_answer:
            options.append(f"{allowed.answer_rule or text} {end_of_response}")
        reasoning = ""
        if start == "reasoning":
            reasoning = f"{lark.text_through(_closing('think'))} {lark.literal(_opening('response'))}"
        return f"{reasoning} {lark.any_of(options)} {lark.literal(_closing('message'))}"


def _opening(tag: str) -> str:
    return f"{OPEN}{tag}{SEPARATOR}"


def _closing(name: str) -> str:
    return f"{CLOSE}{name}{SEPARATOR}"


def _tools_element(lark: LarkBuilder, allowed: AllowedReply) -> str:
    """Return the Lark expression for the calls. Each has its arguments in a `json` element, which a schema can fit."""
    after_index = lark.literal(f'"{SEPARATOR}' + _opening('json type="object"'))
    after_arguments = lark.literal(_closing("json") + _closing("call"))
    call_of_each_tool = []
    for tool in allowed.tools:
        before_index = lark.literal(f'{OPEN}call tool="{tool.name}" index="')
        arguments = lark.schema(tool.schema)
        call_of_each_tool.append(f"{before_index} {_CALL_INDEX} {after_index} {arguments} {after_arguments}")
    call = lark.any_of(call_of_each_tool)
    calls = f"{call}+" if allowed.parallel_calls else call
    return f"{lark.literal(_opening('tools'))} {calls} {lark.literal(_closing('tools'))}"


class _OpeningTag(NamedTuple):
    """The name and the attributes with which an element opens."""

    name: str
    attributes: dict[str, str]


def _read_tag(cursor: Cursor) -> Parsing[_OpeningTag]:
    """Take an opening tag, and undo the escapes in its attributes."""
    yield from cursor.expect(OPEN)
    text = yield from cursor.read_until(SEPARATOR)
    cursor.take(len(SEPARATOR))
    name, _, _ = text.partition(" ")
    pairs = _ATTRIBUTE.findall(text)
    return _OpeningTag(name, {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs})


def _parse_call(state: ParseState) -> Parsing[None]:
    """Read one `call` element."""
    tag = yield from _read_tag(state.cursor)
    state.start_call(tag.attributes.get("tool"))
    yield from state.cursor.read_spaces()
    yield from _parse_call_body(state)
    yield from state.cursor.expect(_closing("call"))
    state.end_call()


def _parse_call_body(state: ParseState) -> Parsing[None]:
    """Read one `json` element or any number of `argument` elements, and report them as a JSON object."""
    cursor = state.cursor
    has_arguments = False
    while (yield from cursor.sees(OPEN)):
        tag = yield from _read_tag(cursor)
        if tag.name == "json" and not has_arguments:
            yield from parse_arguments(state)
            yield from cursor.expect(_closing("json"))
            return
        if tag.name != "argument" or "key" not in tag.attributes:
            raise MalformedCall
        prefix = ", " if has_arguments else "{"
        state.add_arguments(f"{prefix}{strict_json.dumps(tag.attributes['key'])}: ")
        has_arguments = True
        yield from _parse_argument_value(state, tag.attributes.get("type", "string"))
        yield from cursor.read_spaces()
    state.add_arguments("}" if has_arguments else "{}")


def _parse_argument_value(state: ParseState, json_type: str) -> Parsing[None]:
    """Read the rest of an `argument` element. A string is written as it is, and any other value as JSON."""
    cursor = state.cursor
    closing = _closing("argument")
    if json_type == "string":
        state.add_arguments('"')
        yield from cursor.stream_until(closing, sink=lambda text: state.add_arguments(strict_json.escape(text)))
        state.add_arguments('"')
    else:
        value = strict_json.loads((yield from cursor.read_until(closing)))
        state.add_arguments(strict_json.dumps(value))
    yield from cursor.expect(closing)
