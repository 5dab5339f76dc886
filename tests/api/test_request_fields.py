"""The rule for hints and unknown fields, and the options that other servers brought in, on a real server."""

import contextlib
import json
import os
import re
import signal

import pytest
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from support import tiny
from support.processes import router
from support.reference import random_prompt, token_ids

HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4, "temperature": 0}
HEADER = "x-stagewise-ignored"
FUNCTION = {"name": "now", "parameters": {"type": "object", "properties": {"zone": {"const": "UTC"}}}}
FUNCTION["parameters"] |= {"required": ["zone"], "additionalProperties": False}
HINTS = [
    ({"store": True}, "store"),
    ({"service_tier": "flex"}, "service_tier"),
    ({"verbosity": "low"}, "verbosity"),
    ({"keep_alive": "5m"}, "keep_alive"),
    ({"num_ctx": 8192}, "num_ctx"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
    ({"response_format": {"type": "text", "why": 1}}, "response_format.why"),
]
NOTE = "[An image was left out here, since this model cannot see images.]"
SCREENSHOT = "data:image/png;base64,AAAA"  # It is no image, so reading it would fail.


def conversations_with_a_screenshot(as_note=False):
    """List each route, its body for a tool's result with an image or a note, and its name for that image."""

    def result(text_type, image):
        texts = [{"type": text_type, "text": text} for text in ("before", NOTE, "after")]
        return texts if as_note else [texts[0], image, texts[2]]

    (question,) = HELLO["messages"]
    call = {"name": "look", "arguments": "{}"}
    in_chat = result("text", {"type": "image_url", "image_url": {"url": SCREENSHOT}})
    messages = [
        question,
        {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": in_chat},
    ]
    output = result("input_text", {"type": "input_image", "image_url": SCREENSHOT})
    items = [
        question,
        {"type": "function_call", "call_id": "c"} | call,
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    blocks = result("text", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}})
    turns = [
        question,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks}]},
    ]
    responses = {"input": items, "max_output_tokens": 4, "temperature": 0}
    return [
        ("/v1/chat/completions", HELLO | {"messages": messages}, "messages.content.image_url"),
        ("/tokenize", {"messages": messages}, "messages.content.image_url"),
        ("/v1/responses", responses, "input.output.input_image"),
        ("/v1/responses/input_tokens", responses, "input.output.input_image"),
        ("/v1/messages", HELLO | {"messages": turns}, "messages.content.content.image"),
        ("/v1/messages/count_tokens", HELLO | {"messages": turns}, "messages.content.content.image"),
    ]


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json=HELLO | fields)


def chunks(response):
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]


@pytest.fixture(scope="module")
def server(model, stages):
    with router(model, stages[1:2], "--max-model-len", 1024) as server:
        yield server.ready()


@pytest.mark.parametrize(("fields", "name"), HINTS)
def test_a_hint_changes_nothing_and_is_named_in_a_header_and_once_in_the_log(server, fields, name):
    plain = chat(server)
    assert HEADER not in plain.headers
    hinted = chat(server, **fields)
    assert (hinted.json()["choices"], hinted.headers[HEADER]) == (plain.json()["choices"], name)
    assert chat(server, **fields, stream=True).headers[HEADER] == name
    assert server.output.count(f"field '{name}'") == 1


def test_extras_of_a_tool_stay_out_of_the_prompt(server):
    tool = {"type": "function", "function": FUNCTION}
    marked = {"type": "function", "function": FUNCTION | {"examples": ["a"]}, "cache_control": {"type": "ephemeral"}}
    plain, hinted = (
        server.http.post("/tokenize", json={"messages": HELLO["messages"], "tools": [each]}) for each in (tool, marked)
    )
    assert (hinted.json(), hinted.headers[HEADER]) == (plain.json(), "tools.cache_control, tools.function.examples")


def test_the_names_of_unknown_fields_stay_text_and_are_bounded(server):
    response = chat(server, **{"a\r\nset-cookie: 狐": 1}, **{f"{number}{'x' * 9000}": 1 for number in range(200)})
    assert response.status_code == 200
    assert response.headers[HEADER].startswith("a%0D%0Aset-cookie%3A%20%E7%8B%90, 0xxx")
    assert len(response.headers[HEADER]) < 1100
    assert "set-cookie" not in response.headers
    assert "\nset-cookie" not in server.output


