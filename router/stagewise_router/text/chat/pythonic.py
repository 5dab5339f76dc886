"""Parses Llama 4's tool calls, such as `[f(a=1), g(b="x")]`. Values are parsed as literals, and never run."""

import ast
import json
import string
import unicodedata
import warnings
from typing import Any, Final

from stagewise_router.text.chat import strict_json
from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing
from stagewise_router.text.chat.json_calls import parse_objects
from stagewise_router.text.chat.parse_state import ParseState

PYTHON_START = "<|python_start|>"
PYTHON_END = "<|python_end|>"

# What a backslash and the character after it stand for in a Python string.
_ESCAPES: Final = {
    "\\": "\\",
    "'": "'",
    '"': '"',
    "a": "\a",
    "b": "\b",
    "f": "\f",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "v": "\v",
    "\n": "",
}
_HEX_DIGITS: Final = {"x": 2, "u": 4, "U": 8}  # How many digits follow each of these escapes.
_OCTAL_DIGITS: Final = frozenset(string.octdigits)
_MAX_OCTAL_DIGITS = 3
_JSON_CONSTANTS: Final = {"true": True, "false": False, "null": None}


def parse_pythonic(state: ParseState) -> Parsing[None]:
    """Read a list of calls, or calls as bare JSON objects, which is what Meta's own template asks for."""
    cursor = state.cursor
    yield from cursor.accept(PYTHON_START)
    yield from cursor.read_spaces()
    if (yield from cursor.sees("{")):
        yield from parse_objects(state, known_tools_only=True)
    else:
        yield from _parse_list(state)
    yield from cursor.read_spaces()
    yield from cursor.accept(PYTHON_END)


def _parse_list(state: ParseState) -> Parsing[None]:
    """Read calls between square brackets. Each may be in Python's syntax or a JSON object."""
    cursor = state.cursor
    yield from cursor.expect("[")
    while True:
        yield from cursor.read_spaces()
        if (yield from cursor.sees("{")):
            yield from parse_objects(state, known_tools_only=True)
        else:
            yield from _parse_call(state)
        yield from cursor.read_spaces()
        yield from cursor.accept(",")
        yield from cursor.read_spaces()
        if (yield from cursor.accept("]")) or not (yield from cursor.peek()):
            return


def _parse_call(state: ParseState) -> Parsing[None]:
    """Read `name(key=value, ...)`, and report its arguments as a JSON object."""
    cursor = state.cursor
    name = yield from cursor.read_word()
    if name not in state.tools:  # Prose can look like a list of calls.
        raise MalformedCall
    yield from cursor.expect("(")
    state.start_call(name)
    has_arguments = False
    while key := (yield from cursor.read_word()):
        yield from cursor.expect("=")
        yield from cursor.read_spaces()
        prefix = ", " if has_arguments else "{"
        state.add_arguments(f"{prefix}{strict_json.dumps(key)}: ")
        has_arguments = True
        if (yield from cursor.peek()) in ("'", '"'):
            yield from _stream_string(state)
        else:
            value = yield from _read_literal(cursor)
            state.add_arguments(strict_json.dumps(value))
        yield from cursor.read_spaces()
        if not (yield from cursor.accept(",")):
            break
    yield from cursor.expect(")")
    state.add_arguments("}" if has_arguments else "{}")
    state.end_call()


def _stream_string(state: ParseState) -> Parsing[None]:
    """Read a Python string, and report it as a JSON string while it arrives."""
    cursor = state.cursor

    def add_text(text: str) -> None:
        state.add_arguments(strict_json.escape(text))

    quote = cursor.take(1)
    is_triple = yield from cursor.accept(quote * 2)
    closing = quote * 3 if is_triple else quote
    state.add_arguments('"')
    while (yield from cursor.stream_until(closing, "\\", sink=add_text)) == "\\":
        try:
            meaning = yield from _read_escape(cursor)
        except (ValueError, OverflowError, KeyError) as error:  # No character has that number or name.
            raise MalformedCall from error
        # Unlike `strict_json.escape`, this writes only ASCII, so each half of a surrogate pair can pass by itself.
        state.add_arguments(json.dumps(meaning)[1:-1])
    yield from cursor.expect(closing)
    state.add_arguments('"')


def _read_escape(cursor: Cursor) -> Parsing[str]:
    """Take one escape sequence of Python's, and return what it stands for."""
    sequence = yield from cursor.read(2)
    letter = sequence.removeprefix("\\")
    if letter in _HEX_DIGITS:
        digits = yield from cursor.read(_HEX_DIGITS[letter])
        return chr(int(digits, 16))
    if letter in _OCTAL_DIGITS:
        digits = letter
        while len(digits) < _MAX_OCTAL_DIGITS and (yield from cursor.peek()) in _OCTAL_DIGITS:
            digits += cursor.take(1)
        return chr(int(digits, 8))
    if letter == "N" and (yield from cursor.accept("{")):
        name = yield from cursor.read_until("}")
        cursor.take(1)
        return unicodedata.lookup(name)
    return _ESCAPES.get(letter, sequence)  # As in Python, an unknown escape keeps its backslash.


def _read_literal(cursor: Cursor) -> Parsing[Any]:
    """Take a Python literal, up to the comma or parenthesis that ends the argument, and return its value."""
    source = ""
    depth = 0
    open_quote = None
    while character := (yield from cursor.peek()):
        if open_quote:
            if character == open_quote:
                open_quote = None
            elif character == "\\":
                source += yield from cursor.read(2)
                continue
        elif depth == 0 and character in ",)":
            break
        elif character in "'\"":
            open_quote = character
        elif character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        source += cursor.take(1)
    return python_literal(source)


def python_literal(source: str) -> Any:
    """Return the value of a Python literal, or raise `MalformedCall`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python would warn of an unknown escape, in the router's log.
            tree = ast.parse(source.strip(), mode="eval")
        return ast.literal_eval(_JsonConstants().visit(tree))
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise MalformedCall from error


class _JsonConstants(ast.NodeTransformer):
    """Lets a Python literal use JSON's true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Replace one of those names with its value."""
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
