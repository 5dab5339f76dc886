"""Turns a validated body into token ids, a grammar and a parser. This can be slow, so it runs on a thread."""

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from stagewise_router.api import reply_grammar
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import check_embedded_json
from stagewise_router.api.messages import ChatFields, NamedChoice, Tool
from stagewise_router.api.prompt_checks import check_message_count, check_prompt_length
from stagewise_router.api.schemas import MAX_CHOICES, NO_LIMIT, ChatBody, CompletionBody, GenerationBody
from stagewise_router.api.token_budget import TokenBudget
from stagewise_router.media.image_prompt import CheckedImage, ImagePrompt, ImagePromptWriter
from stagewise_router.requests.prompt_images import PromptImage
from stagewise_router.text.chat.chat_format import ChatFormat, ReplyStart
from stagewise_router.text.chat.conversation import Conversation
from stagewise_router.text.chat.reply_parser import ReplyParser
from stagewise_router.text.model_text import ModelText

_TAIL_TOKENS = 16  # This much of a prompt's end holds any tag that opens or closes the reasoning.


@dataclass(frozen=True)
class Prepared:
    """The results of a request's slow preparation."""

    prompts: Sequence[Sequence[int]]
    grammar: str | None  # The Lark source that every choice must follow, if there is any.
    new_parser: Callable[[], ReplyParser] | None = None  # Makes the parser for one choice of a chat completion.
    images: Sequence[PromptImage] = ()  # Those in the one prompt of a chat completion.


@dataclass(frozen=True)
class ShownImages:
    """A request's images, by their marks in its messages, and what writes them into its prompt."""

    by_mark: Mapping[str, CheckedImage]
    writer: ImagePromptWriter


def prepare(
    body: ChatBody | CompletionBody, text: ModelText, max_model_len: int, images: ShownImages | None = None
) -> Prepared:
    """Tokenize a request's prompts, and write its grammar if it has one."""
    if isinstance(body, ChatBody):
        return _prepare_chat(body, text, max_model_len, images)
    return _prepare_completion(body, text, max_model_len)


def tokenize_messages(body: ChatFields, text: ModelText, max_model_len: int, images: ShownImages | None) -> list[int]:
    """Return the token ids of the prompt that a body's messages and tools make, even if it overflows the context."""
    check_message_count(len(body.messages), max_model_len)
    conversation = _conversation(body, text.chat_format)
    if isinstance(body, ChatBody):
        conversation = _with_reply_options(conversation, body, text)
    return _tokenize(conversation, text, TokenBudget(text.tokenizer, max_model_len, may_overflow=True), images).tokens


def applied_effort(body: ChatBody, text: ModelText) -> str | None:
    """Return the reasoning effort of the model's that is nearest to the request's, or None if there is none."""
    return text.renderer.nearest_effort(body.reasoning_effort) if body.reasoning_effort else None


def _tokenize(
    conversation: Conversation, text: ModelText, budget: TokenBudget, images: ShownImages | None
) -> ImagePrompt:
    if images:
        return images.writer.write(conversation, images.by_mark, budget.check)
    parts = list(text.renderer.render(conversation))
    # The rendered prompt is measured, because tools, arguments and schemas count as well as the messages.
    budget.check("".join(part for part in parts if isinstance(part, str)))
    return ImagePrompt(text.renderer.encode(parts), [])


def _prepare_completion(body: CompletionBody, text: ModelText, max_model_len: int) -> Prepared:
    choices = len(body.prompt) * body.n
    if choices > MAX_CHOICES:
        message = (
            f"The number of prompts times n is {choices}, over the limit of {MAX_CHOICES}. "
            "Send fewer prompts, or lower n."
        )
        raise ApiError(message, param="n")
    if body.suffix:
        _check_fill_in(body, text)
    budget = _budget(body, text, max_model_len)
    prompts: list[Sequence[int]] = []
    for prompt in body.prompt:
        ids = _tokenize_text(prompt, body, text, budget) if isinstance(prompt, str) else prompt
        prompts.append(_fit_to_context(ids, body, max_model_len))
    return Prepared(prompts, reply_grammar.completion_grammar(body, text))


def _tokenize_text(prompt: str, body: CompletionBody, text: ModelText, budget: TokenBudget) -> Sequence[int]:
    if body.suffix and text.fill_in:
        prompt = text.fill_in.prompt(prompt, body.suffix)
    budget.check(prompt)
    return array("i", text.tokenizer.encode(prompt, body.add_special_tokens))


