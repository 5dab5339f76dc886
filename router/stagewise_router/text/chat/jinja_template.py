"""Renders a conversation through a Jinja chat template, and adapts it to what that template expects."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from stagewise_proto.errors import StagewiseError
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, PromptPart, Renderer
from stagewise_router.text.chat.efforts import NO_EFFORT, nearest_level
from stagewise_router.text.template_files import TemplateText
from stagewise_router.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_MAX_ERROR_CHARACTERS = 500  # A template's error can quote the messages at any length.
# transformers sets or reads these itself, so chat_template_kwargs may not.
_RESERVED_KWARGS = frozenset(
    [
        "messages",
        "conversations",
        "tools",
        "documents",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
    ]
)


class TemplateRenderer(Renderer):
    """Renders with a model's chat templates: the one named "default", or "tool_use" for a request with tools."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        self._templates = templates
        self._templates_with_text_arguments = {
            template for template in templates.values() if _takes_arguments_as_text(template, tokenizer)
        }

    def nearest_effort(self, effort: str) -> str | None:
        """Return the nearest effort that the template has a variable for."""
        template = self._templates.get("default", "")
        if "<|channel|>" in template:
            return nearest_level(effort, ("low", "medium", "high"))
        is_already_off = effort == NO_EFFORT and "<think>" not in template
        return effort if is_already_off or _effort_variables(template, effort) else None

    def render(self, chat: Conversation) -> Iterable[str]:
        """Return the prompt as one text, in which special tokens appear by name."""
        template = self._template_for(chat)
        if reserved := _RESERVED_KWARGS & chat.template_kwargs.keys():
            raise ChatFormatError(f"chat_template_kwargs may not set {min(reserved)}. Leave it out.")
        messages = chat.messages
        has_developer_role = re.search(r"""['"]developer['"]""", template)
        if not has_developer_role:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if template in self._templates_with_text_arguments:
            messages = [_with_arguments_as_text(each) for each in messages]
        effort_variables = _effort_variables(template, chat.reasoning_effort)
        variables = self._tokenizer.named_tokens | effort_variables | dict(chat.template_kwargs)
        try:
            rendered: Any = render_jinja_template(
                [list(messages)],
                tools=[_with_default_fields(tool, template) for tool in chat.tools] or None,
                chat_template=template,
                continue_final_message=chat.continue_final_message,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # A template can fail in any way that Python can.
            cause = str(error)[:_MAX_ERROR_CHARACTERS]
            raise ChatFormatError(f"The model's chat template refused these messages: {cause}") from error
        (prompt,), _ = rendered
        return [prompt]

    def encode(self, parts: Iterable[PromptPart]) -> list[int]:
        """Tokenize the prompt without adding BOS, which the template writes if the model wants one."""
        return self._tokenizer.encode("".join(map(str, parts)), add_special_tokens=False)

    def _template_for(self, chat: Conversation) -> str:
        if chat.tools and (template := self._templates.get("tool_use")):
            return template
        if template := self._templates.get("default"):
            return template
        raise ChatFormatError("This model has no chat template. Use /v1/completions, or set --chat-template.")


def check_template(template: TemplateText) -> None:
    """Raise if a template is not valid Jinja, and warn if it ignores the messages."""
    try:
        render_jinja_template([], chat_template=template.text)  # With no conversation, this only compiles it.
    except jinja2.TemplateSyntaxError as error:
        cause = str(error.message)[:_MAX_ERROR_CHARACTERS].rstrip(".")
        raise StagewiseError(
            f"The chat template of {template.origin} is not valid Jinja (line {error.lineno}: {cause}). "
            "Repair it, or give another one with --chat-template."
        ) from error
    if "messages" not in variables_of(template.text):
        _log.warning("The chat template of %s never uses `messages`. Check that it is the right file.", template.origin)


def variables_of(template: str) -> frozenset[str]:
    """Return the names that a template's code uses. Attributes and the words of its prose do not count."""
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError:  # `check_template` reports it.
        return frozenset()
    pairs = itertools.pairwise(tokens)
    return frozenset(text for (_, previous), (kind, text) in pairs if kind == "name" and previous != ".")


def _takes_arguments_as_text(template: str, tokenizer: Tokenizer) -> bool:
    """Say whether a template needs a call's arguments as JSON text, by rendering a call that has them as a dict.

    Most templates want the dict. DeepSeek's add the arguments to a string, which fails, and some print them as they
    are, which gives Python's syntax.
    """
    call_id = "a" * 9  # Some templates refuse an id of any other length.
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"probe": 1}}}
    messages: Any = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        rendered: Any = render_jinja_template([messages], chat_template=template, **tokenizer.named_tokens)
    except Exception as error:  # Any other failure is for a real request to report.
        return isinstance(error, TypeError) and "dict" in str(error)
    (prompt,), _ = rendered
    return "{'probe'" in prompt


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with the arguments of its calls serialized as JSON."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_default_fields(tool: dict[str, Any], template: str) -> dict[str, Any]:
    """Fill in the fields that the client left out of a tool, if the template mentions them and so may need them."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if key in template and key not in tool["function"]}
    return tool | {"function": tool["function"] | missing}


def _effort_variables(template: str, effort: str | None) -> dict[str, Any]:
    """Return the variables that apply a `reasoning_effort`. A template may have levels, a switch, both or neither."""
    if not effort:
        return {}
    should_reason = effort != "none"
    candidates = {"reasoning_effort": effort, "thinking": should_reason, "enable_thinking": should_reason}
    return {name: candidates[name] for name in candidates.keys() & variables_of(template)}
