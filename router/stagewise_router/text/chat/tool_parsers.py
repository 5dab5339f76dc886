"""The tool parsers that a `TaggedFormat` can have, under the names that --tool-call-parser takes."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

from stagewise_router.text.chat import json_calls, pythonic, xml_calls
from stagewise_router.text.chat.cursor import Parsing
from stagewise_router.text.chat.json_calls import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    GRANITE_CALLS,
    HERMES_CALL,
    HERMES_CALL_END,
    KIMI_K2_ARGUMENTS,
    KIMI_K2_CALL,
    KIMI_K2_CALL_END,
    KIMI_K2_CALLS,
    KIMI_K2_CALLS_END,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    MISTRAL_CALLS,
    PYTHON_TAG,
)
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.chat.pythonic import PYTHON_END, PYTHON_START
from stagewise_router.text.chat.xml_calls import XmlTags


class Enclosure(NamedTuple):
    """The text before a reply's first call, and after its last."""

    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class ToolParser:
    """Parses one family's tool calls, and describes their syntax for grammars and prompts."""

    parse_calls: Callable[[ParseState], Parsing[None]]  # Reads calls, from a start marker or an opening bracket on.
    start_markers: tuple[str, ...]  # The markers with which calls can begin. The first is the usual one.
    other_markers: tuple[str, ...]
    before_arguments: str  # NAME in it stands for the tool's name, and INDEX for the call's number.
    after_arguments: str
    between_calls: str
    enclosures: tuple[Enclosure, ...]  # A grammar allows any one of these. The first is the usual one.
    opening_brackets: str = ""  # A reply that opens with one of these may be a call, even without a marker.
    hidden_markers: tuple[str, ...] = ()  # These never show in the content, even if no call follows.
    xml_tags: XmlTags | None = None  # The tags of the arguments, unless they are a JSON object.
    space_before_calls: str = ""  # What the model writes between its text and its calls.
    always_has_space: bool = False  # Whether it writes that even if there is no text.

    def write(self, text: str, functions: Iterable[dict[str, Any]]) -> str:
        """Return a reply with this text and these calls, each with a `name` and `arguments`, as the model writes it."""
        calls = []
        for index, function in enumerate(functions):
            head = self.before_arguments.replace("INDEX", str(index)).replace("NAME", function["name"])
            calls.append(head + self._write_arguments(function["arguments"]) + self.after_arguments)
        before, after = self.enclosures[0]
        if text:  # Only a marker can show where the calls begin.
            before, after = next(each for each in self.enclosures if each.before.startswith(self.start_markers))
        space = self.space_before_calls if text or self.always_has_space else ""
        return text + space + before + self.between_calls.join(calls) + after

    def _write_arguments(self, arguments: dict[str, Any] | str) -> str:
        if isinstance(arguments, str):  # They are not valid JSON.
            return arguments
        if self.xml_tags:
            return self.xml_tags.write_arguments(arguments)
        return json.dumps(arguments, ensure_ascii=False)


