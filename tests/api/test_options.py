"""Sampling options, structured output and tools through the official client, over three real stages."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

from stagewise_proto import VERSION
from support.processes import cached_tokens, router
from support.reference import TOLERANCE, random_prompt, token_ids

HELLO = [{"role": "user", "content": "hello"}]
ORIGIN = "https://app.example"
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F", "狐"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tide")]
TEMPLATE = (
    "{{ mood }}{{ reasoning_effort }}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}{{ m.role }}: "
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %} "
    "{% endfor %}assistant: "
)


@pytest.fixture(scope="module")
def server(model, stages, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    flags = "--served-model-name", "tiny", "--chat-template", template, "--allowed-origins", json.dumps([ORIGIN])
    with router(model, stages[:3], *flags) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 300, "seed": 1} | options)


def test_several_prompts_and_choices_come_in_order(client):
    def texts(prompt, **options):
        choices = client.completions.create(model="tiny", prompt=prompt, max_tokens=6, **options).choices
        assert [choice.index for choice in choices] == list(range(len(choices)))
        return [choice.text for choice in choices]

    alone = [texts(prompt, temperature=0)[0] for prompt in ("the", "lazy dog")]
    assert texts(["the", "lazy dog"], n=2, temperature=0) == [alone[0], alone[0], alone[1], alone[1]]
    assert len(set(texts("the", n=4, seed=3, temperature=2))) > 1


def test_an_echoed_prompt_is_scored_whether_or_not_it_is_cached(client, reference):
    prompt = random_prompt(70, seed=5)
    expected = [float(row[token]) for row, token in zip(reference.logprobs(prompt), prompt[1:], strict=False)]
    for _ in range(2):
        reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=0, echo=True, logprobs=1)
        first, *rest = reply.choices[0].logprobs.token_logprobs
        assert (first, reply.usage.completion_tokens) == (None, 0)
        assert rest == pytest.approx(expected, abs=TOLERANCE)


def test_prompt_logprobs_are_the_same_on_a_repeated_prompt(server, reference):
    prompt = random_prompt(70, seed=7)
    cold = server.complete(prompt, 1, prompt_logprobs=2)
    assert cached_tokens(server.complete(prompt, 1)) == 64
    for reply in cold, server.complete(prompt, 1, prompt_logprobs=2):
        first, *rest = reply["choices"][0]["prompt_logprobs"]
        assert first is None
        for entries, row, token in zip(rest, reference.logprobs(prompt)[:-1], prompt[1:], strict=True):
            assert {int(i): (each["logprob"], each["rank"]) for i, each in entries.items()} == {
                i: (pytest.approx(float(row[i]), abs=TOLERANCE), int((row >= row[i]).sum()))
                for i in (token, *row.topk(2).indices.tolist())
            }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "user: hello assistant: I am assistant: "),
        ({"reasoning_effort": "low"}, "lowuser: hello assistant: I am assistant: "),
        ({"chat_template_kwargs": {"mood": "glad "}}, "glad user: hello assistant: I am assistant: "),
        ({"continue_final_message": True, "add_generation_prompt": False}, "user: hello assistant: I am"),
    ],
)
def test_options_that_shape_the_prompt(client, model, options, expected):
    messages = [*HELLO, {"role": "assistant", "content": "I am"}]
    reply = chat(client, messages, max_tokens=1, extra_body=options | {"prompt_logprobs": 0})
    ids = AutoTokenizer.from_pretrained(model).encode(expected, add_special_tokens=False)
    assert [int(i) for entries in reply.prompt_logprobs[1:] for i in entries] == ids[1:]


def test_only_a_listed_origin_passes_cors(server):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options("/v1/chat/completions", headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)
    version = server.http.get("/version", headers={"origin": ORIGIN})
    assert (version.json(), version.headers["access-control-allow-origin"]) == ({"version": VERSION}, ORIGIN)


def test_an_overlong_prompt_without_max_tokens_is_told_its_length_and_the_limit(server, client):
    messages = [{"role": "user", "content": "!" * 3000}]
    count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    with pytest.raises(openai.BadRequestError, match=f"length is 2048 tokens.* has {count} tokens"):
        chat(client, messages, max_tokens=openai.omit)


def test_penalties_and_bias_follow_their_definitions(server, reference):
    prompt, expected = random_prompt(12, seed=6), []
    for _ in range(16):
        with torch.no_grad():
            tokens = torch.tensor([prompt + expected])
            logits = reference.model(tokens).logits[:, -1]
        logits = RepetitionPenaltyLogitsProcessor(1.3)(tokens, logits)[0]
        for token in set(expected):
            logits[token] -= 0.5 * expected.count(token) - 1.5
        expected.append(int(logits.argmax()))
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -1.5}
    assert token_ids(server.complete(prompt, 16, **options)) == expected != token_ids(server.complete(prompt, 16))
    assert token_ids(server.complete(prompt, 3, logit_bias={"77": 100})) == [77] * 3


def test_min_tokens_holds_back_a_stop_token(server):
    reply = server.complete([5], 20, logit_bias={"77": 100}, stop_token_ids=[77], min_tokens=4)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 5)


def test_min_p_of_one_is_greedy(server):
    assert token_ids(server.complete([5, 6], temperature=2, min_p=1)) == token_ids(server.complete([5, 6]))


def test_parse_with_a_pydantic_model(client):
    class Answer(pydantic.BaseModel):
        unit: Literal["C", "F"]
        sure: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Answer, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.parametrize(
    ("asked", "pattern"), [({"regex": "[0-9]{3}-狐"}, "[0-9]{3}-狐"), ({"choice": ["a.b", "no"]}, r"a\.b|no")]
)
def test_a_regex_or_a_choice(client, asked, pattern):
    assert re.fullmatch(pattern, chat(client, extra_body={"structured_outputs": asked}).choices[0].message.content)


def test_a_crowd_of_constrained_requests_all_validate(server, client):
    def ask(seed):
        form = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
        return json.loads(chat(client, seed=seed, response_format=form).choices[0].message.content)

    with ThreadPoolExecutor(200) as pool:
        answers = list(pool.map(ask, range(200)))
    for answer in answers:
        jsonschema.validate(answer, SCHEMA)
    assert len({answer["days"] for answer in answers}) > 1
    server.wait_until_idle()


def chained(length):
    """Return a schema that is flat as JSON, but whose chain of references can overflow a compiler's stack."""
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"json": {"type": "wrong"}}, "cannot be enforced"),
        ({"json": {"$ref": "#/nowhere"}}, "cannot be enforced"),
        ({"json": {"$ref": "#"}}, "no text matches it"),
        ({"json": "[" * 1000}, "must be a JSON object"),
        ({"json": {"enum": [str(i) * 9 for i in range(10**5)]}}, "grammar is over"),
        ({"json": chained(9000)}, "nests too deeply"),
        ({"json": {"items": {"anyOf": [{"pattern": "a?" * 8000}]}}}, "regular expression is over"),
        ({"regex": "a?" * 8000}, "regular expression is over"),
        ({"regex": "("}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_or_enormous_schema_is_refused(client, asked, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(client, extra_body={"structured_outputs": asked})
    assert chat(client, extra_body={"guided_choice": ["yes"]}).choices[0].message.content == "yes"


def test_a_slow_schema_is_refused_and_stalls_no_other_stream(client):
    """The schema is slow because every pair of its patterns is checked for overlap."""
    slow = {"type": "object", "patternProperties": {f"^{i}x.*a.{{20}}$": {"type": "null"} for i in range(2000)}}
    streams = 0
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(chat, client, extra_body={"guided_json": slow})
        while not compiling.done():
            chunks = chat(client, stream=True, extra_body={"guided_choice": ["a"]})
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "a"
            if not compiling.done():
                streams += 1
    with pytest.raises(openai.BadRequestError, match="to compile"):
        compiling.result()
    assert streams > 5


def test_a_huge_text_that_a_regex_forces_is_not_tokenized_in_advance(client):
    (choice,) = chat(client, max_tokens=4, extra_body={"guided_regex": "((!{1000}){1000}){1000}"}).choices
    assert (choice.message.content, choice.finish_reason) == ("!!!!", "length")


def test_a_tool_round_trip_whole_and_streamed(server, client):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tide"}}}
    message = chat(client, **options).choices[0].message
    (call,) = message.tool_calls
    assert call.function.name == "tide"
    jsonschema.validate(arguments := json.loads(call.function.arguments), SCHEMA)
    deltas = [
        each for chunk in chat(client, stream=True, **options) for each in chunk.choices[0].delta.tool_calls or []
    ]
    assert len(deltas) > 2
    assert "".join(each.function.arguments or "" for each in deltas) == call.function.arguments

    messages = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "high"}]
    tokens = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    assert chat(client, messages, tools=TOOLS, max_tokens=2).usage.prompt_tokens == len(tokens)
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert f"<tool_call>tide{json.dumps(arguments, ensure_ascii=False)} tool: high" in prompt


