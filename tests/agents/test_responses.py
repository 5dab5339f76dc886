"""The Responses API, through the official client. Every reply is validated against that client's own schemas."""

import json

import openai
import pydantic
import pytest
from agent_scripts import CHAT_TOOL, CITY, KEY, OTHER_KEY, PATCH, SCHEMA, assert_same_prompt, chat_call, named_events
from openai.types.responses import Response, ResponseStreamEvent

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.responses.response_store import ResponseStore, StoredItem, StoredResponse
from support.scripted import THOUGHT

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", **CHAT_TOOL["function"]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH_TOOL = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}


def client_of(server, key=KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def replay(events):
    """Check a stream's events against each other, and return the output that their deltas add up to."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    output, item, text = [], None, ""
    for event in events[2:-1]:
        assert event["output_index"] == len(output)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            done = event["item"]
            assert done["id"] == item["id"]
            assert text == (
                done["content"][0]["text"] if "content" in done else done.get("arguments", done.get("input"))
            )
            output.append(done)
            item = None
        else:
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
    return output


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    """Creates a response, and returns it as the client parses it."""

    def create(given, **options):
        options = {"model": "m", "input": given, "temperature": 0} | options
        if request.param == "whole":
            return Response.model_validate_json(client.responses.with_raw_response.create(**options).text, strict=True)
        with client.responses.with_streaming_response.create(**options, stream=True) as raw:
            events = named_events(raw.text())
        *_, last = (EVENT.validate_json(json.dumps(event), strict=True) for event in events)
        assert last.type == f"response.{last.response.status}"
        assert replay(events) == events[-1]["response"]["output"]
        return last.response

    return create


def kinds(response):
    return [item.type for item in response.output]


def test_reasoning_text_and_usage(create, server):
    response = create("hello", instructions="Be brief.", metadata={"a": "b"})
    assert (response.status, response.model, kinds(response)) == ("completed", "m", ["reasoning", "message"])
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, "Good day, 狐.")
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0)
    usage = response.usage
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    assert_same_prompt(server, usage.input_tokens, messages)
    again = create("hello", instructions="Be brief.").usage
    assert again.input_tokens_details.cached_tokens >= usage.input_tokens - 16


def test_the_clients_stream_helper_gives_the_whole_response(client):
    with client.responses.stream(model="m", input="weather?", tools=[WEATHER], temperature=0) as stream:
        deltas = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    assert (response.output_text, json.loads(deltas[-1])) == ("Wait.", {"city": CITY})


def test_reasoning_can_be_turned_off(create):
    assert kinds(create("hello", reasoning={"effort": "none"})) == ["message"]


def test_an_empty_answer_is_still_a_message(create):
    response = create("nothing?")
    assert (kinds(response), response.output_text) == (["reasoning", "message"], "")


@pytest.mark.parametrize("way", ["resend", "previous", "references", "sealed"])
def test_a_tool_loop_brings_everything_back_to_the_prompt(create, server, way):
    salt = {"cache_salt": f"{way} {id(create)}"}
    options = {"tools": [WEATHER], "extra_body": salt}
    question = {"role": "user", "content": [{"type": "input_text", "text": "weather?"}]}
    first = create([question], instructions="Forgotten.", include=["reasoning.encrypted_content"], **options)
    reasoning, message, call = (item.model_dump(exclude_none=True) for item in first.output)
    assert (call["name"], json.loads(call["arguments"]), call["status"]) == ("weather", {"city": CITY}, "completed")

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "19 degrees"}
    if way == "previous":
        second = create([result], previous_response_id=first.id, **options)
    elif way == "references":
        references = [{"type": "item_reference", "id": reasoning["id"]}, {"id": message["id"]}, {"id": call["id"]}]
        second = create([question, *references, result], **options)
    else:
        del reasoning["encrypted_content" if way == "resend" else "content"]
        second = create([question, reasoning, message, call, result], store=False, **options)
    assert second.output_text == "It is warm."
    messages = [
        {"role": "user", "content": "weather?"},
        {
            "role": "assistant",
            "reasoning": THOUGHT,
            "content": "Wait.",
            "tool_calls": [chat_call("weather", city=CITY)],
        },
        {"role": "tool", "tool_call_id": "1", "content": "19 degrees"},
    ]
    assert_same_prompt(server, second.usage.input_tokens, messages, tools=[CHAT_TOOL], **salt)


def test_parallel_calls_can_be_turned_off(create):
    calls = create("both?", tools=[WEATHER]).output[1:]
    assert [json.loads(call.arguments)["city"] for call in calls] == ["A", "B"]
    assert calls[0].call_id != calls[1].call_id
    assert kinds(create("both?", tools=[WEATHER], parallel_tool_calls=False)) == ["reasoning", "function_call"]


def test_a_custom_tool_gets_raw_text_and_can_be_answered(create):
    first = create("patch?", tools=[PATCH_TOOL])
    call = first.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
    assert first.tools[0].format.definition == GRAMMAR["definition"]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "19 degrees"}
    assert create([result], previous_response_id=first.id, tools=[PATCH_TOOL]).output_text == "It is warm."


def test_namespaces_are_kept_and_hosted_tools_are_left_out(create, client, server):
    tools = [{"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER]}, {"type": "web_search"}]
    first = create("grouped?", tools=tools)
    call = first.output[-1]
    assert (call.namespace, call.name, [tool.type for tool in first.tools]) == ("maps", "weather", ["namespace"])

    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "19 degrees"}
    raw = client.responses.with_raw_response.create(
        model="m", input=[search, result], previous_response_id=first.id, tools=tools
    )
    assert raw.headers["x-stagewise-ignored"] == "input.web_search_call, tools.web_search"
    messages = [
        {"role": "user", "content": "grouped?"},
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [chat_call("maps__weather", city=CITY)]},
        {"role": "tool", "tool_call_id": "1", "content": "19 degrees"},
    ]
    flat = {"type": "function", "function": CHAT_TOOL["function"] | {"name": "maps__weather"}}
    assert_same_prompt(server, raw.parse().usage.input_tokens, messages, tools=[flat])


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "tide"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "tide"}]},
    ],
)
def test_a_tool_can_be_forced(create, choice):
    tide = {"type": "function", "name": "tide"}
    options = {"tools": [WEATHER, tide], "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = create("both?", tool_choice=choice, **options).output
    assert (call.name, call.arguments) == ("tide", "{}")


def test_a_malformed_or_cut_call_is_never_sent_as_a_call(create):
    broken = create("broken?", tools=[WEATHER])
    assert (kinds(broken), "oops" in broken.output_text) == (["reasoning", "message"], True)
    whole = create("weather?", tools=[WEATHER])
    cut = create("weather?", tools=[WEATHER], max_output_tokens=whole.usage.output_tokens - 10)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (kinds(cut), cut.output[-1].status) == (["reasoning", "message"], "incomplete")


def test_text_format(create, client):
    class Place(pydantic.BaseModel):
        city: str

    assert (
        client.responses.parse(model="m", input="json?", text_format=Place, temperature=0).output_parsed.city == "Oslo"
    )
    schema = SCHEMA | {"properties": {"city": {"const": "Bern"}}, "additionalProperties": False}
    response = create("json?", text={"format": {"type": "json_schema", "name": "place", "schema": schema}})
    assert (json.loads(response.output_text), response.text.format.schema_) == ({"city": "Bern"}, schema)


def test_input_tokens_are_counted_without_generating(create, client):
    options = {"instructions": "Count.", "tools": [WEATHER]}
    counted = client.responses.input_tokens.count(model="m", input="hello", **options)
    assert counted.input_tokens == create("hello", **options).usage.input_tokens


def test_stored_responses_are_private_and_can_be_deleted(create, client, server):
    first = create("hello")
    second = create("hello", previous_response_id=first.id)
    assert client.responses.retrieve(first.id).model_dump() == first.model_dump()

    other = client_of(server, OTHER_KEY).responses
    reference = [{"type": "item_reference", "id": first.output[0].id}]
    for attempt in other.retrieve, other.delete, lambda _: other.create(model="m", input=reference):
        with pytest.raises(openai.NotFoundError, match="for the API key that made them"):
            attempt(first.id)
    with pytest.raises(openai.BadRequestError, match="was not found") as refusal:
        other.create(model="m", input="hello", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"

    client.responses.delete(first.id)
    for gone in first, create("hello", store=False):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
    assert create("hello", previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_a_full_store_drops_the_least_used_response_of_the_key_that_holds_most():
    def response(name):
        return StoredResponse(name, b" " * 10_000, (StoredItem(f"item {name}", b"{}"),))

    store = ResponseStore(budget_bytes=3 * response("").size)
    store.put("quiet", response("kept"))
    store.put("busy", response("used"))
    for number in range(20):
        store.put("busy", response(str(number)))
        store.get("busy", "used")
    assert [store.get("quiet", "kept").id, store.get("busy", "19").id] == ["kept", "19"]
    assert store.item("busy", "item 19").json == b"{}"
    for lookup, name in (store.get, "18"), (store.item, "item 18"):
        with pytest.raises(ApiError, match="not found"):
            lookup("busy", name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "has no input"),
        ({"input": 5}, "input: Input should be a valid list"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input.0.message.role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id: Field required"),
        ({"input": [{"type": ["message"]}]}, "valid string"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "files and audio"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "only by the server that made it"),
        ({"input": "!" * 5000}, "maximum context length is 4096"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "use /v1/chat/completions"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "only a function"),
        ({"tools": [{"type": "function"}]}, "name: Field required"),
        ({"tools": [WEATHER | {"name": "a__weather"}, {"type": "namespace", "name": "a", "tools": [WEATHER]}]}, "two"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_400_that_says_why(server, fields, message):
    response = server.http.post("/v1/responses", json={"input": "hello"} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_stream_that_fails_says_so_and_is_not_stored(fragile):
    server, stage = fragile
    client = client_of(server)
    events = client.responses.create(model="", input="hello", stream=True, extra_body={"ignore_eos": True})
    next(events)
    stage.process.kill()
    *_, last = events
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    EVENT.validate_python(last.to_dict())
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(last.response.id)
