"""Reads a grammar that a client wrote, in Lark or in llama.cpp's GBNF."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from stagewise_router.text.grammar_error import GrammarError

# GBNF is converted in Python, which takes time in the square of the number of rules.
_MAX_CHARACTERS = 1 << 16
_MAX_GBNF_RULES = 1000
_MAX_ERROR_CHARACTERS = 300
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def as_lark(grammar: str) -> str:
    """Return a client's grammar in Lark."""
    if len(grammar) > _MAX_CHARACTERS:
        raise GrammarError(f"The grammar is over {_MAX_CHARACTERS} characters. Shorten it.")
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
