"""Parses tool calls whose arguments are JSON: those of Hermes, Llama 3 and DeepSeek."""

from typing import Any

from stagewise_router.text.chat import strict_json
from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing, Sink
from stagewise_router.text.chat.parse_state import ParseState

PYTHON_TAG = "<|python_tag|>"
HERMES_CALL = "<tool_call>"
HERMES_CALL_END = "</tool_call>"
# DeepSeek's markers have full-width bars (U+FF5C) in place of "|", and low blocks (U+2581) in place of "_".
DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"
DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
DEEPSEEK_CALL_END = "<\uff5ctool\u2581call\u2581end\uff5c>"
DEEPSEEK_CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"

# The characters that show where a JSON value ends. Outside a string, "<" begins a marker, so the value was left open.
_SIGNS_INSIDE_STRING = '"', "\\"
_SIGNS_OUTSIDE_STRING = '"', "{", "}", "[", "]", "<"


def parse_hermes(state: ParseState) -> Parsing[None]:
    """Read text with calls like `<tool_call>{"name": "f", "arguments": {}}</tool_call>` in it."""
    while (yield from state.cursor.stream_until(HERMES_CALL, sink=state.add_content)):
        yield from state.try_calls(_parse_hermes_call(state))


def _parse_hermes_call(state: ParseState) -> Parsing[None]:
    cursor = state.cursor
    yield from cursor.expect(HERMES_CALL)
    yield from _parse_call_object(state, known_tools_only=False)
    yield from cursor.read_spaces()
    if (yield from cursor.peek()):  # The closing tag may be left out at the end of the reply.
        yield from cursor.expect(HERMES_CALL_END)
    state.end_call()


def parse_llama3(state: ParseState) -> Parsing[None]:
    """Read text with calls like `{"name": "f", "parameters": {}}` at its start or after `<|python_tag|>`."""
    cursor = state.cursor
    spaces = yield from cursor.read_spaces()
    state.add_content(spaces)
    if (yield from cursor.sees("{")):
        yield from state.try_calls(parse_bare_calls(state))
    while (yield from cursor.stream_until(PYTHON_TAG, sink=state.add_content)):
        cursor.take(len(PYTHON_TAG))
        yield from state.try_calls(parse_bare_calls(state))


def parse_bare_calls(state: ParseState) -> Parsing[None]:
    """Read calls that are JSON objects with no marker. Only a known tool's name tells one from any other JSON."""
    cursor = state.cursor
    while True:
        yield from _parse_call_object(state, known_tools_only=True)
        state.end_call()
        yield from cursor.read_spaces()
        if (yield from cursor.peek()) in (";", ","):
            cursor.take(1)
        yield from cursor.read_spaces()
        if not (yield from cursor.sees("{")):
            return


def parse_deepseek(state: ParseState) -> Parsing[None]:
    """Read text with lists of calls in it, as DeepSeek-V3, R1 or V3.1 writes them."""
    while (yield from state.cursor.stream_until(DEEPSEEK_CALLS, sink=state.add_content)):
        yield from state.try_calls(_parse_deepseek_calls(state))


def _parse_deepseek_calls(state: ParseState) -> Parsing[None]:
    cursor = state.cursor
    yield from cursor.expect(DEEPSEEK_CALLS)
    while True:
        yield from _parse_deepseek_call(state)
        yield from cursor.read_spaces()
        if (yield from cursor.accept(DEEPSEEK_CALLS_END)) or not (yield from cursor.peek()):
            return


def _parse_deepseek_call(state: ParseState) -> Parsing[None]:
    """Read one call.

    V3.1 writes the name, the separator and the arguments. V3 and R1 write the word "function", the separator, the name
    and then the arguments in a Markdown fence.
    """
    cursor = state.cursor
    yield from cursor.expect(DEEPSEEK_CALL)
    name = (yield from cursor.read_until(DEEPSEEK_SEPARATOR)).strip()
    yield from cursor.expect(DEEPSEEK_SEPARATOR)
    yield from cursor.read_spaces()
    is_fenced = name == "function" and not (yield from cursor.sees("{"))
    if is_fenced:
        name = (yield from cursor.read_until("```json")).strip()
        yield from cursor.expect("```json")
    state.start_call(name)
    yield from parse_arguments(state)
    if is_fenced:
        yield from cursor.expect("```")
    yield from cursor.expect(DEEPSEEK_CALL_END)
    state.end_call()


def parse_arguments(state: ParseState) -> Parsing[None]:
    """Read a JSON object, and report it as the current call's arguments while it arrives."""
    yield from state.cursor.read_spaces()
    if not (yield from state.cursor.sees("{")):
        raise MalformedCall
    yield from _parse_value(state.cursor, state.add_arguments)


def _parse_call_object(state: ParseState, known_tools_only: bool) -> Parsing[None]:
    """Read `{"name": ..., "arguments": ...}` with its keys in any order. The arguments stream if the name is first."""
    cursor = state.cursor
    has_name = False
    has_arguments = False
    has_streamed = False
    arguments: Any = {}
    yield from cursor.expect("{")
    while True:
        key = yield from _parse_value(cursor)
        yield from cursor.expect(":")
        yield from cursor.read_spaces()
        if key == "name" and not has_name:
            has_name = True
            yield from _parse_name(state, known_tools_only)
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            if has_name and (yield from cursor.sees("{")):
                has_streamed = True
                yield from _parse_value(cursor, state.add_arguments)
            else:
                arguments = _unwrap_arguments((yield from _parse_value(cursor)))
        else:
            yield from _parse_value(cursor)  # Any other key is ignored.
        yield from cursor.read_spaces()
        if not (yield from cursor.accept(",")):
            break
    yield from cursor.expect("}")
    if not has_name or not isinstance(arguments, dict):
        raise MalformedCall
    if not has_streamed:
        state.add_arguments(strict_json.dumps(arguments))


def _parse_name(state: ParseState, known_tools_only: bool) -> Parsing[None]:
    """Read a tool's name as a JSON string, and start its call."""
    name = yield from _parse_value(state.cursor)
    is_known = isinstance(name, str) and name in state.tools
    if known_tools_only and not is_known:
        raise MalformedCall
    strict_json.dumps(name)  # This refuses a name that could not be sent to the client.
    state.start_call(name)


def _unwrap_arguments(value: Any) -> Any:
    """Decode arguments that the model wrote as JSON inside a string, and turn any empty value into an empty object."""
    if value and isinstance(value, str):
        value = strict_json.loads(value)
    return value or {}


def _parse_value(cursor: Cursor, sink: Sink | None = None) -> Parsing[Any]:
    """Read one JSON value, and return it. The text of a string, object or array also goes to `sink` as it arrives."""
    yield from cursor.read_spaces()
    if (yield from cursor.peek()) not in ('"', "{", "["):
        scalar = yield from cursor.read_until(",", "}")
        return strict_json.loads(scalar)

    parts: list[str] = []

    def keep(text: str) -> None:
        parts.append(text)
        if sink:
            sink(text)

    depth = 0
    in_string = False
    while True:
        signs = _SIGNS_INSIDE_STRING if in_string else _SIGNS_OUTSIDE_STRING
        sign = yield from cursor.stream_until(*signs, sink=keep)
        if sign in ("", "<"):
            raise MalformedCall
        length = 2 if sign == "\\" else 1  # A backslash is taken with the character that it escapes.
        keep((yield from cursor.read(length)))
        if sign == '"':
            in_string = not in_string
        elif sign in "{[":
            depth += 1
        elif sign in "}]":
            depth -= 1
        if depth == 0 and not in_string:
            return strict_json.loads("".join(parts))
