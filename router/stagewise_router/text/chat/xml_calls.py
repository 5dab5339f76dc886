"""Parses and writes tool calls that have a tag for each argument: those of Qwen's XML, GLM, MiniMax-M2 and DSML.

A string stands between its tags as it is, and any other value as JSON. Only DeepSeek's DSML says which of the two a
value is. For the others, the tool's schema decides.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Final

from stagewise_router.text.chat import json_calls, strict_json
from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing, Sink
from stagewise_router.text.chat.json_calls import HERMES_CALL, HERMES_CALL_END
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.chat.pythonic import python_literal
from stagewise_router.text.chat.value_types import ValueType, argument_type

DSML = "\uff5cDSML\uff5c"  # One token, which stands inside each of DeepSeek's tags.
_QUOTES = '"', "'"


@dataclass(frozen=True)
class XmlTags:
    """The tags of one family's calls. Those that end in "=" are followed by a name."""

    block_start: str
    block_end: str
    call_start: str  # GLM has none, because each of its blocks is one call.
    call_end: str
    key_start: str
    key_end: str
    value_end: str
    value_start: str = ""
    quote: str = ""  # It stands around names.
    line_end: str = "\n"  # It follows each argument.
    padding: str = ""  # It stands around each value, and is not part of it.
    marks_strings: bool = False  # Whether each argument has the attribute string="true" or string="false".
    other_value_ends: tuple[str, ...] = ()  # These end a value whose own closing tag the model has left out.

    def before_value(self, key: str, is_string: bool) -> str:
        """Return the text that opens an argument."""
        attribute = f' string="{json.dumps(is_string)}"' if self.marks_strings else ""
        return f"{self.key_start}{self.quote}{key}{self.quote}{attribute}{self.key_end}{self.value_start}{self.padding}"

    @property
    def after_value(self) -> str:
        """The text that closes an argument."""
        return self.padding + self.value_end + self.line_end

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        """Return a call's arguments as the model writes them."""
        parts: list[str] = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            parts += self.before_value(key, isinstance(value, str)), text, self.after_value
        return "".join(parts)


QWEN_TAGS: Final = XmlTags(
    block_start=HERMES_CALL,
    block_end=HERMES_CALL_END,
    call_start="<function=",
    call_end="</function>",
    key_start="<parameter=",
    key_end=">",
    value_end="</parameter>",
    padding="\n",
    other_value_ends=("\n<parameter=", "\n</function>"),
)
GLM45_TAGS: Final = XmlTags(
    block_start=HERMES_CALL,
    block_end="",
    call_start="",
    call_end=HERMES_CALL_END,
    key_start="<arg_key>",
    key_end="</arg_key>",
    value_start="\n<arg_value>",
    value_end="</arg_value>",
)
GLM47_TAGS: Final = replace(GLM45_TAGS, value_start="<arg_value>", line_end="")
MINIMAX_TAGS: Final = XmlTags(
    block_start="<minimax:tool_call>",
    block_end="</minimax:tool_call>",
    call_start="<invoke name=",
    call_end="</invoke>",
    key_start="<parameter name=",
    key_end=">",
    value_end="</parameter>",
    quote='"',
)
DEEPSEEK_V32_TAGS: Final = XmlTags(
    block_start=f"<{DSML}function_calls>",
    block_end=f"</{DSML}function_calls>",
    call_start=f"<{DSML}invoke name=",
    call_end=f"</{DSML}invoke>",
    key_start=f"<{DSML}parameter name=",
    key_end=">",
    value_end=f"</{DSML}parameter>",
    quote='"',
    marks_strings=True,
)
DEEPSEEK_V4_TAGS: Final = replace(
    DEEPSEEK_V32_TAGS, block_start=f"<{DSML}tool_calls>", block_end=f"</{DSML}tool_calls>"
)


def parse_block(tags: XmlTags, state: ParseState) -> Parsing[None]:
    """Read a block of calls. The model may leave out the block's own tags, or put a call in JSON between them."""
    cursor = state.cursor
    has_block = yield from cursor.accept(tags.block_start)
    yield from cursor.read_spaces()
    if (yield from cursor.sees("{")):
        yield from json_calls.parse_objects(state)
        yield from cursor.accept(tags.block_end or tags.call_end)
        return
    while True:
        yield from _parse_call(tags, state, known_tools_only=not has_block)
        yield from cursor.read_spaces()
        if not tags.call_start or not (yield from cursor.sees(tags.call_start)):
            break
    yield from cursor.accept(tags.block_end)


def _parse_call(tags: XmlTags, state: ParseState, known_tools_only: bool) -> Parsing[None]:
    """Read one call, whose arguments are either in tags or one JSON object."""
    cursor = state.cursor
    yield from cursor.expect(tags.call_start)
    quote = yield from cursor.accept_any(*_QUOTES)
    name = yield from cursor.read_word()
    yield from cursor.expect(quote)
    if tags.call_start:
        yield from cursor.expect(">")
    yield from cursor.read_spaces()
    if (known_tools_only and name not in state.tools) or (yield from cursor.peek()) not in ("<", "{"):
        raise MalformedCall
    state.start_call(name)
    if (yield from cursor.sees("{")):
        yield from json_calls.parse_arguments(state)
    else:
        yield from _parse_arguments(tags, state, state.tools.get(name, {}))
    yield from cursor.expect(tags.call_end)
    state.end_call()


