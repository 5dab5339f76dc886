"""Real weights with their stock templates finish a tool loop, through each API and its official client."""

import json

import anthropic
import openai
import pytest

from support.processes import Server

PLAIN, REASONING = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B"
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = json.dumps({"temperature_celsius": 23, "sky": "cloudy"})
MOST_TOKENS = 1500


@pytest.fixture(scope="module", params=[PLAIN, REASONING])
def server(request):
    flags = "--device", "cpu", "--max-model-len", 4096, "--kv-cache-tokens", 4096, "--served-model-name", "m"
    with Server("serve", request.param, *flags, env={"OMP_NUM_THREADS": "2"}) as server:
        server.reasons = request.param == REASONING
        yield server.ready()


def openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="k", http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def through_chat(server):
    """Return the first turn's reasoning, its call's name and arguments, and the second turn's answer."""
    options = {"model": "m", "temperature": 0, "max_tokens": MOST_TOKENS}
    options["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    create = openai_client(server).chat.completions.create
    first = create(messages=[QUESTION], **options).choices[0].message
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    (second,) = create(messages=[QUESTION, first, result], **options).choices
    assert second.finish_reason == "stop"
    return (
        getattr(first, "reasoning", ""),
        call.function.name,
        json.loads(call.function.arguments),
        second.message.content,
    )


def through_responses(server):
    options = {"model": "m", "temperature": 0, "max_output_tokens": MOST_TOKENS}
    options["tools"] = [{"type": "function", "parameters": SCHEMA} | TOOL]
    responses = openai_client(server).responses
    with responses.stream(input=[QUESTION], **options) as stream:
        first = stream.get_final_response()
    (call,) = (item for item in first.output if item.type == "function_call")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = responses.create(input=[result], previous_response_id=first.id, **options)
    assert (second.status, second.output[-1].type) == ("completed", "message")
    reasoning = "".join(item.content[0].text for item in first.output if item.type == "reasoning")
    return reasoning, call.name, json.loads(call.arguments), second.output_text


def through_messages(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=server.url, api_key="k", http_client=http).messages
    options = {"model": "m", "max_tokens": MOST_TOKENS, "tools": [TOOL | {"input_schema": SCHEMA}]}
    options |= {"thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
    with messages.stream(messages=[QUESTION], **options) as stream:
        first = stream.get_final_message()
    (call,) = (block for block in first.content if block.type == "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    second = messages.create(messages=[QUESTION, {"role": "assistant", "content": first.content}, result], **options)
    assert second.stop_reason == "end_turn"
    reasoning = "".join(block.thinking for block in first.content if block.type == "thinking")
    return reasoning, call.name, call.input, second.content[-1].text


@pytest.mark.parametrize("loop", [through_chat, through_responses, through_messages])
def test_an_automatic_tool_loop_finishes(server, loop):
    reasoning, name, arguments, answer = loop(server)
    print(repr(reasoning), repr(answer))
    assert (name, arguments) == ("get_weather", {"city": "Paris"})
    assert "23" in answer
    assert bool(reasoning) == server.reasons
    assert "think>" not in reasoning + answer
