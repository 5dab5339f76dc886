"""An agent's growing conversation is served from the prefix cache, through each API, with a published template."""

import itertools

import pytest

from support.processes import router

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = 10
SYSTEM = "You look after a garden, and answer questions about it by reading its sensors. " * 6
SCHEMA = {"type": "object", "properties": {"bed": {"enum": [1, 2]}}, "required": ["bed"], "additionalProperties": False}
TOOL = {"name": "read", "description": "Reads the sensor of one bed."}


@pytest.fixture(scope="module")
def post(stages):
    with router(MODEL, stages[:2], "--kv-cache-tokens", 8192, dtype="auto") as server:

        def post(route, **body):
            response = server.http.post(route, json=body | {"temperature": 0, "cache_salt": route})
            assert response.status_code == 200, response.text
            return response.json()

        server.ready()
        yield post


def must_call(turn):
    return turn % 3 != 2


def reminder(turn):
    return {"role": "system", "content": f"This is turn {turn}."}


def question(turn):
    return {"role": "user", "content": f"And on day {turn}?"}


def through_chat(post):
    """Yield each turn's prompt tokens, and how many of them were cached."""
    messages = [{"role": "system", "content": SYSTEM}, question(0)]
    for turn in range(TURNS):
        options = (
            {"tool_choice": "required", "max_tokens": 60}
            if must_call(turn)
            else {"tool_choice": "none", "max_tokens": 8}
        )
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        reply = post("/v1/chat/completions", messages=messages, tools=tools, parallel_tool_calls=False, **options)
        yield reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        messages.append(message := reply["choices"][0]["message"])
        if must_call(turn):
            messages.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "dry"})
        messages.append(reminder(turn) if must_call(turn) else question(turn))


def through_responses(post):
    previous, items = None, [question(0)]
    for turn in range(TURNS):
        choice, limit = ("required", 60) if must_call(turn) else ("none", 8)
        options = {"tools": [TOOL | {"parameters": SCHEMA}], "tool_choice": choice, "parallel_tool_calls": False}
        options |= {"instructions": SYSTEM, "previous_response_id": previous, "max_output_tokens": limit}
        reply = post("/v1/responses", input=items, **options)
        yield reply["usage"]["input_tokens"], reply["usage"]["input_tokens_details"]["cached_tokens"]
        previous, items = reply["id"], [question(turn)]
        if must_call(turn):
            result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "dry"}
            items = [result, reminder(turn) | {"role": "developer"}]


def through_messages(post):
    messages = [question(0)]
    for turn in range(TURNS):
        choice, limit = (
            ({"type": "any", "disable_parallel_tool_use": True}, 60) if must_call(turn) else ({"type": "none"}, 8)
        )
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)]
        options = {"system": system, "tools": [TOOL | {"input_schema": SCHEMA}], "tool_choice": choice}
        reply = post("/v1/messages", messages=messages, max_tokens=limit, **options)
        cached = reply["usage"]["cache_read_input_tokens"]
        yield reply["usage"]["input_tokens"] + cached, cached
        messages.append({"role": "assistant", "content": reply["content"]})
        if must_call(turn):
            result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "dry"}
            messages.append({"role": "user", "content": [result]})
        messages.append(reminder(turn) if must_call(turn) else question(turn))


@pytest.mark.slow
@pytest.mark.parametrize("converse", [through_chat, through_responses, through_messages])
def test_each_turn_takes_nine_tenths_of_the_previous_prompt_from_the_cache(post, converse):
    turns = list(converse(post))
    shares = [cached / previous for (previous, _), (_, cached) in itertools.pairwise(turns)]
    print(turns, f"least share: {min(shares):.3f}")
    assert len(shares) == TURNS - 1
    assert min(shares) >= 0.9
