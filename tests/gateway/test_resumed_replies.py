"""A reply that is cut again and again, and passes back and forth between two routers, is the one that either gives."""

import contextlib
import json
import random
import re

import anthropic
import openai
import pytest

from stagewise_proto.v1.journal_pb2 import Journal
from stagewise_router.api.relay.relay_frames import JOURNAL_HEADER, FrameKind, FrameReader, frame
from support import scripted
from support.cutting_proxy import CuttingProxy
from support.processes import gateway, router
from support.reference import TOLERANCE

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SCRIPTS = {"19 degrees": "It is warm in 東京.", "weather?": f"Wait.{scripted.call('weather', city='Zürich')}"}
QUESTION = [{"role": "user", "content": "weather?"}]
FLAGS = "--served-model-name", "m", "--max-model-len", 1024
DRAFTS = "--speculative-tokens", 2
ID = re.compile(r"\b([a-z]+)_[0-9a-f]{24}\b")
VARYING = re.compile(r'"(created|created_at|completed_at|cached_tokens)": [\d.]+')
SPLIT_USAGE = re.compile(r'"cache_read_input_tokens": (\d+), "input_tokens": (\d+)')  # Only the sum is fixed.


@contextlib.contextmanager
def cutting_gateway(model, stages):
    """Yield a gateway whose only router is the proxy, which has two behind it."""
    with (
        router(model, stages[:1], *FLAGS, "--speculative-tokens", 0) as first,
        router(model, stages[1:], *FLAGS, *DRAFTS) as second,
    ):
        routers = first.ready(), second.ready()
        with CuttingProxy([each.url for each in routers]) as proxy, gateway([proxy.url]) as server:
            server.proxy, server.routers = proxy, routers
            yield server.ready()


@pytest.fixture(scope="module")
def reciting(tmp_path_factory, stages):
    with cutting_gateway(scripted.build(tmp_path_factory.mktemp("scripted"), SCRIPTS), stages[:2]) as server:
        yield server


@pytest.fixture(scope="module")
def sampling(model, stages):
    with cutting_gateway(model, stages[2:]) as server:
        yield server


def comparable(reply, number=float):
    """Return a reply without what differs from run to run. Its ids are numbered, so that their reuse still shows."""
    ids = {}
    text = ID.sub(lambda match: f"{match[1]}_{ids.setdefault(match[0], len(ids))}", json.dumps(reply, sort_keys=True))
    text = SPLIT_USAGE.sub(lambda match: f'"input_tokens": {int(match[1]) + int(match[2])}', text)
    text = VARYING.sub('"varying": 0', text)
    return json.loads(re.sub(r"cmpl-\w+", "cmpl", text), parse_float=number)


def assert_same_when_cut(ask, server, least_cuts=3):
    before = len(server.proxy.journals)
    resumed = ask(server)
    assert len(server.proxy.journals) - before >= least_cuts, resumed
    direct = ask(server.routers[0])
    assert comparable(resumed) == comparable(direct, lambda digits: pytest.approx(float(digits), abs=TOLERANCE))
    return resumed


def openai_client(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0, http_client=http)


@pytest.mark.parametrize("strict", [False, True])
def test_chat_with_reasoning_and_a_call(reciting, strict):
    schema = SCHEMA | {"additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": strict}}]

    def ask(server):
        options = {"temperature": 0, "logprobs": True, "stream_options": {"include_usage": True}}
        with openai_client(server).chat.completions.stream(model="m", messages=QUESTION, tools=tools, **options) as s:
            assert len({(event.chunk.id, event.chunk.created) for event in s if event.type == "chunk"}) == 1
            return s.get_final_completion().model_dump(warnings=False)

    message = assert_same_when_cut(ask, reciting)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (scripted.THOUGHT, "Wait.")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Zürich"}


def merged_deltas(events):
    """Join each run of deltas, since their lengths depend on timing."""
    merged = []
    for event in events:
        delta = event.get("delta")
        field = delta and next(
            (name for name in ("text", "thinking") if isinstance(delta, dict) and name in delta), None
        )
        if merged and event["type"] == merged[-1]["type"] and isinstance(delta, str):
            merged[-1]["delta"] += delta
        elif merged and field and field in merged[-1].get("delta", ()):
            merged[-1]["delta"][field] += delta[field]
        else:
            merged.append(event)
    return merged


