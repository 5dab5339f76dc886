"""Reads a grammar that a client wrote, in Lark or in llama.cpp's GBNF, and measures its terminals."""

import functools
import itertools
import re
from collections import defaultdict

from llguidance.gbnf_to_lark import gbnf_to_lark

from stagewise_router.text.grammar_error import GrammarError

# GBNF is converted in Python, which takes time in the square of the number of rules.
_MAX_CHARACTERS = 1 << 16
_MAX_GBNF_RULES = 1000
_MAX_ERROR_CHARACTERS = 300
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A comment, a string, a regular expression, a special token, a name or one sign. A missing closing quote or slash is
# left for llguidance to report.
_LARK_WORD = re.compile(r'(?:#|//)[^\n]*|"(?:\\.|[^"\\])*"?|/(?:\\.|[^/\\])*/?|<[^<>\s]+>|\w[\w-]*|\n|\S', re.DOTALL)


def as_lark(grammar: str) -> str:
    """Return a client's grammar in Lark."""
    if len(grammar) > _MAX_CHARACTERS:
        raise GrammarError(f"The grammar is over {_MAX_CHARACTERS} characters. Shorten it.")
    grammar = grammar.removeprefix("\ufeff")  # A client may have read it from a file with a byte order mark.
    rule_count = len(_GBNF_RULE.findall(grammar))
    if not rule_count:
        return grammar
    if rule_count > _MAX_GBNF_RULES:
        raise GrammarError(f"The grammar has over {_MAX_GBNF_RULES} rules in GBNF. Shorten it.")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises plain exceptions.
        cause = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise GrammarError(f"The grammar is not valid GBNF ({cause}). Correct it.") from error


def longest_terminal(lark: str) -> int:
    """Return about how many characters the longest terminal of a Lark grammar would have as one regular expression.

    llguidance puts the terminals that a terminal names into it, so a short grammar can stand for a huge expression.
    """
    definitions = _definitions(lark)

    @functools.cache
    def length_of(word: str) -> int:
        if word.isupper() and word in definitions:
            return length_of_all(definitions[word])
        return len(word) if word.startswith("/") else 1

    def length_of_all(words: list[str]) -> int:
        return sum(map(length_of, _without_further_choices(words)))

    lengths = [0]
    try:
        for name, words in definitions.items():
            # A rule with attributes, such as [lazy], is compiled as a terminal too.
            is_terminal = name.isupper() or words[:1] == ["["]
            lengths += [length_of_all(words)] if is_terminal else map(length_of, words)
            lengths += (len(word) for word in words if word.startswith('"'))  # In %json, a string can be a pattern.
    except RecursionError as error:
        raise GrammarError("The grammar's terminals contain themselves, or nest too deeply. Simplify it.") from error
    return max(lengths)


def _definitions(lark: str) -> dict[str, list[str]]:
    """Return the words of each rule and terminal, by its name."""
    lines: list[list[str]] = [[]]
    for word in _LARK_WORD.findall(lark):
        if word == "\n":
            lines.append([])
        elif not word.startswith(("#", "//")):
            lines[-1].append(word)
    definitions: dict[str, list[str]] = defaultdict(list)
    name = ""
    for words in lines:
        if (":", ":") in itertools.pairwise(words):  # One mask for such rules can take llguidance many seconds.
            raise GrammarError("The grammar has parametric rules, which are not supported. Write it without `::`.")
        if words[:1] in (["?"], ["!"]):
            words = words[1:]
        if words[:2] == ["%", "ignore"]:  # What it ignores is a terminal without a name.
            name, words = f"%IGNORE{len(definitions)}", words[2:]
        elif words[1:2] in ([":"], ["["], ["."]) and words[0].replace("-", "_").isidentifier():
            name, words = words[0], words[1:]
        definitions[name] += words
    return dict(definitions)


def _without_further_choices(words: list[str]) -> list[str]:
    """Keep only the first string of each run like `"a" | "b" | "c"`, since a list of plain choices costs little."""
    kept: list[str] = []
    for word in words:
        if len(kept) > 1 and kept[-1] == "|" and _is_text(kept[-2]) and _is_text(word):
            kept.pop()
        else:
            kept.append(word)
    return kept


def _is_text(word: str) -> bool:
    return word.startswith('"') and word != '""'
