"""A client that fails, stalls or asks for too much does not harm any other."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from support import tiny
from support.processes import Stage, router, wait_for
from support.reference import TOLERANCE, random_prompt, token_ids

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


def test_a_full_queue_answers_429(model, reference):
    flags = "--max-queued-requests", 3, "--max-num-seqs", 1, "--stage-timeout", 60
    with Stage() as stage, router(model, [stage], *flags) as server, ThreadPoolExecutor(4) as pool:
        client = openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="-", max_retries=0)
        stage.process.send_signal(signal.SIGSTOP)
        accepted = [pool.submit(server.complete, [5 + i]) for i in range(4)]
        wait_for(lambda: server.status()["requests"] == {"running": 1, "waiting": 3})
        for stream in False, True:
            with pytest.raises(openai.RateLimitError, match="3 requests are waiting") as caught:
                client.completions.create(model="", prompt="hello", stream=stream)
            assert int(caught.value.response.headers["retry-after"]) > 0
        stage.process.send_signal(signal.SIGCONT)
        for i, completion in enumerate(accepted):
            reference.check([5 + i], completion.result())
        assert client.completions.create(model="", prompt="hello").usage.completion_tokens


def test_a_client_that_stops_reading_holds_up_no_one(model, reference, stages):
    body = json.dumps({"prompt": [5], "max_tokens": 600, "ignore_eos": True, "stream": True, "logprobs": 20})
    with router(model, stages[:1], "--max-num-seqs", 1) as server, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)  # This keeps the server's buffer small too.
        deaf.connect(("127.0.0.1", httpx.URL(server.ready().url).port))
        deaf.sendall(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: server.status()["requests"]["running"])
        reference.check([6], server.complete([6]))
        server.wait_until_idle()
        assert 'outcome="length"} 1.0' in server.http.get("/metrics").text, "the deaf client's reply is still unsent"
        assert b"data: [DONE]" in deaf.makefile("rb").read()


@pytest.fixture(scope="module")
def server(model):
    """Its steps are small, so that a prompt takes many. It has its own stage, since other tests take over the rest."""
    with Stage() as stage, router(model, [stage], "--max-num-batched-tokens", 32) as server:
        yield server.ready()


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as large:
        large.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 999999999\r\n\r\n")
        assert b"limit of 16777216 bytes" in large.makefile("rb").read()


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(arguments)}}]}


def refusal(server, route, body):
    response = server.http.post(route, content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == 400, response.text[:300]
    return response.json()["error"]


@pytest.mark.parametrize(
    ("route", "make_body", "limit"),
    [
        (COMPLETIONS, lambda: '{"user": ' + "[" * 100_000, "200 levels"),
        (COMPLETIONS, lambda: {"prompt": "a", "stop": ["a"] * 65}, "64 items"),
        (COMPLETIONS, lambda: {"prompt": "a", "stop": "a" * 1025}, "1024 characters"),
        (COMPLETIONS, lambda: {"prompt": ["1"] * 1_000_000}, "200000 strings, arrays and objects"),
        ("/detokenize", lambda: {"tokens": ["1"] * 1_000_000}, "200000 strings, arrays and objects"),
        ("/tokenize", lambda: {"prompt": " " * 4_000_000}, "2097152 bytes"),
        (CHAT, lambda: {"messages": HELLO * 400_000}, "200000 strings, arrays and objects"),
        (CHAT, lambda: {"messages": [called({"a": [[]] * 300})] * 1000}, "200000 strings, arrays and objects"),
        (CHAT, lambda: {"messages": [called({"a": [1] * 600_000})]}, "524288 values"),
        (COMPLETIONS, lambda: {"prompt": "a", "guided_json": json.dumps({"enum": [[]] * 300_000})}, "200000 strings"),
        (COMPLETIONS, lambda: {"prompt": "a", "seed": 10**100}, "100 digits"),
        (COMPLETIONS, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(5000), "x")}, "4096 items"),
        (COMPLETIONS, lambda: {"prompt": "a"} | dict.fromkeys(range(5000), 1), "limit of 256"),
    ],
)
def test_oversized_requests_are_refused_with_the_limit(server, route, make_body, limit):
    assert limit in refusal(server, route, make_body())["message"]


@pytest.mark.parametrize(
    ("route", "make_body"),
    [
        (COMPLETIONS, lambda: {"prompt": [5] * 2048}),
        (COMPLETIONS, lambda: {"prompt": [[5], [5] * 2048], "max_tokens": 9}),
        (COMPLETIONS, lambda: {"prompt": [5] * 1_000_000}),
        (COMPLETIONS, lambda: {"prompt": "!" * 3000}),
        (COMPLETIONS, lambda: {"prompt": "!" * 100_000}),
        (COMPLETIONS, lambda: {"prompt": "!" * 10_000_000, "stream": True}),
        (CHAT, lambda: {"messages": HELLO * 1000}),
        (CHAT, lambda: {"messages": HELLO * 20_001}),
        ("/tokenize", lambda: {"prompt": "!" * 3_000_000}),
    ],
)
def test_every_refusal_for_length_has_the_code_and_the_words_that_clients_match(server, route, make_body):
    error = refusal(server, route, make_body())
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is 2048 tokens" in error["message"].lower()  # LiteLLM looks for this.


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_as_windows_saves_it_works_like_a_clean_one(server, encoding):
    text = json.dumps({"prompt": "naïve 狐"}, ensure_ascii=False, indent=2)
    saved = server.http.post("/tokenize", content=text.replace("\n", "\r\n").encode(encoding))
    assert saved.json()["tokens"] == server.http.post("/tokenize", content=text).json()["tokens"]


@pytest.mark.parametrize("data", ['{"prompt": "naïve"}'.encode("cp1252"), '{"prompt": "a"}'.encode("utf-16")[:-1]])
def test_a_body_that_is_not_unicode_is_told_the_remedy(server, data):
    assert "Save it as UTF-8" in server.http.post("/tokenize", content=data).json()["error"]["message"]


def test_a_whole_number_may_have_a_decimal_point(server):
    as_floats = server.complete([5], 3.0, seed=1.0, top_k=5.0, temperature=1.0)
    assert token_ids(as_floats) == token_ids(server.complete([5], 3, seed=1, top_k=5, temperature=1))
    assert "max_tokens" in refusal(server, COMPLETIONS, {"prompt": "a", "max_tokens": 3.5})["message"]


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def test_every_streamed_choice_echoes_all_the_scores_although_only_the_first_computes_them(server, reference):
    prompt = random_prompt(200)
    server.complete(prompt)  # Now the other choices find the prompt cached, and overtake the one that scores it.
    body = {"prompt": prompt, "n": 3, "echo": True, "logprobs": 20, "max_tokens": 4, "ignore_eos": True, "stream": True}
    chunks = [event["choices"][0] for event in events(server.http.post(COMPLETIONS, json=body))]
    expected = reference.logprobs(prompt)[range(199), prompt[1:]].tolist()
    for index in range(3):
        logprobs = [each for chunk in chunks if chunk["index"] == index for each in chunk["logprobs"]["token_logprobs"]]
        assert len(logprobs) == 204
        assert logprobs[1:200] == pytest.approx(expected, abs=TOLERANCE)


def test_a_long_reply_is_sent_as_it_is_written_and_equals_its_stream(server):
    body = {"messages": HELLO, "n": 2, "seed": 1, "max_tokens": 150, "ignore_eos": True, "logprobs": True}
    body["top_logprobs"] = 20
    whole = server.http.post(CHAT, json=body, headers={"x-request-id": "long"})
    assert (whole.headers["transfer-encoding"], whole.headers["x-request-id"]) == ("chunked", "long")
    chunks = [event["choices"][0] for event in events(server.http.post(CHAT, json=body | {"stream": True}))]
    for index, choice in enumerate(whole.json()["choices"]):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        streamed = [entry for chunk in own for entry in chunk["logprobs"]["content"]]
        assert choice["message"]["content"] == "".join(chunk["delta"]["content"] for chunk in own)
        for ours, theirs in zip(choice["logprobs"]["content"], streamed, strict=True):
            assert ours["bytes"] == theirs["bytes"]
            top = [[each["logprob"] for each in entry["top_logprobs"]] for entry in (ours, theirs)]
            assert top[0] == pytest.approx(top[1], abs=TOLERANCE)
        assert len(streamed) == 150


def test_nan_logits_fail_only_their_own_request(own_model, reference, stages):
    poison = 2
    tiny.edit_tensors(own_model, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(torch.nan))
    with router(own_model, stages[:2], "--kv-cache-tokens", 256) as server, ThreadPoolExecutor() as pool:
        server.ready()
        for seed in range(4):  # The small cache soon hands the poisoned pages to others.
            bad = pool.submit(server.http.post, "/v1/completions", json={"prompt": [poison, *random_prompt(150, seed)]})
            prompts = [random_prompt(20 + i, seed) for i in range(3)]
            for prompt, completion in zip(prompts, server.complete_all(prompts, 2), strict=True):
                reference.check(prompt, completion)
            assert bad.result().status_code == 500
            assert "not finite" in bad.result().json()["error"]["message"]
        server.wait_until_idle()