@pytest.mark.parametrize(("limit", "header"), [(-1, None), (10**6, "max_tokens")])
def test_a_limit_beyond_the_context_gives_the_rest_of_it(server, limit, header):
    response = server.http.post("/v1/completions", json={"prompt": [5] * 1000, "max_tokens": limit, "ignore_eos": True})
    assert (response.json()["usage"]["total_tokens"], response.headers.get(HEADER)) == (1024, header)


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 2},
        {"modalities": ["text", "audio"]},
        {"chat_template": "a"},
        {"allowed_token_ids": [1]},
        {"grammar": "a"},
    ],
)
def test_a_field_that_would_change_the_result_is_refused(server, fields):
    (name,) = fields
    error = chat(server, **fields).json()["error"]
    assert (error["message"], error["param"]) == (f"{name} is not supported. Leave it out.", name)


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("/v1/embeddings", "does not support embeddings"),
        ("/v1/audio/speech", "does not support audio"),
        ("/v1/responses/compact", "does not support compacting"),
        ("/v1/messages/batches", "does not support batch jobs"),
        ("/chat/completions", "it has /v1/chat/completions"),
        ("/v1/v1/messages", "it has /v1/messages"),
        ("/nothing", "/docs lists the routes"),
    ],
)
def test_a_missing_route_is_named(server, route, words):
    response = server.http.post(route, json={})
    assert response.status_code == 404
    assert f"no route POST {route}" in response.json()["error"]["message"]
    assert words in response.json()["error"]["message"]


def test_replies_have_the_null_fields_of_openais_schema(server):
    whole = chat(server, logprobs=True)
    ChatCompletion.model_validate_json(whole.text, strict=True)
    (choice,) = whole.json()["choices"]
    assert (choice["message"]["refusal"], choice["logprobs"]["refusal"]) == (None, None)
    *earlier, last = chunks(chat(server, stream=True, stream_options={"include_usage": True}))
    assert ({chunk["usage"] for chunk in earlier}, last["usage"]["completion_tokens"]) == ({None}, 4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 20}, slice(-20, None)),
        ({"truncate_prompt_tokens": 20, "truncation_side": "right"}, slice(20)),
        ({"truncate_prompt_tokens": -1}, slice(-1016, None)),
    ],
)
def test_a_prompt_can_be_truncated(server, reference, options, kept):
    prompt = random_prompt(1500)
    completion = server.complete(prompt, return_token_ids=True, **options)
    assert completion["choices"][0]["prompt_token_ids"] == prompt[kept]
    reference.check(prompt[kept], completion)


def test_a_text_or_a_chat_far_past_the_context_can_be_truncated(server):
    messages = [{"role": "user", "content": "the fox " * 20_000}]
    whole = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    reply = chat(server, messages=messages, truncate_prompt_tokens=30, return_token_ids=True).json()
    assert reply["prompt_token_ids"] == whole[-30:]
    echoed = server.complete("the fox " * 20_000 + "end", 0, truncate_prompt_tokens=30, echo=True)
    assert 30 <= len(echoed["choices"][0]["text"]) < 200


def test_token_ids_come_whole_and_streamed(server):
    named = chat(server, logprobs=True, return_tokens_as_token_ids=True).json()["choices"][0]["logprobs"]["content"]
    output = [int(entry["token"].removeprefix("token_id:")) for entry in named]
    prompt = server.http.post("/tokenize", json={"messages": HELLO["messages"]}).json()["tokens"]
    whole = chat(server, return_token_ids=True).json()
    assert (whole["prompt_token_ids"], whole["choices"][0]["token_ids"]) == (prompt, output)
    streamed = chunks(chat(server, return_token_ids=True, stream=True))
    assert [chunk.get("prompt_token_ids") for chunk in streamed] == [prompt] + [None] * (len(streamed) - 1)
    assert [token for chunk in streamed for token in chunk["choices"][0]["token_ids"]] == output


