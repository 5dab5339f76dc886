"""Structured output: grammars for llguidance, and the tokens that one allows next."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import llguidance

from stagewise_router.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 19
# Free white space would let a model pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarError(Exception):
    """A schema, pattern or list of choices cannot be enforced."""


class Guide:
    """Follows one reply. It sees only committed tokens, so preemption and recovery cannot put it out of step."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self.mask = matcher.compute_bitmask()

    @property
    def error(self) -> str:
        return self._matcher.get_error().strip().partition("\n")[0][:300]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())


class Grammars:
    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self._problem, self._tokens = "", dict[str, int]()
        try:
            self._vocabulary = llguidance.LLTokenizer(tokenizer.as_json(), eos_token=sorted(ends) or None)
            self._tokens = {text: i for text, i in tokenizer.added.items() if self._vocabulary.is_special_token(i)}
        except ValueError as error:
            self._problem = f"This model's tokenizer cannot be used for structured output ({error})."

    def lark(self) -> "Lark":
        return Lark(self._tokens)

    def compile(self, lark: "Lark", start: str) -> Guide:
        """It may take a second, and releases the GIL."""
        source = lark.source(start)
        if self._problem or len(source) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(self._problem or f"The grammar is over {MAX_GRAMMAR_CHARACTERS} characters. Shorten it.")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        guide = Guide(llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits))
        if guide.error:
            raise GrammarError(f"The output format cannot be enforced: {guide.error}. Correct or simplify it.")
        return guide


class Lark:
    """Collects the rules of one grammar. Each method returns an expression."""

    def __init__(self, tokens: dict[str, int]) -> None:
        self._tokens, self._rules = tokens, list[str]()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def is_token(self, text: str) -> bool:
        return text in self._tokens

    def literal(self, text: str) -> str:
        """The format's own text, in which markers are the tokens that they name."""
        parts = filter(None, re.split(r"(<[^<>]+>)", text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else _quoted(part) for part in parts)

    def text_without(self, marker: str) -> str:
        exclusion = "" if marker in self._tokens else f" & ~(/(?s:.*)/ {_quoted(marker)} /(?s:.*)/)"
        return self._rule(f"/(?s:.+)/{exclusion}", "TEXT")

    def through(self, marker: str) -> str:
        """Any text, and then the marker."""
        first = marker[: marker.index(">") + 1]
        if first in self._tokens:
            return f"{self.text_without(first)}? {self.literal(marker)}"
        return self._rule(f"/(?s:.*)/ {_quoted(marker)}", attributes="[lazy]")

    def any_of(self, options: Iterable[str]) -> str:
        return self._rule(" | ".join(options))

    def schema(self, schema: dict[str, Any]) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}")

    def regex(self, pattern: str) -> str:
        escaped = re.sub(r"\\.|[/\n\r]", lambda found: _ESCAPED.get(found[0], found[0]), pattern, flags=re.DOTALL)
        return self._rule(f"/(?:{escaped})/", "TEXT")

    def choice(self, options: Iterable[str]) -> str:
        return self._rule(" | ".join(map(_quoted, options)), "TEXT")

    def _rule(self, body: str, stem: str = "rule", attributes: str = "") -> str:
        name = f"{stem}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


_ESCAPED = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
