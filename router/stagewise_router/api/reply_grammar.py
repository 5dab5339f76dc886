"""Builds the grammar that a request's output format and tools demand of its reply."""

from collections.abc import Callable, Sequence

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json, check_embedded_json, json_object
from stagewise_router.api.messages import Function, NamedChoice, Tool
from stagewise_router.api.schemas import ChatBody, CompletionBody, GenerationBody
from stagewise_router.text.chat.chat_format import AllowedReply, ReplyStart, ToolRule
from stagewise_router.text.lark_builder import LarkBuilder
from stagewise_router.text.model_text import ModelText

# Adds a request's schema, regular expression, choices or own grammar to a grammar, and returns the expression for it.
_OutputFormat = Callable[[LarkBuilder], str]
_ANY_OBJECT = {"type": "object"}


def _needs_grammar(body: ChatBody) -> bool:
    """Say whether a request has an output format, forces a tool call, or lets the model call a strict tool."""
    if _output_format(body):
        return True
    if body.tool_choice == "none":
        return False
    return any(_is_enforced(tool.function, body) for tool in body.tools)


def completion_grammar(body: CompletionBody, text: ModelText) -> str | None:
    """Return the Lark source of a completion's grammar, or None if it has no output format."""
    output_format = _output_format(body)
    if not output_format:
        return None
    lark = text.grammars.new_builder()
    return lark.source(output_format(lark))


def chat_grammar(body: ChatBody, text: ModelText, tools: Sequence[Tool], start: ReplyStart) -> str | None:
    """Return the Lark source of a chat completion's grammar, or None if it needs none.

    `tools` are those that the model may call.
    """
    if not _needs_grammar(body):
        return None
    lark = text.grammars.new_builder()
    output_format = _output_format(body)
    may_answer = body.tool_choice in ("auto", "none")
    allowed = AllowedReply(
        tools=[_tool_rule(tool.function, body) for tool in tools],
        parallel_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice),
        may_answer=may_answer,
        answer_rule=output_format(lark) if may_answer and output_format else None,
    )
    return lark.source(text.chat_format.grammar(lark, start, allowed))


def _is_enforced(function: Function, body: ChatBody) -> bool:
    """Say whether a tool's arguments must fit its schema."""
    return function.strict or body.tool_choice != "auto"


def _tool_rule(function: Function, body: ChatBody) -> ToolRule:
    # A schema that is not enforced is not compiled either, so a keyword that llguidance lacks cannot fail the request.
    schema = function.arguments_schema() if _is_enforced(function, body) else _ANY_OBJECT
    return ToolRule(function.name, schema)


def _output_format(body: GenerationBody) -> _OutputFormat | None:
    """Return the one output format of a request, from whichever of the many fields gives it."""
    structured = body.structured_outputs
    schemas = [each for each in (structured.content, body.guided_json) if each is not None]
    if body.response_format.json_schema:
        schemas.append(body.response_format.json_schema.content)
    if structured.json_object or body.response_format.type == "json_object":
        schemas.append(_ANY_OBJECT)
    patterns = [each for each in (structured.regex, body.guided_regex) if each is not None]
    choices = [each for each in (structured.choice, body.guided_choice) if each is not None]
    grammars = [each for each in (structured.grammar, body.guided_grammar) if each is not None]
    if len(schemas) + len(patterns) + len(choices) + len(grammars) > 1:
        raise ApiError("The request gives more than one format for its output. Keep only one.", param="response_format")
    if schemas:
        return lambda lark: lark.schema(_parse_schema(schemas[0]))
    if patterns:
        return lambda lark: lark.regex(patterns[0])
    if choices:
        return lambda lark: lark.choice(choices[0])
    if grammars:
        return lambda lark: lark.grammar(grammars[0])
    return None


def _parse_schema(given: Json | str) -> Json:
    if not isinstance(given, str):
        return given
    check_embedded_json([given])
    schema = json_object(given)
    if schema is None:
        raise ApiError("A schema must be a JSON object, or a string that holds one.")
    return schema
