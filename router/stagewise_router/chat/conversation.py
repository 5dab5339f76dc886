"""A conversation, and its rendering through a Jinja chat template."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from stagewise_router.tokenizer import Tokenizer

_RESERVED = frozenset(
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


class ChatFormatError(Exception):
    """The messages cannot be put in the model's chat format."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str = "auto"
    variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None
    prompts_reply: bool = True
    continues: bool = False  # The last message is left open.
    response_format: str = "text"
    schema: Any = None


class Arguments(dict[str, Any]):
    """A call's arguments. Some templates take them apart, and others add them to a string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


class Renderer(ABC):
    @abstractmethod
    def render(self, chat: Conversation) -> list[int]: ...


class TemplateRenderer(Renderer):
    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str]) -> None:
        self._tokenizer, self._templates = tokenizer, templates

    def render(self, chat: Conversation) -> list[int]:
        template = self._templates.get("tool_use" if chat.tools else "") or self._templates.get("default")
        if not template:
            raise ChatFormatError("This model has no chat template. Use /v1/completions, or set --chat-template.")
        if reserved := _RESERVED & chat.variables.keys():
            raise ChatFormatError(f"chat_template_kwargs may not set {min(reserved)}. Leave it out.")
        messages = chat.messages
        if "developer" not in template:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        variables = self._tokenizer.named_tokens | _effort(template, chat.effort) | dict(chat.variables)
        try:
            rendered: Any = render_jinja_template(
                [list(messages)],
                tools=list(chat.tools) or None,
                chat_template=template,
                continue_final_message=chat.continues,
                add_generation_prompt=chat.prompts_reply and not chat.continues,
                **variables,
            )
        except Exception as error:  # A template can fail in any way that Python can.
            raise ChatFormatError(f"The model's chat template refused these messages: {str(error)[:500]}") from error
        # The template writes BOS if the model wants one.
        return self._tokenizer.encode(rendered[0][0], add_special_tokens=False)


def _effort(template: str, effort: str | None) -> dict[str, Any]:
    """A template has levels of effort, or a switch, or neither."""
    if "reasoning_effort" in template and effort:
        return {"reasoning_effort": effort}
    if "thinking" in template and effort:
        return dict.fromkeys(("thinking", "enable_thinking"), effort != "none")
    if effort and (effort != "none" or "<think>" in template):
        raise ChatFormatError("This model's reasoning cannot be adjusted. Leave out reasoning_effort.")
    return {}
