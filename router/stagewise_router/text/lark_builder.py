"""Writes grammars in Lark, the notation that llguidance compiles."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise_router.text import client_grammar
from stagewise_router.text.grammar_error import GrammarError
from stagewise_router.text.schema_rewrites import enforceable

_MAX_GRAMMAR_CHARACTERS = 1 << 19  # A larger grammar is refused before any time goes into compiling it.
# One mask can take time in the square of a pattern's length, and masks are computed on the event loop.
_MAX_PATTERN_CHARACTERS = 4096
# White space in JSON is fixed, because a model that may add its own can go on doing so for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JSON_OPTIONS = _JSON_STYLE | {"coerce_one_of": True}  # llguidance can enforce `oneOf` only as if it were `anyOf`.
# With forcing, each mask tokenizes all the text that must follow. For a{999999}, that holds up the event loop for
# seconds.
_OPTIONS = '%llguidance {"no_forcing": true}'
# The shapes of the markers that can be special tokens. The last is DeepSeek's, which stands inside its tags.
_MARKER = re.compile(r"(<[^<>\uff5c]+>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]+\]|\uff5c[A-Z]+\uff5c)")
# A regular expression stands between slashes, on one line.
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r"}


class LarkBuilder:
    """Collects the rules of one grammar. Its methods return Lark expressions, which the caller joins into larger ones.

    Lark has two kinds of definition. A terminal, named in capitals, is one regular expression. A rule, named in lower
    case, can also hold special tokens, JSON schemas and other rules.
    """

    def __init__(self, special_tokens: dict[str, int]) -> None:
        self._special_tokens = special_tokens
        self._definitions: list[str] = []
        self._client_grammars: list[dict[str, str]] = []
        self._characters = 0

    def source(self, start: str) -> str:
        """Return the text of the whole grammar, which matches the expression `start`.

        A client's grammar has names and options of its own. So if there is one, the text is a list of grammars in JSON.
        """
        lark = "\n".join([_OPTIONS, f"start: {start}", *self._definitions])
        if self._client_grammars:
            return json.dumps({"grammars": [{"lark_grammar": lark}, *self._client_grammars]})
        return lark

    def literal(self, text: str) -> str:
        """Match exactly `text`, a part of the chat format. A marker in it that is a special token must be that one."""
        tokens = self._special_tokens
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else _quoted(part) for part in self._split(text))

    def any_text(self) -> str:
        """Match any text that is not empty. No text holds a special token."""
        return self._terminal("/(?s:.+)/")

    def excluding(self, terminal: str, *markers: str) -> str:
        """Match what a terminal does, unless it contains one of the markers."""
        plain = [marker for marker in markers if not self._special_tokens.keys() & self._split(marker)]
        return self.all_terminals([terminal, *(f"~(/(?s:.*)/ {_quoted(marker)} /(?s:.*)/)" for marker in plain)])

    def text_without(self, marker: str) -> str:
        """Match any text that is not empty and does not contain `marker`."""
        return self.excluding(self.any_text(), marker)

    def text_then(self, terminal: str, ending: str) -> str:
        """Match a terminal and then `ending`, even if the terminal could go on into the start of that ending.

        llguidance never steps back from the longest match of a terminal, so the two must be one terminal.
        """
        first, *others = self._split(ending)
        if first in self._special_tokens:
            return f"{terminal} {self.literal(ending)}"
        return f"{self._terminal(f'{terminal} {_quoted(first)}')} {self.literal(''.join(others))}"

    def text_not_opening_with(self, brackets: str) -> str:
        """Match any text whose first character, after white space, is none of `brackets`."""
        return self._terminal(rf"/\s*[^\s{re.escape(brackets)}](?s:.*)/")

    def text_through(self, marker: str) -> str:
        """Match any text up to and including the first `marker`."""
        if self._split(marker)[0] in self._special_tokens:
            return f"{self.any_text()}? {self.literal(marker)}"
        return self._define("rule", f"/(?s:.*)/ {_quoted(marker)}", attributes="[lazy]")

    def any_of(self, expressions: Iterable[str]) -> str:
        """Match any one of the expressions."""
        return self._define("rule", " | ".join(expressions))

    def one_terminal_of(self, terminals: Iterable[str]) -> str:
        """Match any one of the terminals. The result is a terminal too."""
        return self._terminal(" | ".join(terminals))

    def all_terminals(self, terminals: list[str]) -> str:
        """Match any text that matches all of the terminals. The result is a terminal too."""
        return terminals[0] if len(terminals) == 1 else self._terminal(" & ".join(terminals))

    def schema(self, schema: dict[str, Any]) -> str:
        """Match JSON, on one line, that fits a client's JSON schema."""
        schema = enforceable(schema)
        rule = self._define("rule", f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")
        for pattern in _patterns_in(schema):
            _check_pattern(pattern)
        return rule

    def grammar(self, text: str) -> str:
        """Match a client's own grammar, in Lark or GBNF."""
        lark = client_grammar.as_lark(text)
        if client_grammar.longest_terminal(lark) > _MAX_PATTERN_CHARACTERS:
            raise GrammarError(
                f"A terminal of the grammar stands for a regular expression of over {_MAX_PATTERN_CHARACTERS} "
                "characters. Shorten it, or make rules of its parts."
            )
        name = f"client{len(self._client_grammars)}"
        self._client_grammars.append({"name": name, "lark_grammar": lark})
        return self._define("rule", f"@{name}")

    def regex(self, pattern: str) -> str:
        """Match a client's regular expression."""
        _check_pattern(pattern)
        # Escape sequences are matched too, so that a slash that is already escaped stays as it is.
        escaped = re.sub(r"\\.|[/\n\r]", lambda found: _REGEX_ESCAPES.get(found[0], found[0]), pattern, flags=re.DOTALL)
        return self._terminal(f"/(?:{escaped})/")

    def choice(self, texts: Iterable[str]) -> str:
        """Match exactly one of a client's texts."""
        return self._terminal(" | ".join(map(_quoted, texts)))

    def _split(self, text: str) -> list[str]:
        """Cut a text into its special tokens and the runs of ordinary text between them."""
        parts: list[str] = []
        for part in filter(None, _MARKER.split(text)):
            if parts and part not in self._special_tokens and parts[-1] not in self._special_tokens:
                part = parts.pop() + part
            parts.append(part)
        return parts

    def _terminal(self, body: str) -> str:
        return self._define("TEXT", body)

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        """Add a definition under a new name that starts with `prefix`, and return the name."""
        self._characters += len(body)
        if self._characters > _MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"The grammar is over {_MAX_GRAMMAR_CHARACTERS} characters. Shorten it.")
        name = f"{prefix}{len(self._definitions)}"
        self._definitions.append(f"{name}{attributes}: {body}")
        return name


def _patterns_in(schema: Any) -> Iterator[str]:
    """Yield every regular expression in a JSON schema, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from _patterns_in(item)
    elif isinstance(schema, dict):
        if isinstance(pattern := schema.get("pattern"), str):
            yield pattern
        if isinstance(properties := schema.get("patternProperties"), dict):
            yield from properties
        for value in schema.values():
            yield from _patterns_in(value)


def _check_pattern(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise GrammarError(f"A regular expression is over {_MAX_PATTERN_CHARACTERS} characters. Shorten it.")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
