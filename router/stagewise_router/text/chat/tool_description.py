"""Tells a model of its tools and of their results in plain text, where its chat template cannot."""

import json
from collections.abc import Sequence
from typing import Any

from stagewise_router.text.chat.tool_parsers import ToolParser

_Json = dict[str, Any]

# Small models are sensitive to this wording. docs/tools.md says what it was tried on.
_TOOLS_TEXT = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in exactly this format, with no other text:
{example}
{note}
Call a tool whenever one can help with the request. Once you have its result, answer the user in plain text."""
_XML_NOTE = "Write a string as it is, and any other value as JSON.\n"
_EXAMPLE_CALL = {"name": "tool_name", "arguments": {"text_argument": "value", "number_argument": 1}}
_RESULT_TEXT = "<tool_response>\n{content}\n</tool_response>"


def describe_tools(tools: Sequence[_Json], syntax: ToolParser) -> str:
    """Return instructions that list the tools, and show how to call them."""
    return _TOOLS_TEXT.format(
        tools=json.dumps(list(tools), ensure_ascii=False),
        example=syntax.write("", [_EXAMPLE_CALL]),
        note=_XML_NOTE if syntax.xml_tags else "",
    )


def describe_results(results: Sequence[_Json]) -> str:
    """Return the text of a user's message that gives the results of some calls."""
    return "\n".join(_RESULT_TEXT.format(name=each["name"], content=each["content"]) for each in results)
