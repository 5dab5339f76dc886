"""Renders a conversation through a Jinja chat template, and adapts it to what that template expects."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from stagewise_proto.errors import StagewiseError
from stagewise_router.text.chat import template_traits, tool_fitting
from stagewise_router.text.chat.call_history import with_arguments_as_text
from stagewise_router.text.chat.chat_format import ChatFormat
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, PromptPart, Renderer
from stagewise_router.text.chat.efforts import NO_EFFORT, nearest_level
from stagewise_router.text.chat.message_fitting import MessageFitter
from stagewise_router.text.chat.placeholders import Placeholders
from stagewise_router.text.chat.tagged import TaggedFormat
from stagewise_router.text.chat.template_traits import SWITCHES
from stagewise_router.text.chat.tool_description import describe_tools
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


class TemplateInput(NamedTuple):
    """The messages and the tools that a template is given."""

    messages: list[dict[str, Any]]
    tools: Sequence[dict[str, Any]]


class _ProbedTemplate:
    """One chat template, and what probing it has shown."""

    def __init__(self, source: str, named_tokens: dict[str, Any], chat_format: ChatFormat) -> None:
        self.source = source
        self.variables = variables_of(source)
        self._named_tokens = named_tokens
        render = functools.partial(self.render, add_generation_prompt=True)
        self._needs_parts = False  # The probe must see the template as it is.
        self._needs_parts = template_traits.needs_lists_of_parts(render)
        self.tools_variable = template_traits.find_tools_variable(render)
        self.takes_tools = bool(self.tools_variable) or template_traits.takes_tools(render)
        self.fails_on_null_type = self.tools_variable == "tools" and not template_traits.takes_null_type(render)
        self.effort_levels = template_traits.find_effort_levels(render, self.tools_variable, source)
        # The format to whose syntax messages are fitted. With None, they go to the template as they are.
        self.fitted_format = None
        if isinstance(chat_format, TaggedFormat) and template_traits.shows_conversations(render):
            self.fitted_format = chat_format
        self.traits_with_tools = self._find_traits(render, self.tools_variable)
        self.traits_without_tools = self._find_traits(render, None)

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any], **options: bool) -> str:
        """Run the template. `options` are those of transformers that say how the prompt ends."""
        arguments: dict[str, Any] = {**self._named_tokens, **variables, **options}
        if self._needs_parts:
            messages = list(map(template_traits.with_list_of_parts, messages))
        rendered: Any = render_jinja_template([messages], chat_template=self.source, **arguments)
        (prompt,), _ = rendered
        return str(prompt)

    def _find_traits(
        self, render: template_traits.Render, tools_variable: str | None
    ) -> template_traits.TemplateTraits:
        traits = template_traits.find_traits(render, tools_variable, self.fitted_format)
        # Many templates print whatever role they are given. That does not mean that the model knows it.
        names_developer = bool(re.search(r"""['"]developer['"]""", self.source))
        knows_results = bool(self.tools_variable or traits.shows_calls or re.search(r"""['"]tool['"]""", self.source))
        return replace(
            traits,
            shows_developer=traits.shows_developer and names_developer,
            shows_results=traits.shows_results and knows_results,
        )


class TemplateRenderer(Renderer):
    """Renders with a model's chat templates: the one named "default", or "tool_use" for a request with tools."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str], chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._has_own_syntax = not isinstance(chat_format, TaggedFormat) or chat_format.has_own_syntax
        self._has_reasoning = not isinstance(chat_format, TaggedFormat) or chat_format.reasoning_tags is not None
        self._templates = {
            name: _ProbedTemplate(source, tokenizer.named_tokens, chat_format) for name, source in templates.items()
        }

    def nearest_effort(self, effort: str) -> str | None:
        """Return the nearest effort that makes a difference to the default template."""
        template = self._templates.get("default")
        if template and template.effort_levels:
            return nearest_level(effort, template.effort_levels)
        is_already_off = effort == NO_EFFORT and not self._has_reasoning
        return effort if is_already_off else None

    def render(self, chat: Conversation) -> Iterable[str]:
        """Return the prompt as one text, in which special tokens appear by name."""
        template = self._template_for(chat)
        if reserved := _RESERVED_KWARGS & chat.template_kwargs.keys():
            raise ChatFormatError(f"chat_template_kwargs may not set {min(reserved)}. Leave it out.")
        placeholders = Placeholders()
        messages, tools = self.template_input(chat, placeholders)
        if template.traits_with_tools.arguments_as_text:
            messages = [with_arguments_as_text(each) for each in messages]
        if chat.finish_message:
            messages = list(map(chat.finish_message, messages))
        listed_tools = [tool_fitting.with_default_fields(tool, template.source) for tool in tools]
        if template.fails_on_null_type:
            listed_tools = list(map(tool_fitting.with_null_in_unions, listed_tools))
        variables = {template.tools_variable or "tools": listed_tools} if listed_tools else {}
        try:
            prompt = template.render(
                messages,
                variables | _effort_variables(template, chat.reasoning_effort) | dict(chat.template_kwargs),
                continue_final_message=chat.continue_final_message,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            )
        except Exception as error:  # A template can fail in any way that Python can.
            cause = str(error)[:_MAX_ERROR_CHARACTERS]
            raise ChatFormatError(f"The model's chat template refused these messages: {cause}") from error
        return [placeholders.resolve(prompt)]

    def template_input(self, chat: Conversation, placeholders: Placeholders) -> TemplateInput:
        """Return a conversation's messages and tools, fitted to what the template can show."""
        template = self._template_for(chat)
        chat_format = template.fitted_format
        traits = template.traits_with_tools if chat.tools else template.traits_without_tools
        messages = list(chat.messages)
        tools = chat.tools
        if not chat_format:
            if not traits.shows_developer:
                messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
            return TemplateInput(messages, tools)

        is_described = not template.tools_variable and chat.tool_choice != "none"
        if template.tools_variable and self._hides_tools(chat):
            is_described = True
            traits = replace(template.traits_without_tools, shows_calls=False, shows_results=False)
            tools = ()
        if not template.takes_tools:
            tools = ()
        description = describe_tools(chat.tools, chat_format.tool_parser) if chat.tools and is_described else ""
        return TemplateInput(MessageFitter(traits, chat_format, placeholders).fit(messages, description), tools)

    def encode(self, parts: Iterable[PromptPart]) -> list[int]:
        """Tokenize the prompt without adding BOS, which the template writes if the model wants one."""
        return self._tokenizer.encode("".join(map(str, parts)), add_special_tokens=False)

    def _hides_tools(self, chat: Conversation) -> bool:
        """Say whether to keep the tools from a template, which would ask for calls in a syntax that no parser reads."""
        can_do_without = "default" in self._templates
        return bool(chat.tools) and chat.tool_choice == "auto" and not self._has_own_syntax and can_do_without

    def _template_for(self, chat: Conversation) -> _ProbedTemplate:
        template = self._templates.get("tool_use")
        if chat.tools and template and not (template.fitted_format and self._hides_tools(chat)):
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


def _effort_variables(template: _ProbedTemplate, effort: str | None) -> dict[str, Any]:
    """Return the variables that apply a `reasoning_effort`. A template may have levels, a switch, both or neither."""
    if not effort:
        return {}
    candidates = {"reasoning_effort": effort, **dict.fromkeys(SWITCHES, effort != NO_EFFORT)}
    return {name: candidates[name] for name in candidates.keys() & template.variables}