HERMES: Final = ToolParser(
    parse_calls=json_calls.parse_hermes,
    start_markers=(HERMES_CALL,),
    other_markers=(HERMES_CALL_END,),
    before_arguments='{"name": "NAME", "arguments": ',
    after_arguments="}",
    between_calls=f"\n{HERMES_CALL_END}\n{HERMES_CALL}\n",
    enclosures=(Enclosure(f"{HERMES_CALL}\n", f"\n{HERMES_CALL_END}"),),
    space_before_calls="\n",
)
# SmolLM2 puts a list of calls between Hermes's tags. A model with no known syntax of its own is asked for this one.
HERMES_LIST: Final = replace(
    HERMES, between_calls=", ", enclosures=(Enclosure(f"{HERMES_CALL}[", f"]{HERMES_CALL_END}"),)
)
GRANITE: Final = replace(
    HERMES,
    parse_calls=json_calls.parse_granite,
    start_markers=(GRANITE_CALLS, HERMES_CALL),
    between_calls=", ",
    enclosures=(Enclosure(f"{GRANITE_CALLS}[", "]"), Enclosure(f"{HERMES_CALL}[", "]"), Enclosure("[", "]")),
    opening_brackets="[",
    space_before_calls="",
)
LLAMA3: Final = ToolParser(
    parse_calls=json_calls.parse_llama3,
    start_markers=(PYTHON_TAG,),
    other_markers=(),
    before_arguments='{"name": "NAME", "parameters": ',
    after_arguments="}",
    between_calls="; ",
    enclosures=(Enclosure(), Enclosure(before=PYTHON_TAG)),
    opening_brackets="{",
    hidden_markers=(PYTHON_TAG,),
)
# A schema can constrain only JSON. So under a grammar, a model that opens a list of calls must fill it with JSON
# objects in place of Python's syntax. The parser reads both.
PYTHONIC: Final = ToolParser(
    parse_calls=pythonic.parse_pythonic,
    start_markers=(PYTHON_START,),
    other_markers=(PYTHON_END,),
    before_arguments='{"name": "NAME", "parameters": ',
    after_arguments="}",
    between_calls=", ",
    enclosures=(Enclosure(), Enclosure("[", "]"), Enclosure(f"{PYTHON_START}[", f"]{PYTHON_END}")),
    opening_brackets="{[",
    hidden_markers=(PYTHON_START, PYTHON_END),
)
DEEPSEEK_V3: Final = ToolParser(
    parse_calls=json_calls.parse_deepseek,
    start_markers=(DEEPSEEK_CALLS,),
    other_markers=(DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END),
    before_arguments=f"{DEEPSEEK_CALL}function{DEEPSEEK_SEPARATOR}NAME\n```json\n",
    after_arguments=f"\n```{DEEPSEEK_CALL_END}",
    between_calls="\n",
    enclosures=(Enclosure(DEEPSEEK_CALLS, DEEPSEEK_CALLS_END),),
)
DEEPSEEK_V31: Final = replace(
    DEEPSEEK_V3,
    before_arguments=f"{DEEPSEEK_CALL}NAME{DEEPSEEK_SEPARATOR}",
    after_arguments=DEEPSEEK_CALL_END,
    between_calls="",
)
KIMI_K2: Final = ToolParser(
    parse_calls=json_calls.parse_kimi_k2,
    start_markers=(KIMI_K2_CALLS, KIMI_K2_CALL),
    other_markers=(KIMI_K2_ARGUMENTS, KIMI_K2_CALL_END, KIMI_K2_CALLS_END),
    before_arguments=f"{KIMI_K2_CALL}functions.NAME:INDEX{KIMI_K2_ARGUMENTS}",
    after_arguments=KIMI_K2_CALL_END,
    between_calls="",
    enclosures=(Enclosure(KIMI_K2_CALLS, KIMI_K2_CALLS_END),),
)
MISTRAL: Final = ToolParser(
    parse_calls=json_calls.parse_mistral,
    start_markers=(MISTRAL_CALLS,),
    other_markers=(MISTRAL_ARGUMENTS, MISTRAL_CALL_ID),
    before_arguments=f"NAME{MISTRAL_ARGUMENTS}",
    after_arguments="",
    between_calls=MISTRAL_CALLS,
    enclosures=(Enclosure(MISTRAL_CALLS),),
)
# Mistral's models before Small 3.2 write a list. Those with a SentencePiece vocabulary put a space before it.
MISTRAL_LIST: Final = replace(
    MISTRAL,
    before_arguments=HERMES.before_arguments,
    after_arguments="}",
    between_calls=", ",
    enclosures=(Enclosure(f"{MISTRAL_CALLS}[", "]"), Enclosure(f"{MISTRAL_CALLS} [", "]")),
)


def _xml_parser(tags: XmlTags) -> ToolParser:
    """Return the parser for a family whose block holds all of a reply's calls, each on lines of its own."""
    return ToolParser(
        parse_calls=functools.partial(xml_calls.parse_block, tags),
        start_markers=(tags.block_start,),
        other_markers=(tags.block_end,),
        before_arguments=f"{tags.call_start}{tags.quote}NAME{tags.quote}>\n",
        after_arguments=f"{tags.call_end}\n",
        between_calls="",
        enclosures=(Enclosure(f"{tags.block_start}\n", tags.block_end),),
        xml_tags=tags,
    )


def _dsml_parser(tags: XmlTags) -> ToolParser:
    return replace(_xml_parser(tags), other_markers=(xml_calls.DSML,), space_before_calls="\n\n", always_has_space=True)


def _glm_parser(tags: XmlTags) -> ToolParser:
    return ToolParser(
        parse_calls=functools.partial(xml_calls.parse_block, tags),
        start_markers=(tags.block_start,),
        other_markers=(tags.call_end, tags.key_start, tags.key_end, tags.value_start.strip(), tags.value_end),
        before_arguments=f"NAME{tags.line_end}",
        after_arguments=tags.call_end,
        between_calls=tags.line_end + tags.block_start,
        enclosures=(Enclosure(tags.block_start),),
        xml_tags=tags,
        space_before_calls=tags.line_end,
    )


# Qwen gives each call a block of its own, and Qwen3-Coder often leaves out the tag that opens it.
QWEN_XML: Final = replace(
    _xml_parser(xml_calls.QWEN_TAGS),
    space_before_calls="\n\n",
    start_markers=(HERMES_CALL, xml_calls.QWEN_TAGS.call_start),
    between_calls=f"{HERMES_CALL_END}\n{HERMES_CALL}\n",
)

BY_NAME: Final = {
    "hermes": HERMES,
    "llama3_json": LLAMA3,
    "llama4_json": PYTHONIC,
    "llama4_pythonic": PYTHONIC,
    "pythonic": PYTHONIC,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": _dsml_parser(xml_calls.DEEPSEEK_V32_TAGS),
    "deepseek_v4": _dsml_parser(xml_calls.DEEPSEEK_V4_TAGS),
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "glm45": _glm_parser(xml_calls.GLM45_TAGS),
    "glm47": _glm_parser(xml_calls.GLM47_TAGS),
    "minimax_m2": _xml_parser(xml_calls.MINIMAX_TAGS),
    "kimi_k2": KIMI_K2,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "granite4": HERMES,
}