def test_responses_with_a_conversation_that_only_the_first_router_has_stored(reciting):
    options = {"model": "m", "temperature": 0, "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}

    def events_of(server, **more):
        events = [each.to_dict() for each in openai_client(server).responses.create(stream=True, **options, **more)]
        assert [event.pop("sequence_number") for event in events] == list(range(len(events)))
        return merged_deltas(events)

    assert_same_when_cut(lambda server: events_of(server, input=QUESTION), reciting)

    stored = openai_client(reciting.routers[0]).responses.create(input=QUESTION, **options)
    result = {"type": "function_call_output", "call_id": stored.output[-1].call_id, "output": "19 degrees"}
    references = [{"type": "item_reference", "id": item.id} for item in stored.output]
    for more in {"previous_response_id": stored.id, "input": [result]}, {"input": [*QUESTION, *references, result]}:
        while next(reciting.proxy.turns) != reciting.routers[1].url:  # The next request then goes to the first.
            pass
        events = assert_same_when_cut(lambda server, more=more: events_of(server, **more), reciting)
        assert events[-1]["response"]["output"][-1]["content"][0]["text"] == SCRIPTS["19 degrees"]


def test_messages_with_thinking_and_a_call(reciting):
    def ask(server):
        http = anthropic.DefaultHttpxClient(trust_env=False)
        client = anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0, http_client=http)
        options = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
        options |= {"max_tokens": 200, "stream": True, "extra_body": {"temperature": 0}}
        return merged_deltas(each.to_dict() for each in client.messages.create(model="m", messages=QUESTION, **options))

    assert assert_same_when_cut(ask, reciting)[-2]["delta"]["stop_reason"] == "tool_use"


def streamed_choices(server, body):
    """Return each choice of a streamed completion, with its chunks joined."""
    choices = {}
    for line in server.http.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")[:-2]:
        for chunk in json.loads(line.removeprefix("data: "))["choices"] if line.startswith("data") else ():
            choice = choices.setdefault(chunk["index"], {"text": "", "finish_reason": None, "logprobs": {}})
            assert not choice["finish_reason"]
            choice["text"] += chunk["text"]
            choice["finish_reason"] = chunk["finish_reason"]
            for name, values in (chunk["logprobs"] or {}).items():
                choice["logprobs"].setdefault(name, []).extend(values)
    return [choices[index] for index in sorted(choices)]


SAMPLED = {"prompt": "one two three", "temperature": 1, "max_tokens": 24, "return_tokens_as_token_ids": True}
COMPLETIONS = {
    "several prompts and choices": {"prompt": ["one two", "three"], "n": 2, "logprobs": 0, "ignore_eos": True},
    "penalties": {"frequency_penalty": 2, "repetition_penalty": 1.5, "min_tokens": 20, "bad_words": ["e"]},
    "a grammar": {"structured_outputs": {"regex": "([a-c]{3}-[0-9]{2};){9}"}, "n": 2},
    "a stop string": {"structured_outputs": {"regex": "[a-c]{12}(xyz){9}"}, "stop": "zxy", "n": 2, "max_tokens": 60},
    "a scored prompt": {"echo": True, "logprobs": 0, "n": 2, "ignore_eos": True},
}


@pytest.mark.parametrize("options", COMPLETIONS.values(), ids=COMPLETIONS)
def test_a_seeded_completion(sampling, options):
    assert_same_when_cut(lambda server: streamed_choices(server, SAMPLED | {"seed": 7} | options), sampling)


def test_an_unseeded_completion_keeps_the_seed_that_its_first_router_chose(sampling):
    body = SAMPLED | {"ignore_eos": True}
    resumed = streamed_choices(sampling, body)
    (seed,) = Journal.FromString(sampling.proxy.journals[-1]).seeds
    assert resumed == streamed_choices(sampling.routers[0], body | {"seed": seed})
    assert resumed != streamed_choices(sampling.routers[0], body | {"seed": seed + 1})


