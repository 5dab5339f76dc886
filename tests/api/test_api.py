"""The HTTP API through the official client, over two real stages."""

import json
import socket

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from support import tiny
from support.processes import router, wait_for
from support.reference import TOLERANCE, random_prompt, token_ids

KEY = "sesame"
HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(model, stages):
    with router(model, stages[:2], "--served-model-name", "tiny", env={"STAGEWISE_API_KEY": KEY}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return sum(s.value for family in families for s in family.samples if s.name == name and s.labels == labels)


def test_models(client):
    assert [(each.id, each.max_model_len) for each in client.models.list()] == [("tiny", 2048)]
    assert client.models.retrieve("tiny").id == "tiny"


def test_a_text_prompt_equals_its_token_ids(server, client, tokenizer, reference):
    ids = tokenizer.encode("the lazy 狐")
    by_ids = server.complete(ids, 16)
    reference.check(ids, by_ids)
    by_text = client.completions.create(prompt="the lazy 狐", **GREEDY)
    assert by_text.choices[0].text == tokenizer.decode(token_ids(by_ids), skip_special_tokens=True)
    assert (by_text.choices[0].finish_reason, by_text.choices[0].logprobs) == ("length", None)
    assert (by_text.usage.prompt_tokens, by_text.usage.total_tokens) == (len(ids), len(ids) + 16)


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": "a\nb"}, *HELLO],
        [{"role": "developer", "content": "a\nb"}, *HELLO],
        [{"role": "system", "content": [{"type": "text", "text": text} for text in "ab"]}, HELLO[0] | {"name": "x"}],
    ],
)
def test_chat_prompts_equal_the_template_with_one_bos(client, tokenizer, reference, messages):
    plain = [{"role": "system", "content": "a\nb"}, *HELLO]
    ids = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert ids.count(tiny.BOS) == 1
    reply = client.chat.completions.create(messages=messages, max_tokens=1, logprobs=True, top_logprobs=20, **GREEDY)
    (entry,) = reply.choices[0].logprobs.content
    assert reply.usage.prompt_tokens == len(ids)
    expected = reference.logprobs(ids)[-1].topk(20).values.tolist()
    assert [each.logprob for each in entry.top_logprobs] == pytest.approx(expected, abs=TOLERANCE)
    assert bytes(entry.bytes).decode(errors="replace") == reply.choices[0].message.content


def test_an_assistant_turn_may_have_no_content(client, tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "assistant", "content": None}]
    reply = client.chat.completions.create(messages=[*HELLO, *turns], max_completion_tokens=2, **GREEDY)
    written_out = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'  # The template itself shows no calls.
    plain = [*HELLO, {"role": "assistant", "content": written_out}, {"role": "assistant", "content": ""}]
    assert reply.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    )
    assert reply.usage.completion_tokens == 2


def test_streamed_chat_equals_whole_chat(client):
    options = GREEDY | {"messages": HELLO, "max_tokens": 200, "temperature": 1.0, "seed": -5, "logprobs": True}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [e.bytes for c in choices for e in c.logprobs.content] == [
        e.bytes for e in whole.choices[0].logprobs.content
    ]
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 200)


def test_a_stop_string_that_spans_tokens_is_never_streamed(server, client):
    options = GREEDY | {"prompt": "the", "max_tokens": 200, "temperature": 1.0, "seed": 1}
    text = client.completions.create(**options).choices[0].text
    stop = text[60:85]
    whole = client.completions.create(**options, stop=stop)
    chunks = list(client.completions.create(**options, stop=["never said", stop], stream=True))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == text[:60]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens < 200
    server.wait_until_idle()


def test_every_listed_end_token_stops(server):
    ends = {tiny.EOS, tiny.END_OF_TURN}
    seen = set()
    for seed in range(40):
        options = {"prompt": [5], "max_tokens": 100, "temperature": 2.0, "seed": seed}
        ended = server.complete(**options, ignore_eos=False)
        *body, last = token_ids(ended)
        assert not ends & set(body)
        assert ended["choices"][0]["finish_reason"] == ("stop" if last in ends else "length")
        if last in ends - seen:
            seen.add(last)
            assert token_ids(server.complete(**options))[: len(body) + 1] == [*body, last]
        if seen == ends:
            break
    assert seen == ends


def test_sampling_options_reach_the_last_stage(server):
    def sample(**options):
        return token_ids(server.complete([5], 30, **options))

    assert sample(temperature=1) != sample(temperature=1)
    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1, top_k=-1) != sample(temperature=1, seed=2)
    assert sample() == sample(temperature=2, top_k=1) == sample(temperature=2, top_p=1e-9) == sample(temperature=1e-40)


