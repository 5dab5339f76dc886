"""The Messages API, through Anthropic's client. Every reply is validated against that client's own schemas."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from agent_scripts import CHAT_TOOL, CITY, KEY, SCHEMA, assert_same_prompt, chat_call, named_events
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.scripted import THOUGHT

WEATHER = {"name": "weather", "description": "Looks.", "input_schema": SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 1024}
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def client_of(server, **key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, max_retries=0, http_client=http, **key or {"api_key": KEY})


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    """Creates a message, and returns it as the client parses it, or puts it together from a stream."""

    def create(messages, extra_body=None, **options):
        messages = [user(messages)] if isinstance(messages, str) else messages
        options = {"model": "m", "max_tokens": 200, "messages": messages} | options
        options["extra_body"] = {"temperature": 0} | (extra_body or {})
        if request.param == "whole":
            raw = client.messages.with_raw_response.create(**options)
            return Message.model_validate_json(raw.http_response.text, strict=True)
        with client.messages.stream(**options) as stream:
            message = stream.get_final_message()
        with client.messages.with_streaming_response.create(**options, stream=True) as raw:
            events = [EVENT.validate_json(json.dumps(event), strict=True) for event in named_events(raw.text())]
        outline = [
            (event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"
        ]
        blocks = [
            (f"content_block_{edge}", index) for index in range(len(message.content)) for edge in ("start", "stop")
        ]
        assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
        return message

    return create


def kinds(message):
    return [block.type for block in message.content]


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_text_and_usage(create, server):
    message = create("hello", system="Be brief.")
    assert (message.role, message.model, message.stop_reason) == ("assistant", "m", "end_turn")
    assert [block.text for block in message.content] == ["Good day, 狐."]
    messages = [{"role": "system", "content": "Be brief."}, user("hello")]
    assert_same_prompt(server, prompt_tokens(message), messages, reasoning_effort="none")
    assert create("hello", system="Be brief.").usage.input_tokens <= 16


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_brings_everything_back_to_the_prompt(create, server, display):
    salt = {"cache_salt": f"{display} {id(create)}"}
    options = {"tools": [WEATHER | CACHED], "thinking": {"type": "adaptive", "display": display}, "extra_body": salt}
    first = create("weather?", **options)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text) == (THOUGHT if display == "summarized" else "", "Wait.")
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": CITY})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "19 degrees"}]}
    turns = [user("weather?"), {"role": "assistant", "content": first.content}]
    second = create([*turns, user([result, {"type": "text", "text": "Go on."} | CACHED])], **options)
    assert second.content[-1].text == "It is warm."
    messages = [
        user("weather?"),
        {
            "role": "assistant",
            "reasoning": THOUGHT,
            "content": "Wait.",
            "tool_calls": [chat_call("weather", city=CITY)],
        },
        {"role": "tool", "tool_call_id": "1", "content": "19 degrees"},
        user("Go on."),
    ]
    assert_same_prompt(server, prompt_tokens(second), messages, tools=[CHAT_TOOL], **salt)


def test_tool_choice(create):
    tools = [WEATHER, {"name": "tide", "input_schema": {"type": "object", "additionalProperties": False}}]

    def calls(question, **choice):
        message = create(question, tools=tools, tool_choice=choice)
        return [(block.name, block.input) for block in message.content if block.type == "tool_use"]

    both = [("weather", {"city": "A"}), ("weather", {"city": "B"})]
    assert calls("both?", type="auto") == both
    assert calls("both?", type="any", disable_parallel_tool_use=True) == both[:1]
    assert calls("both?", type="tool", name="tide") == [("tide", {})]
    assert calls("both?", type="none") == []


@pytest.mark.parametrize("question", ["broken?", "surrogate?"])
def test_a_call_that_could_not_be_sent_back_is_text(create, question):
    message = create(question, tools=[WEATHER])
    assert (kinds(message), message.stop_reason) == (["text"], "end_turn")
    assert "city" in message.content[0].text


def test_stop_reasons(create):
    stopped = create("hello", stop_sequences=["never", "day"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Good ", "stop_sequence", "day")
    cut = create("hello", max_tokens=3)
    assert (cut.stop_reason, cut.stop_sequence, cut.usage.output_tokens) == ("max_tokens", None, 3)
    full = create("!" * 3900, max_tokens=2000, extra_body={"ignore_eos": True})
    assert (full.stop_reason, prompt_tokens(full) + full.usage.output_tokens) == ("model_context_window_exceeded", 4096)


def test_structured_output(client):
    class Place(pydantic.BaseModel):
        city: Literal["Bern", "Basel"]

    message = client.messages.parse(model="m", max_tokens=99, messages=[user("json?")], output_format=Place)
    assert message.parsed_output.city in ("Bern", "Basel")


def test_a_last_message_of_the_assistants_is_continued(create, server):
    messages = [user("hello"), {"role": "assistant", "content": "Good morning to you and yours"}]
    message = create(messages, max_tokens=1)
    assert_same_prompt(server, prompt_tokens(message), messages, continue_final_message=True)


def test_documents_and_failed_results_reach_the_prompt(create, server):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "source": "S", "title": "U", "content": [{"type": "text", "text": "F"}]}
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No city.", "is_error": True}
    redacted = {"type": "redacted_thinking", "data": "x"}
    message = create([user([document, found]), {"role": "assistant", "content": [redacted, call]}, user([result])])
    messages = [
        user("T\nD\nU\nS\nF"),
        {"role": "assistant", "tool_calls": [chat_call("weather")]},
        {"role": "tool", "tool_call_id": "1", "content": "Error:\nNo city."},
    ]
    assert_same_prompt(server, prompt_tokens(message), messages, reasoning_effort="none")


@pytest.mark.parametrize("way", ["reference", "addition", "definition"])
def test_a_tool_that_comes_in_later_is_callable_and_leaves_the_prefix_alone(client, way):
    search = {"name": "search", "description": "Finds tools. " * 40, "input_schema": {"type": "object"}}
    tools = [search] if way == "definition" else [search, WEATHER | {"defer_loading": True}]
    options = {"model": "m", "max_tokens": 200, "tools": tools, "extra_body": {"temperature": 0, "cache_salt": way}}
    first = client.beta.messages.create(messages=[user("hello")], **options)
    assert (
        prompt_tokens(first)
        == client.messages.count_tokens(model="m", messages=[user("hello")], tools=[search]).input_tokens
    )

    call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}] if way == "reference" else "Nothing."
    messages = [user("hello"), {"role": "assistant", "content": [call]}]
    messages.append(user([{"type": "tool_result", "tool_use_id": "1", "content": found}]))
    added = {"type": "tool_reference", "name": "weather"}
    if way != "reference":
        tool = added if way == "addition" else {"type": "tool_definition", "definition": WEATHER}
        messages.append({"role": "system", "content": [{"type": "tool_addition", "tool": tool}]})
    messages.append(user("both?"))
    second = client.beta.messages.create(messages=messages, tool_choice={"type": "tool", "name": "weather"}, **options)
    assert (second.content[0].name, second.content[0].input) == ("weather", {"city": "A"})
    script_and_page = 160 + 16
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) - script_and_page


def test_what_claude_code_adds_is_accepted_and_its_billing_block_is_not_in_the_prompt(client, server):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Code."} | CACHED,
    ]
    raw = client.beta.messages.with_raw_response.create(
        model="m",
        max_tokens=20_000,
        system=system,
        messages=[user("hello"), {"role": "system", "content": "It is Monday."}],
        tools=[WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
        thinking=THINKING,
        metadata={"user_id": "u"},
        context_management={"edits": []},
        extra_query={"beta": "true"},
    )
    ignored = "max_tokens context_management system.cache_control tools.web_search_20250305 thinking.budget_tokens"
    assert raw.headers["x-stagewise-ignored"].split(", ") == ignored.split()
    assert raw.headers["request-id"]
    messages = [{"role": "system", "content": "Code."}, user("hello"), {"role": "system", "content": "It is Monday."}]
    assert_same_prompt(server, prompt_tokens(raw.parse()), messages, tools=[CHAT_TOOL])


def test_tokens_are_counted_even_past_the_context(create, client):
    options = {"system": "Count.", "tools": [WEATHER], "thinking": THINKING}
    counted = client.messages.count_tokens(model="m", messages=[user("hello")], **options)
    assert counted.input_tokens == prompt_tokens(create("hello", **options))
    assert client.messages.count_tokens(model="m", messages=[user("!" * 9000)]).input_tokens > 9000


def test_a_key_may_come_in_either_header(server):
    asked = {"model": "m", "messages": [user("hello")]}
    assert client_of(server, auth_token=KEY).messages.count_tokens(**asked).input_tokens
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refusal:
        client_of(server, api_key="wrong").messages.count_tokens(**asked)
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "claude"}, 404, "Use 'm'"),
        ({"messages": []}, 400, "at least 1 item"),
        ({"messages": [{"role": "assistant", "content": ""}]}, 400, "at least 1 item"),
        ({"messages": [user("!" * 5000)]}, 400, "prompt is too long"),
        ({"messages": [user([{"type": "text"}])]}, 400, "messages.0.content.0.text.text: Field required"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, 400, "send the document's text"),
        ({"tools": [{"name": "f"}]}, 400, "input_schema: Field required"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, 400, "listed in tools"),
        ({"mcp_servers": [{"type": "url"}]}, 400, "mcp_servers is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_in_anthropics_shape(server, fields, status, message):
    response = server.http.post("/v1/messages", json={"messages": [user("hello")], "max_tokens": 1} | fields)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status_code, error.type) == (
        status,
        {400: "invalid_request_error", 404: "not_found_error"}[status],
    )
    assert message in error.message


def test_a_stream_that_fails_ends_with_an_error_event(fragile):
    server, stage = fragile
    asked = {"model": "", "max_tokens": 60_000, "messages": [user("hello")], "extra_body": {"ignore_eos": True}}
    events = client_of(server).messages.create(**asked, stream=True)
    next(events)
    stage.process.kill()
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(events)