def test_a_whole_reply(sampling):
    body = SAMPLED | {"seed": 3, "n": 2, "logprobs": 0, "ignore_eos": True}
    assert_same_when_cut(lambda server: server.http.post("/v1/completions", json=body).json(), sampling)


def test_a_resumed_reply_keeps_its_time_and_counts_the_keep_alives_that_were_sent(reciting):
    def post(journal):
        body = json.dumps({"input": QUESTION, "stream": True, "temperature": 0}).encode()
        headers = {JOURNAL_HEADER: str(len(journal))}
        response = reciting.routers[0].http.post("/v1/responses", content=journal + body, headers=headers)
        return FrameReader().feed(response.content)

    start = next(bytes(payload) for kind, payload in post(b"") if kind == FrameKind.NOTE)
    quiet = Journal(created=1234, batch_sizes=[0, 0, 0], batch_milliseconds=[1000, 3000, 7000])
    text = b"".join(payload for kind, payload in post(start + quiet.SerializeToString()) if kind == FrameKind.BODY)
    first, *_, last = (json.loads(data) for data in re.findall(rb"data: (.*)", text))
    # The first router has sent `created` and `in_progress`, and the latter again after five silent seconds.
    assert (first["sequence_number"], last["response"]["created_at"]) == (3, 1234)


def post_with_journal(server, journal, length=None):
    body = json.dumps(SAMPLED | {"ignore_eos": True}).encode()
    headers = {JOURNAL_HEADER: str(len(journal)) if length is None else length}
    return server.http.post("/v1/completions", content=journal + body, headers=headers)


def test_a_journal_that_does_not_fit_is_refused(sampling):
    server = sampling.routers[0]
    frames = FrameReader().feed(post_with_journal(server, b"").content)
    start, *batches = (bytes(payload) for kind, payload in frames if kind in (FrameKind.NOTE, FrameKind.TOKENS))
    assert post_with_journal(server, start + b"".join(batches[:2])).status_code == 200

    def with_tokens(count=1, **changes):
        zeros = dict.fromkeys(["choices", "token_ids", "logprobs", "finish_reasons", "alternative_counts"], [0] * count)
        return start + Journal(batch_sizes=[count], batch_milliseconds=[0], **zeros | changes).SerializeToString()

    assert post_with_journal(server, with_tokens()).status_code == 200
    damaged = [
        b"\xff",
        batches[0],
        start * 2,
        start + Journal(secret=bytes(1000)).SerializeToString(),
        start + Journal(stored_items=b" {}").SerializeToString(),
        start + Journal(batch_sizes=[0], batch_milliseconds=[2**32 - 1]).SerializeToString(),
        with_tokens(alternative_counts=[1], alternative_ids=[5], alternative_logprobs=[0]),
        with_tokens(choices=[1]),
        with_tokens(token_ids=[10**6]),
        with_tokens(logprobs=[]),
        with_tokens(finish_reasons=[3]),
        with_tokens(2, finish_reasons=[1, 0]),
        with_tokens(alternative_counts=[1]),
        with_tokens(alternative_counts=[1], alternative_ids=[-1], alternative_logprobs=[0]),
    ]
    assert [post_with_journal(server, journal).status_code for journal in damaged] == [400] * len(damaged)
    assert {post_with_journal(server, b"", length).status_code for length in ("", "-1", "1e3", "999999999")} == {400}
    other_vocabulary = start + Journal(vocabulary=b"other").SerializeToString()
    too_long = [with_tokens(24), with_tokens(25, finish_reasons=[0] * 24 + [2])]
    for journal, words in (other_vocabulary, "another vocabulary"), *((each, "fewer tokens") for each in too_long):
        response = post_with_journal(server, journal)
        assert (response.status_code, words in response.text) == (409, True)
    server.wait_until_idle()


def test_frames_are_the_same_however_their_bytes_are_cut():
    generator = random.Random(0)
    frames = [(generator.choice(list(FrameKind)), generator.randbytes(generator.randrange(20))) for _ in range(300)]
    data = b"".join(frame(*each) for each in frames)
    reader, found = FrameReader(), []
    while data:
        size = generator.randrange(40)
        found += reader.feed(data[:size])
        data = data[size:]
    assert found == frames