def test_a_cache_salt_keeps_prefixes_apart(client):
    def cached(salt):
        reply = client.completions.create(model="tiny", prompt=random_prompt(70), extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 64]


def test_chat_without_max_tokens_runs_to_the_context_limit(client):
    reply = client.chat.completions.create(messages=[{"role": "user", "content": "!" * 2000}], **GREEDY)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("completions", b'{"prompt": ', "not valid JSON"),
        ("completions", b'{"prompt": "\\ud800"}', "not valid JSON"),
        ("completions", b'{"prompt": "\xff"}', "not valid JSON"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        ("completions", b"[" * 100000, "200 levels"),
        ("completions", [], "JSON object"),
        ("completions", {}, "prompt: Field required"),
        ("completions", {"prompt": []}, "at least one token"),
        ("completions", {"prompt": [330]}, "330 is outside the vocabulary: ids run from 0 to 329"),
        ("completions", {"prompt": [5, -1]}, "-1 is outside the vocabulary"),
        ("completions", {"prompt": [2**70]}, "outside the vocabulary"),
        ("completions", {"prompt": [True]}, "list of token ids"),
        ("completions", {"prompt": ["a", [5]]}, "a list of either"),
        ("completions", {"prompt": [5] * 2048}, "maximum context length is 2048 tokens. The prompt has 2048 tokens"),
        ("completions", {"prompt": "a", "max_tokens": -2}, "max_tokens: Input should be greater than or equal to -1"),
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "a", "logprobs": 21}, "less than or equal to 20"),
        ("completions", {"prompt": "a", "n": 257}, "n: Input should be less than or equal to 256"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of is not supported"),
        ("completions", {"prompt": "a" * 2_000_000}, "2000000 characters"),
        ("chat/completions", {"messages": []}, "at least 1 item"),
        ("chat/completions", {"messages": [{"role": "user", "content": "!" * 3000}]}, "length is 2048 tokens"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]},
            "This model takes only text",
        ),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_a_400_that_says_why(server, route, body, message):
    response = server.http.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in response.json()["error"]["message"]


def test_options_that_ask_for_nothing_are_accepted(server):
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": None, "stop": [""], "top_k": 10**12, "user": "u"}
    neutral |= {"tools": [], "tool_choice": "auto", "stop_token_ids": [], "min_tokens": 0, "suffix": ""}
    assert token_ids(server.complete([[5]], **neutral)) == token_ids(server.complete([5]))


def test_other_errors_have_the_same_shape(server, client):
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert "/v1" in server.http.post("/chat/completions").json()["error"]["message"]
    assert server.http.post("/v1/completions", content=b" " * (17 << 20)).status_code == 413
    anonymous = {route: httpx.get(server.url + route).status_code for route in ("/health", "/metrics", "/status")}
    assert anonymous == {"/health": 200, "/metrics": 200, "/status": 401}
    assert KEY not in server.output + server.http.get("/status").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_its_request_and_no_other(server, stream):
    expected = token_ids(server.complete([9], 100))
    before = metric(server, "stagewise_requests_total", outcome="cancelled")
    body = json.dumps({"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    leavers = [socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) for _ in range(6)]
    for leaver in leavers:
        leaver.sendall(f"{head}\r\n\r\n{body}".encode())
    wait_for(lambda: server.status()["requests"]["running"] == 6)
    options = {
        "max_tokens": 100,
        "temperature": 0,
        "logprobs": 0,
        "ignore_eos": True,
        "return_tokens_as_token_ids": True,
    }
    stayed = []
    with server.http.stream("POST", "/v1/completions", json={"prompt": [9], "stream": True} | options) as response:
        for line in response.iter_lines():
            if leavers:
                leavers.pop().close()
            if line.startswith("data: {"):
                stayed += token_ids(json.loads(line.removeprefix("data: ")))
    for leaver in leavers:
        leaver.close()
    server.wait_until_idle()
    assert stayed == expected
    assert metric(server, "stagewise_requests_total", outcome="cancelled") == before + 6


def test_a_crowd_queues_and_every_request_ends(server):
    completions = server.complete_all([random_prompt(20, i) for i in range(300)], 5)
    assert [each["usage"]["completion_tokens"] for each in completions] == [5] * 300


def test_metrics_count_what_was_served(server):
    def counts():
        names = "prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"
        return [metric(server, f"vllm:{x}", model_name="tiny") for x in (*names, "inter_token_latency_seconds_count")]

    before = counts()
    server.complete(random_prompt(21), 7)
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [21, 7, 1, 6]
    address = server.status()["stages"][1]["address"]
    assert metric(server, "stagewise_ring_seconds_total", rank="1", address=address, phase="compute") > 0