def _parse_arguments(tags: XmlTags, state: ParseState, schema: dict[str, Any]) -> Parsing[None]:
    """Read any number of arguments, and report them as a JSON object."""
    cursor = state.cursor
    has_arguments = False
    while (yield from cursor.accept(tags.key_start)):
        key, attributes = yield from _read_key(tags, cursor)
        prefix = ", " if has_arguments else "{"
        state.add_arguments(f"{prefix}{strict_json.dumps(key)}: ")
        has_arguments = True
        if 'string="true"' in attributes:
            yield from _stream_string(tags, state)
        elif 'string="false"' in attributes:
            yield from _parse_typed_value(tags, state, ValueType(frozenset(), ()))
        else:
            yield from _parse_typed_value(tags, state, argument_type(key, schema))
        yield from cursor.read_spaces()
    state.add_arguments("}" if has_arguments else "{}")


def _read_key(tags: XmlTags, cursor: Cursor) -> Parsing[tuple[str, str]]:
    """Take all that comes before an argument's value, and return its name and the text of any other attributes."""
    if tags.quote and (quote := (yield from cursor.accept_any(*_QUOTES))):
        key = yield from cursor.read_until(quote)
        attributes = yield from cursor.read_until(tags.key_end)
    else:
        key = (yield from cursor.read_until(tags.key_end)).strip()
        attributes = ""
    cursor.take(len(tags.key_end))
    if tags.value_start:
        yield from cursor.expect(tags.value_start.strip())
    yield from cursor.accept(tags.padding)
    return key, attributes


def _parse_typed_value(tags: XmlTags, state: ParseState, expected: ValueType) -> Parsing[None]:
    """Read a value, and report it as the type that it is expected to have."""
    if expected.types == {"string"} and expected.bare_strings:
        yield from _stream_string(tags, state)
        return
    parts: list[str] = []
    yield from _stream_value(tags, state.cursor, parts.append)
    state.add_arguments(strict_json.dumps(_decode("".join(parts), expected)))


def _decode(text: str, expected: ValueType) -> Any:
    """Return the value that a text stands for. If it has none of the expected types, that is left to the client."""
    may_be_string = "string" in expected.types
    try:
        value = _json_or_python(text, tries_python=not may_be_string or text == "None")
        strict_json.dumps(value)  # This refuses a value that could not be sent to the client.
    except MalformedCall:
        return text
    if isinstance(value, str):
        return text if expected.bare_strings else value
    return text if may_be_string and not expected.allows(value) else value


def _json_or_python(text: str, tries_python: bool) -> Any:
    try:
        return strict_json.loads(text)
    except MalformedCall:
        if not tries_python:
            raise
    return python_literal(text)  # Qwen's template shows the model True, False and None.


def _stream_string(tags: XmlTags, state: ParseState) -> Parsing[None]:
    state.add_arguments('"')
    yield from _stream_value(tags, state.cursor, lambda text: state.add_arguments(strict_json.escape(text)))
    state.add_arguments('"')


def _stream_value(tags: XmlTags, cursor: Cursor, sink: Sink) -> Parsing[None]:
    """Pass a value's text to `sink`, and take its closing tag.

    Nothing in a value is escaped. So a closing tag counts only if another argument or the end of the call follows it.
    A value may well be XML. So if its closing tag is missing or misplaced, no text may follow that end of the call.
    """
    usual_end = tags.padding + tags.value_end
    while marker := (yield from cursor.stream_until(usual_end, tags.value_end, *tags.other_value_ends, sink=sink)):
        closing_tag = "" if marker in tags.other_value_ends else cursor.take(len(marker))
        taken = closing_tag + (yield from cursor.read_spaces())
        if (yield from cursor.sees(tags.key_start)):
            return
        sees_call_end = yield from cursor.sees(tags.call_end)
        if sees_call_end and (marker == usual_end or not (yield from _text_follows_call(tags, cursor))):
            return
        if closing_tag and tags.padding and taken.endswith(tags.padding):  # It may belong to the real closing tag.
            taken = taken.removesuffix(tags.padding)
            cursor.give_back(tags.padding)
        sink(taken)
    raise MalformedCall


def _text_follows_call(tags: XmlTags, cursor: Cursor) -> Parsing[bool]:
    """Look past the call's closing tag, which comes next, and say whether anything but a block's tags is there."""
    taken = cursor.take(len(tags.call_end)) + (yield from cursor.read_spaces())
    sees_tag = yield from cursor.sees_any(tags.block_end, tags.block_start, tags.call_start)
    sees_more = yield from cursor.peek()
    cursor.give_back(taken)
    return bool(sees_more) and not sees_tag