def test_bad_words_give_what_transformers_gives(server, reference, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    biases = {token: 100 - 8 * rank for rank, token in enumerate(tokenizer.convert_tokens_to_ids([*"#%&"]))}
    words = ["###", "#%", "&"]
    banned = [tokenizer.encode(space + word, add_special_tokens=False) for word in words for space in ("", " ")]
    prompt = tokenizer("the fox", return_tensors="pt").input_ids
    expected = reference.model.generate(
        prompt,
        do_sample=False,
        max_new_tokens=12,
        bad_words_ids=banned,
        sequence_bias=[[[token], float(bias)] for token, bias in biases.items()],
    )[0, prompt.shape[1] :].tolist()
    assert token_ids(server.complete("the fox", 12, logit_bias=biases, bad_words=words)) == expected
    assert tokenizer.decode(expected).startswith("##")
    assert token_ids(server.complete("the fox", 12, logit_bias=biases)) != expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions_get_a_reply_in_the_older_form(server, stream):
    response = chat(server, functions=[FUNCTION], function_call={"name": "now"}, max_tokens=200, stream=stream)
    choices = [reply["choices"][0] for reply in (chunks(response) if stream else [response.json()])]
    pieces = [choice.get("delta", choice.get("message")).get("function_call", {}) for choice in choices]
    call = {key: "".join(piece.get(key, "") for piece in pieces) for key in ("name", "arguments")}
    assert (call, choices[-1]["finish_reason"]) == ({"name": "now", "arguments": '{"zone": "UTC"}'}, "function_call")

    older = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "now", "content": "noon"}]
    newer = [{"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}]
    newer.append({"role": "tool", "tool_call_id": "1", "name": "now", "content": "noon"})
    sent_back = chat(server, messages=HELLO["messages"] + older, functions=[FUNCTION], return_token_ids=True)
    expected = chat(server, messages=HELLO["messages"] + newer, tools=[{"function": FUNCTION}], return_token_ids=True)
    assert sent_back.json()["prompt_token_ids"] == expected.json()["prompt_token_ids"]


def test_suffix_needs_a_model_that_can_fill_in(server):
    response = server.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    assert "no tokens for filling in" in response.json()["error"]["message"]


def test_a_tools_image_becomes_a_note_for_a_model_that_cannot_see(server):
    def prompt_of(response):
        """Return the prompt's tokens, or else their number."""
        assert response.status_code == 200, response.text
        reply = response.json()
        counts = reply.get("usage", reply)
        if "input_tokens" in counts:
            return counts["input_tokens"] + counts.get("cache_read_input_tokens", 0)
        return reply.get("tokens") or counts["prompt_tokens"]

    cases = zip(conversations_with_a_screenshot(), conversations_with_a_screenshot(as_note=True), strict=True)
    for (route, with_image, name), (_, with_note, _) in cases:
        served, expected = (server.http.post(route, json=body) for body in (with_image, with_note))
        assert prompt_of(served) == prompt_of(expected)
        assert (served.headers[HEADER], expected.headers.get(HEADER)) == (name, None)


def test_a_users_image_is_refused_even_beside_a_tools(server):
    (route, body, _), *_ = conversations_with_a_screenshot()
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": SCREENSHOT}}]}
    refusal = server.http.post(route, json=body | {"messages": [*body["messages"], shown]})
    assert (refusal.status_code, "This model takes only text" in refusal.text) == (400, True)


def test_the_strict_rule_refuses_every_hint(model, stages):
    with router(model, stages[:1], "--strict-requests") as server:
        assert chat(server.ready(), store=False, user="u", reasoning_effort="none").status_code == 200
        for fields, name in HINTS:
            assert chat(server, **fields).json()["error"]["message"] == f"{name} is not supported. Leave it out."
        too_much = server.http.post("/v1/completions", json={"prompt": [[5], [5] * 2040], "max_tokens": 9})
        assert "ask for 8 tokens at most" in too_much.json()["error"]["message"]
        for refusal in too_much, chat(server, max_tokens=None, max_completion_tokens=2048):
            error = refusal.json()["error"]
            assert error["code"] == "context_length_exceeded"
            assert "maximum context length is 2048 tokens" in error["message"]
        assert server.http.post("/v1/messages", json=HELLO).status_code == 200
        for route, body in ("/v1/messages", HELLO), ("/v1/responses", {"input": "a"}):
            assert "speed is not supported" in server.http.post(route, json=body | {"speed": "fast"}).text
        for route, body, _ in conversations_with_a_screenshot():
            refusal = server.http.post(route, json=body)
            assert (refusal.status_code, "This model takes only text" in refusal.text) == (400, True)


def test_suffix_asks_for_the_middle(tmp_path, stages):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    folder = tiny.build(tmp_path, vocab_size=tiny.VOCAB + len(markers), num_hidden_layers=1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    with router(folder, stages[:1]) as server:
        pad = {tokenizer.convert_tokens_to_ids("<|fim_pad|>"): 100}
        completion = server.ready().complete(
            "the", suffix=" dog", return_token_ids=True, ignore_eos=False, logit_bias=pad
        )
    (choice,) = completion["choices"]
    assert choice["prompt_token_ids"] == tokenizer.encode("<|fim_prefix|>the<|fim_suffix|> dog<|fim_middle|>")
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_an_urgent_request_passes_those_that_wait(model, stages):
    with router(model, stages[:1], "--max-num-seqs", 1) as server, contextlib.ExitStack() as streams:

        def start(**fields):
            body = {"prompt": "the", "ignore_eos": True, "stream": True, "max_tokens": 2000} | fields
            return streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))

        server.ready()
        os.kill(stages[0].process.pid, signal.SIGSTOP)  # So the first request runs until all four have come.
        try:
            start(max_tokens=1)
            start(priority=1)
            start()
            urgent = start(priority=-1, max_tokens=1)
        finally:
            os.kill(stages[0].process.pid, signal.SIGCONT)
        urgent.read()
        assert server.status()["requests"] == {"running": 1, "waiting": 1}


def test_a_template_that_refuses_the_messages_gives_a_400_with_its_words(model, stages):
    content = "raise_exception('no greetings') if m.content == 'hello' else m.content"
    template = "{% for m in messages %}{{ " + content + " }}{% endfor %}"
    with router(model, stages[:1], "--chat-template", template) as server:
        response = chat(server.ready())
    assert (response.status_code, "no greetings" in response.json()["error"]["message"]) == (400, True)
