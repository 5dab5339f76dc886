"""A request's body gets a 400 that can be sent, or else it is valid and its messages can be made into a prompt.

Each input is tried as the body of every route. It is accepted if any of them takes it.
"""

import contextlib
import json

from mutation import mutate_json

from stagewise_router.api.anthropic.anthropic_body import MessagesBody
from stagewise_router.api.anthropic.anthropic_chat import as_chat
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.responses.response_tools import flatten
from stagewise_router.api.responses.responses_body import ResponsesBody
from stagewise_router.api.schemas import MAX_CHOICES, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, SpecialToken
from stagewise_router.text.chat.harmony import HarmonyFormat
from stagewise_router.text.chat.kimi_prompt import KimiRenderer

_BODIES = ChatBody, CompletionBody, ResponsesBody, MessagesBody, TokenizeBody, DetokenizeBody
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_VALID = [
    {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "Hi", "name": "u"},
            {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [_CALL]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
    },
    {
        "messages": [{"role": "assistant", "content": "So"}],
        "continue_final_message": True,
        "chat_template_kwargs": {"thinking": True, "thinking_effort": "low"},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}},
        "stream_options": {"include_usage": True},
    },
    {"prompt": "Hi", "n": 2, "temperature": 0.5, "top_p": 0.9, "seed": 1, "stop": "\n", "logit_bias": {"5": -1.5}},
    {"prompt": [[1, 2], [3]], "max_tokens": 4, "logprobs": 2, "echo": True, "structured_outputs": {"choice": ["a"]}},
    {"prompt": "Hi", "add_special_tokens": False},
    {"model": "m", "tokens": [1, 2]},
    {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "stagewise.SG0="},
            {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}, {"type": "mcp"}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "f", "namespace": "n"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": _SCHEMA}},
    },
    {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "id": "1", "name": "f"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA, "defer_loading": True}],
        "thinking": {"type": "adaptive"},
    },
]
SEEDS = [json.dumps(body).encode() for body in _VALID]
_WORDS = sorted({name for body in _BODIES for name in body.model_fields} | {"tool", "developer", "refusal", "name"})


def mutate(data, rng):
    return mutate_json(data, rng, _WORDS)


def _check_refusal(error):
    response = error.response()
    assert response.status_code == 400
    assert json.loads(response.body)["error"]["message"]


def _check_options(body):
    """Check the options that reach a stage, which would refuse the whole step for one that is out of range."""
    assert 1 <= body.n <= MAX_CHOICES
    assert 0 <= body.temperature <= 2 and 0 <= body.top_p <= 1 and 0 <= body.min_p <= 1
    assert 0.01 <= body.repetition_penalty <= 100
    assert all(int(token) >= 0 and abs(bias) <= 100 for token, bias in body.logit_bias.items())


def _check_messages(body):
    """Give the messages to the two formats whose handling of them is our own code, and not a template."""
    messages = [message.for_template() for message in body.messages]
    assert HarmonyFormat().for_template(messages)
    chat = Conversation(
        messages,
        tools=[tool.for_template() for tool in body.tools],
        template_kwargs=body.chat_template_kwargs,
        continue_final_message=body.continue_final_message,
    )
    with contextlib.suppress(ChatFormatError):
        "".join(part for part in KimiRenderer(None).render(chat) if not isinstance(part, SpecialToken)).encode()


def _parse(schema, data):
    """Return a body, or for another API the chat request that it is translated into."""
    body = schema.parse(data)
    assert all(isinstance(name, str) for name in body.ignored_fields())
    if schema is ResponsesBody:
        to_json(body.echo({}))
        return body.as_chat(body.input, flatten(body.tools))
    return as_chat(body, KimiRenderer(None)) if schema is MessagesBody else body


def check(data):
    accepted = False
    for schema in _BODIES:
        try:
            body = _parse(schema, data)
        except ApiError as error:
            _check_refusal(error)
            continue
        accepted = True
        assert isinstance(json.loads(data), dict)
        if isinstance(body, ChatBody | CompletionBody):
            _check_options(body)
        if isinstance(body, ChatBody):
            _check_messages(body)
    return accepted
