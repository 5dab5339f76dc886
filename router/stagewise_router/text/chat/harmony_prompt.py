"""Renders gpt-oss's prompts with its chat template, and makes up for where that departs from OpenAI's format."""

import functools
import json
from typing import Any

from stagewise_router.text.chat.call_history import INSTRUCTION_ROLES
from stagewise_router.text.chat.conversation import Conversation
from stagewise_router.text.chat.efforts import nearest_level
from stagewise_router.text.chat.jinja_template import TemplateInput, TemplateRenderer
from stagewise_router.text.chat.placeholders import Placeholders

_Json = dict[str, Any]
_LEVELS = "low", "medium", "high"  # The template prints any value, but the model knows only these.
_USER_HEADER = "<|start|>user<|message|>"
_DEVELOPER_HEADER = "<|start|>developer<|message|>"


class HarmonyRenderer(TemplateRenderer):
    """Renders the messages that `HarmonyFormat.for_template` has arranged."""

    def nearest_effort(self, effort: str) -> str | None:
        """Return the nearest of low, medium and high."""
        return nearest_level(effort, _LEVELS)

    def template_input(self, chat: Conversation, placeholders: Placeholders) -> TemplateInput:
        """Get results and later instructions past the template, which would quote the first and drop the second."""
        messages = []
        for index, message in enumerate(chat.messages):
            if message["role"] == "tool":
                message = message | {"content": placeholders.for_text(message["content"])}
            elif message["role"] in INSTRUCTION_ROLES and index > 0:
                placeholder = placeholders.for_edit(functools.partial(_as_developer, message["content"]))
                message = {"role": "user", "content": placeholder}
            messages.append(message)
        return TemplateInput(messages, [_with_printable_defaults(tool) for tool in chat.tools])


def _as_developer(text: str, prompt: str) -> str:
    """Turn the user's message that a part of a prompt opens at its end into a developer's message with this text."""
    if prompt.endswith(_USER_HEADER):
        prompt = prompt.removesuffix(_USER_HEADER) + _DEVELOPER_HEADER
    return prompt + text


def _with_printable_defaults(tool: _Json) -> _Json:
    """Make text of the default of each argument with `enum` or `oneOf`, which the template adds to a string."""
    parameters = tool["function"].get("parameters") or {}
    if not isinstance(parameters.get("properties"), dict):
        return tool
    properties = dict(parameters["properties"])
    for name, schema in properties.items():
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            properties[name] = schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return tool | {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}