def _check_fill_in(body: CompletionBody, text: ModelText) -> None:
    if not text.fill_in:
        raise ApiError("This model has no tokens for filling in a middle. Leave out suffix.", param="suffix")
    is_text = all(isinstance(prompt, str) for prompt in body.prompt)
    if not is_text or body.echo or body.truncate_prompt_tokens is not None:
        message = "suffix needs a prompt that is text. It does not go with echo or truncate_prompt_tokens."
        raise ApiError(message, param="suffix")


def _prepare_chat(body: ChatBody, text: ModelText, max_model_len: int, images: ShownImages | None) -> Prepared:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    tools = _callable_tools(body)

    check_message_count(len(body.messages), max_model_len)
    conversation = _with_reply_options(_conversation(body, text.chat_format), body, text)
    ids, placed = _tokenize(conversation, text, _budget(body, text, max_model_len), images)
    prompt = _fit_to_context(ids, body, max_model_len)
    if placed and len(prompt) < len(ids):
        message = "truncate_prompt_tokens cannot cut a prompt that has images. Send fewer messages or images."
        raise ApiError(message, param="truncate_prompt_tokens")

    start = _reply_start(body, text, prompt)
    grammar = reply_grammar.chat_grammar(body, text, tools, start)
    schemas = {tool.function.name: tool.function.arguments_schema() for tool in tools}
    return Prepared([prompt], grammar, functools.partial(ReplyParser, text.chat_format, start, schemas), placed)


def _budget(body: GenerationBody, text: ModelText, max_model_len: int) -> TokenBudget:
    return TokenBudget(text.tokenizer, max_model_len, may_overflow=body.truncate_prompt_tokens is not None)


def _fit_to_context(ids: Sequence[int], body: GenerationBody, max_model_len: int) -> Sequence[int]:
    """Cut a prompt as `truncate_prompt_tokens` says, and refuse it if it is then empty or too long."""
    kept = body.truncate_prompt_tokens
    if kept == NO_LIMIT:
        kept = max_model_len - (body.output_limit or 1)
    if kept is not None and len(ids) > kept:
        if kept <= 0:
            message = "truncate_prompt_tokens would leave nothing of the prompt. Raise it, or lower max_tokens."
            raise ApiError(message, param="truncate_prompt_tokens")
        ids = ids[-kept:] if body.truncation_side == "left" else ids[:kept]
    check_prompt_length(len(ids), max_model_len)
    return ids


def _conversation(body: ChatFields, chat_format: ChatFormat) -> Conversation:
    arguments = (call.function.arguments for message in body.messages for call in message.tool_calls)
    check_embedded_json(each for each in arguments if isinstance(each, str))
    return Conversation(
        messages=chat_format.for_template([message.for_template() for message in body.messages]),
        tools=[tool.for_template() for tool in body.tools if tool.is_listed],
        template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _with_reply_options(conversation: Conversation, body: ChatBody, text: ModelText) -> Conversation:
    """Add what a chat completion demands of its reply, since some models are told of that in the prompt."""
    named_schema = body.response_format.json_schema
    return replace(
        conversation,
        tool_choice="required" if isinstance(body.tool_choice, NamedChoice) else body.tool_choice,
        reasoning_effort=applied_effort(body, text),
        response_format=body.response_format.type,
        schema=named_schema.content if named_schema else None,
    )


def _reply_start(body: ChatBody, text: ModelText, prompt: Sequence[int]) -> ReplyStart:
    """Return where the prompt leaves the model: in its reasoning, in its answer, or free to choose."""
    if body.continue_final_message:
        return text.chat_format.start_after_message(body.messages[-1].content)
    tail = text.tokenizer.decode(list(prompt[-_TAIL_TOKENS:]), skip_special_tokens=False)
    return text.chat_format.start_after_prompt(tail)


def _callable_tools(body: ChatBody) -> list[Tool]:
    """Return the tools that `tool_choice` lets the model call, or raise a 400 if it cannot be honoured."""
    choice = body.tool_choice
    tools = body.tools
    if choice == "none":
        return []
    if choice == "auto":
        return tools
    if body.continue_final_message:
        raise ApiError(
            "tool_choice cannot force a call in a message that is being continued. "
            "Leave out tool_choice or continue_final_message.",
            param="tool_choice",
        )
    if isinstance(choice, NamedChoice):
        tools = [tool for tool in tools if tool.function.name == choice.function.name]
    if not tools:
        raise ApiError("tool_choice needs a tool that is listed in tools. Add it.", param="tool_choice")
    return tools