def test_a_required_call(client):
    choice = chat(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)


def test_tokenize_matches_transformers(server, model):
    tokens = server.http.post("/tokenize", json={"prompt": "the lazy 狐"}).json()["tokens"]
    assert tokens == AutoTokenizer.from_pretrained(model).encode("the lazy 狐")
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]


@pytest.fixture(scope="module")
def tuned(model, stages, tmp_path_factory):
    """A server that is greedy by default because of its model's config, and stops at six tokens because of a flag."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("tuned") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 2, "top_k": 1, "max_new_tokens": 50}))
    with router(folder, stages[3:], "--override-generation-config", '{"max_new_tokens": 6}') as server:
        yield server.ready()


def test_sampling_defaults_come_from_the_model_and_a_request_overrides_them(tuned, server):
    def sample(server, **options):
        return token_ids(server.complete([5], 20, seed=1, **options))

    assert sample(tuned, temperature=None) == sample(server)
    assert sample(tuned, temperature=None, top_k=0) == sample(server, temperature=2) != sample(server, temperature=None)


def test_the_terminal_client(tuned):
    expected = tuned.http.post("/v1/chat/completions", json={"messages": HELLO}).json()
    command = [sys.executable, "-m", "stagewise", "chat", "--url", tuned.url]
    printed = subprocess.run(command, input="hello\n", capture_output=True, text=True, check=True).stdout
    assert expected["usage"]["completion_tokens"] == 6
    assert printed == re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", expected["choices"][0]["message"]["content"]) + "\n"


def test_eight_choices_sum_their_usage(client):
    reply = chat(client, n=8, max_tokens=3, extra_body={"ignore_eos": True})
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [(i, "length") for i in range(8)]
    assert reply.usage.completion_tokens == 24


def test_messages_as_clients_send_them(server):
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "dog"}]
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    messages = [
        *({"role": role, "content": parts} for role in ("system", "developer", "user", "assistant")),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": parts},
    ]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == (
        "system: the\ndog system: the\ndog user: the\ndog assistant: the\ndog "
        "assistant: <tool_call>tide{} tool: the\ndog assistant: "
    )
