"""Parses tool calls whose arguments are JSON: those of Hermes, Granite, Llama 3, Mistral, DeepSeek-V3 and Kimi K2."""

import re
from typing import Any

from stagewise_router.text.chat import strict_json
from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing, Sink
from stagewise_router.text.chat.parse_state import ParseState

PYTHON_TAG = "<|python_tag|>"
HERMES_CALL = "<tool_call>"
HERMES_CALL_END = "</tool_call>"
GRANITE_CALLS = "<|tool_call|>"
MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_CALL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"
KIMI_K2_CALLS = "<|tool_calls_section_begin|>"
KIMI_K2_CALL = "<|tool_call_begin|>"
KIMI_K2_ARGUMENTS = "<|tool_call_argument_begin|>"
KIMI_K2_CALL_END = "<|tool_call_end|>"
KIMI_K2_CALLS_END = "<|tool_calls_section_end|>"
# DeepSeek's markers have full-width bars (U+FF5C) in place of "|", and low blocks (U+2581) in place of "_".
DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"
DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
DEEPSEEK_CALL_END = "<\uff5ctool\u2581call\u2581end\uff5c>"
DEEPSEEK_CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"

# The characters that show where a JSON value ends. Outside a string, "<" begins a marker, so the value was left open.
_SIGNS_INSIDE_STRING = '"', "\\"
_SIGNS_OUTSIDE_STRING = '"', "{", "}", "[", "]", "<"
# Models often leave line breaks and tabs in a string unescaped, which JSON does not allow.
_CONTROL_ESCAPES = {code: strict_json.escape(chr(code)) for code in range(ord(" "))}


def parse_hermes(state: ParseState) -> Parsing[None]:
    """Read `<tool_call>{"name": "f", "arguments": {}}</tool_call>`.

    The tags may hold several calls, or a list of them. The closing tag may be missing, or follow a brace too many.
    """
    cursor = state.cursor
    yield from cursor.expect(HERMES_CALL)
    yield from _parse_objects_or_list(state)
    while (yield from cursor.accept("}")):
        yield from cursor.read_spaces()
    yield from cursor.accept(HERMES_CALL_END)


def parse_granite(state: ParseState) -> Parsing[None]:
    """Read a list of calls as Granite 3 writes it: after one of two markers, or with no marker at all."""
    cursor = state.cursor
    marker = yield from cursor.accept_any(GRANITE_CALLS, HERMES_CALL)
    yield from _parse_objects_or_list(state, known_tools_only=not marker)
    yield from cursor.accept(HERMES_CALL_END)


def parse_llama3(state: ParseState) -> Parsing[None]:
    """Read calls like `{"name": "f", "parameters": {}}`, perhaps after `<|python_tag|>`."""
    yield from state.cursor.accept(PYTHON_TAG)
    yield from parse_objects(state, known_tools_only=True)


def parse_mistral(state: ParseState) -> Parsing[None]:
    """Read `[TOOL_CALLS]f[ARGS]{}`, or the marker and a list of calls, as Mistral's older models write it."""
    cursor = state.cursor
    yield from cursor.expect(MISTRAL_CALLS)
    yield from cursor.read_spaces()
    if (yield from cursor.peek()) in ("[", "{"):
        yield from _parse_objects_or_list(state)
        return
    name = yield from cursor.read_word()
    if (yield from cursor.accept(MISTRAL_CALL_ID)):
        yield from cursor.read_word()
    yield from cursor.accept(MISTRAL_ARGUMENTS)
    state.start_call(name)
    yield from parse_arguments(state)
    state.end_call()


def parse_kimi_k2(state: ParseState) -> Parsing[None]:
    """Read a section of calls, each of which names its tool in an id like `functions.weather:0`."""
    cursor = state.cursor
    yield from cursor.accept(KIMI_K2_CALLS)
    while True:
        yield from cursor.expect(KIMI_K2_CALL)
        call_id = yield from cursor.read_word()
        yield from cursor.expect(KIMI_K2_ARGUMENTS)
        state.start_call(re.sub(r":\d+$", "", call_id.removeprefix("functions.")))
        yield from parse_arguments(state)
        yield from cursor.expect(KIMI_K2_CALL_END)
        state.end_call()
        yield from cursor.read_spaces()
        if (yield from cursor.accept(KIMI_K2_CALLS_END)) or not (yield from cursor.peek()):
            return


def parse_objects(state: ParseState, known_tools_only: bool = False) -> Parsing[None]:
    """Read calls that are JSON objects. Without a marker, only a known tool's name tells one from any other JSON."""
    cursor = state.cursor
    while True:
        yield from _parse_call_object(state, known_tools_only)
        state.end_call()
        yield from cursor.read_spaces()
        yield from cursor.accept_any(";", ",")
        yield from cursor.read_spaces()
        if not (yield from cursor.sees("{")):
            return


def _parse_objects_or_list(state: ParseState, known_tools_only: bool = False) -> Parsing[None]:
    """Read calls that are JSON objects, with or without square brackets around them."""
    cursor = state.cursor
    yield from cursor.read_spaces()
    is_list = yield from cursor.accept("[")
    yield from parse_objects(state, known_tools_only)
    if is_list:
        yield from cursor.accept("]")
        yield from cursor.read_spaces()


def parse_deepseek(state: ParseState) -> Parsing[None]:
    """Read a list of calls, as DeepSeek-V3, R1 or V3.1 writes it."""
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
    if not (has_arguments and (yield from cursor.sees(HERMES_CALL_END))):  # Models lose count of the braces.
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
    depth = 0
    in_string = False

    def keep(text: str) -> None:
        text = text.translate(_CONTROL_ESCAPES) if in_string else text
        parts.append(text)
        if sink:
            sink(text)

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
