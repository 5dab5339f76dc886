"""Fits a conversation to what a chat template can show, so that all of it reaches the prompt."""

import functools
import itertools
from typing import Any

from stagewise_router.text.chat import call_history, call_ids, turn_order
from stagewise_router.text.chat.placeholders import Placeholders
from stagewise_router.text.chat.tagged import TaggedFormat
from stagewise_router.text.chat.template_traits import TemplateTraits
from stagewise_router.text.chat.tool_description import describe_results

_Json = dict[str, Any]
_JSON_OPENINGS = "{", "[", '"'


class MessageFitter:
    """Changes the messages of one request. Those that the template can show as they are stay as they are."""

    def __init__(self, traits: TemplateTraits, chat_format: TaggedFormat, placeholders: Placeholders) -> None:
        self._traits = traits
        self._format = chat_format
        self._placeholders = placeholders

    def fit(self, messages: list[_Json], tool_description: str) -> list[_Json]:
        """Return the messages for the template. Any `tool_description` ends the instructions at their start."""
        traits = self._traits
        if not traits.shows_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        leading, rest = turn_order.split_leading_instructions(messages)
        if tool_description:
            leading = [turn_order.joined([*leading, {"role": "system", "content": tool_description}])]
        elif len(leading) > 1 and not traits.shows_several_systems:
            leading = [turn_order.joined(leading)]

        rest = self._fit_calls_and_results(rest)
        if not traits.shows_later_system:
            rest = turn_order.fold_instructions(rest)
        if leading and not traits.shows_system:
            count = 1 if rest and rest[0]["role"] == "user" else 0
            rest = [turn_order.joined([*leading, *rest[:count]]) | {"role": "user"}, *rest[count:]]
            leading = []
        if traits.needs_alternation:
            rest = turn_order.alternating(rest)
        return leading + [self._with_placeholders(message) for message in rest]

    def _fit_calls_and_results(self, messages: list[_Json]) -> list[_Json]:
        traits = self._traits
        if traits.needs_result_names or not (traits.shows_calls and traits.shows_results):
            messages = call_history.with_result_names(messages)
        if not (traits.shows_calls and traits.shows_result_ids):
            messages = call_history.with_results_in_order(messages)
        if traits.shows_calls and not traits.shows_several_calls:
            messages = call_history.with_one_call_each(messages)
        if traits.needs_short_ids:
            messages = call_ids.shortened(messages)
        messages = [self._fit_calls(each) if each.get("tool_calls") else each for each in messages]
        if traits.shows_results:
            return messages
        fitted: list[_Json] = []
        for is_result, run in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
            neighbours = list(run)
            fitted += [{"role": "user", "content": describe_results(neighbours)}] if is_result else neighbours
        return fitted

    def _fit_calls(self, message: _Json) -> _Json:
        """Return a message with calls. If the template would lose a part of it, the calls are written into its text."""
        traits = self._traits
        tags = self._format.reasoning_tags
        content = message["content"]
        if tags and tags.goes_in_content and not traits.shows_reasoning and message.get("reasoning"):
            content = f"{tags.starts[0]}{message['reasoning']}{tags.ends[0]}{content}"
        would_lose_text = content and not traits.shows_text_beside_calls and traits.shows_results_without_calls
        if would_lose_text or not traits.shows_calls:
            text = self._format.tool_parser.write(content, (call["function"] for call in message["tool_calls"]))
            return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
        if not traits.takes_broken_arguments:  # A client can send back a streamed call that was cut short.
            message = call_history.with_arguments(
                message, lambda each: {"text": each} if isinstance(each, str) else each
            )
        return message | {"content": content}

    def _with_placeholders(self, message: _Json) -> _Json:
        """Return a message with a placeholder for any text that the template would still refuse, change or drop."""
        traits = self._traits
        content = message["content"]
        calls = message.get("tool_calls")
        is_encoded_twice = message["role"] == "tool" and traits.quotes_results and content.startswith(_JSON_OPENINGS)
        is_refused = message["role"] == "assistant" and not (content or calls or traits.takes_empty_answers)
        if is_encoded_twice or is_refused:
            return message | {"content": self._placeholders.for_text(content)}
        if calls and content and not traits.shows_text_beside_calls:
            # Only the calls will show. A placeholder before the first one's name finds the place for the text.
            edit = functools.partial(_insert_before_last, self._format.tool_parser.start_markers[0], content)
            function = calls[0]["function"]
            first = calls[0] | {"function": function | {"name": self._placeholders.for_edit(edit) + function["name"]}}
            return message | {"content": "", "tool_calls": [first, *calls[1:]]}
        return message


def _insert_before_last(marker: str, text: str, prompt: str) -> str:
    """Put `text` before the last `marker` in a part of a prompt, if there is one."""
    before, found, after = prompt.rpartition(marker)
    return before + text + found + after if found else prompt
