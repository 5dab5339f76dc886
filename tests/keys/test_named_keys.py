"""Named keys on a ring of real processes, through each API. Each test has keys of its own."""

import contextlib
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from stagewise_proto.v1 import router_pb2 as pb
from stagewise_proto.v1.router_pb2_grpc import RouterStub
from support import drawings, seeing
from support.image_chat import QUESTION, encoded_images
from support.metric_names import OF_KEYS, documented_names, served_names
from support.processes import cached_tokens, router, wait_for
from support.reference import random_prompt, token_ids

HELLO = [{"role": "user", "content": "hello"}]
SLOTS, QUEUE = 4, 6
KEYS = {
    **{name: {} for name in ("alice", "bob", "rotating", "leaving", "flood", "modest", "counted")},
    "lab-1": {"shared_cache": "lab"},
    "lab-2": {"shared_cache": "lab"},
    "pair": {"max_concurrent_requests": 2},
    "spent": {"tokens_per_minute": 10},
    "brisk": {"tokens_per_minute": 600},
}


def bearer(name):
    return {"authorization": f"Bearer hush-{name}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, stages):
    folder = seeing.build(tmp_path_factory.mktemp("llama4"), "llama4")
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys = {name: {"secrets": [f"hush-{name}"], **fields} for name, fields in KEYS.items()}
    path.write_text(yaml.safe_dump(keys))
    flags = "--api-keys-file", path, "--api-key", "hush-flag-1", "hush-flag-2", "--grpc-port", 0, "--stage-timeout", 100
    sizes = "--max-num-seqs", SLOTS, "--max-queued-requests", QUEUE, "--max-model-len", 800
    with router(folder, stages[:2], *flags, *sizes, "--served-model-name", "m") as server:
        server.http.headers.update(bearer("flag-1"))
        server.ready()
        server.keys, server.path = keys, path
        address = server.said(r"gRPC at (\S+)")[1]
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            server.rpc = RouterStub(channel)
            yield server
        for text in server.output, server.http.get("/metrics").text, server.http.get("/status").text:
            assert "hush" not in text
        assert "Traceback" not in server.output


def save_keys(server, **changes):
    """Replace the file by a rename, and wait until the router has read it. None removes a key."""
    server.keys = {name: key for name, key in (server.keys | changes).items() if key}
    readings = server.output.count("Read the API keys")
    new = server.path.with_suffix(".new")
    new.write_text(yaml.safe_dump(server.keys))
    new.replace(server.path)
    wait_for(lambda: server.output.count("Read the API keys") > readings)


def post(server, name, prompt=(5,), max_tokens=1, **options):
    body = {"prompt": list(prompt), "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 1, "return_tokens_as_token_ids": True} | options
    return server.http.post("/v1/completions", json=body, headers=bearer(name))


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    (value,) = (sample.value for sample in samples if labels.items() <= sample.labels.items())
    return value


@contextlib.contextmanager
def frozen(stage):
    """Keep every request open."""
    stage.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        stage.process.send_signal(signal.SIGCONT)


def test_only_a_secret_opens_the_api(server):
    for headers, status in [
        (bearer("alice"), 200),
        ({"authorization": "", "x-api-key": "hush-alice"}, 200),
        (bearer("flag-2"), 200),
        ({"authorization": "Bearer alice"}, 401),
        ({"authorization": "Bearer hush-alic"}, 401),
        ({"authorization": b"Bearer \xff"}, 401),
        ({"authorization": "Bearer", "x-api-key": ""}, 401),
    ]:
        for route in "/v1/models", "/status":
            assert server.http.get(route, headers=headers).status_code == status
    with pytest.raises(grpc.RpcError) as caught:
        server.rpc.Status(pb.StatusRequest(), metadata=bearer("nobody").items())
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def cached_by_route(server, route, name, text):
    messages, headers = [{"role": "user", "content": text}], bearer(name)

    def usage(**body):
        return server.http.post(route, json={"model": "m", **body}, headers=headers).json()["usage"]

    match route:
        case "/v1/completions":
            return usage(prompt=text, max_tokens=1)["prompt_tokens_details"]["cached_tokens"]
        case "/v1/chat/completions":
            return usage(messages=messages, max_tokens=1)["prompt_tokens_details"]["cached_tokens"]
        case "/v1/responses":
            return usage(input=text, max_output_tokens=1)["input_tokens_details"]["cached_tokens"]
        case "/v1/messages":
            return usage(messages=messages, max_tokens=1)["cache_read_input_tokens"]
    prompt, metadata = pb.Prompt(text=text), tuple(headers.items())
    looked_up = server.rpc.LookUp(prompt, metadata=metadata).cached_tokens
    *_, last = server.rpc.Generate(pb.GenerateRequest(prompt=prompt, max_tokens=1), metadata=metadata)
    assert last.cached_tokens == looked_up
    return looked_up


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "gRPC"])
def test_keys_share_cached_prefixes_only_when_told_to(server, route):
    names = "alice", "alice", "bob", "lab-1", "lab-2", "flag-1", "flag-2"
    hits = [cached_by_route(server, route, name, f"{route} and then some more words. " * 4) > 0 for name in names]
    assert hits == [False, True, False, False, True, False, True]


def test_keys_do_not_share_a_prefix_that_is_being_computed(server, stages):
    prompt = random_prompt(100, seed=41)
    with ThreadPoolExecutor(3) as pool, frozen(stages[1]):
        replies = [pool.submit(post, server, name, prompt) for name in ("alice", "alice", "bob")]
        wait_for(lambda: sum(server.status()["requests"].values()) == 3)
    first, second, bob = (cached_tokens(reply.result().json()) for reply in replies)
    assert (sorted([first, second]), bob) == ([0, 96], 0)


def test_keys_share_an_image_s_embeddings_only_when_told_to(server):
    picture, encoded = drawings.noise(50, 40), []
    for turn, name in enumerate(["alice", "alice", "bob", "lab-1", "lab-2"]):
        before = encoded_images(server)
        # Another text before the image keeps the prefix cache out of it.
        messages = drawings.for_chat_completions([drawings.user(f"{turn} {QUESTION}", picture)])
        body = {"messages": messages, "max_tokens": 1}
        assert server.http.post("/v1/chat/completions", json=body, headers=bearer(name)).status_code == 200
        encoded.append(encoded_images(server) - before)
    assert encoded == [1, 0, 1, 1, 0]


def test_a_rotated_key_has_no_gap_and_keeps_its_responses_cache_and_use(server):
    body, prompt = {"input": "hello", "max_output_tokens": 1}, random_prompt(40, seed=42)
    stored = "/v1/responses/" + server.http.post("/v1/responses", json=body, headers=bearer("rotating")).json()["id"]
    post(server, "rotating", prompt)
    used = metric(server, "stagewise_key_tokens_total", key="rotating", kind="prompt")

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_keys, server, rotating={"secrets": ["hush-new", "hush-rotating"]})
        while not saving.done():
            assert server.http.get(stored, headers=bearer("rotating")).status_code == 200
            time.sleep(0.02)
        saving.result()
    last_used = "stagewise_key_last_used_timestamp_seconds"
    assert metric(server, last_used, key="rotating", position="1") == 0
    assert metric(server, last_used, key="rotating", position="2") == pytest.approx(time.time(), abs=600)

    save_keys(server, rotating={"secrets": ["hush-new"]})
    names = "new", "rotating", "bob", "flag-1"
    assert [server.http.get(stored, headers=bearer(name)).status_code for name in names] == [200, 401, 404, 404]
    assert cached_tokens(post(server, "new", prompt).json()) == 32
    assert metric(server, "stagewise_key_tokens_total", key="rotating", kind="prompt") == used + 40


def test_a_removed_key_is_refused_while_its_open_request_finishes(server, stages):
    with ThreadPoolExecutor(1) as pool, frozen(stages[1]):
        reply = pool.submit(post, server, "leaving", max_tokens=5)
        wait_for(lambda: metric(server, "stagewise_key_open_requests", key="leaving"))
        save_keys(server, leaving=None)
        assert post(server, "leaving").status_code == 401
    assert reply.result().json()["usage"]["completion_tokens"] == 5
    assert "removed leaving" in server.output


def test_an_emptied_file_changes_nothing(server):
    server.path.write_text("")
    server.said("The API keys stay as they were. .* is empty")
    assert [post(server, name).status_code for name in ("alice", "nobody")] == [200, 401]
    assert metric(server, "stagewise_key_file_ok") == 0
    save_keys(server)


def test_logs_and_metrics_name_the_key_and_count_a_prompt_once(server):
    usage = post(server, "counted", [5] * 7, max_tokens=3, n=2).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7, 6)
    counted = [metric(server, "stagewise_key_tokens_total", key="counted", kind=kind) for kind in ("prompt", "output")]
    assert counted == [7, 6]
    assert metric(server, "stagewise_key_requests_total", key="counted", outcome="length") == 2
    server.said(r"Request .*outcome=length .* key=counted\n")
    assert served_names(server, OF_KEYS) == documented_names(OF_KEYS)


def test_concurrent_requests_are_limited_and_a_client_that_leaves_frees_its_place(server, stages):
    body = {"prompt": [5], "max_tokens": 3, "stream": True}
    with frozen(stages[1]), contextlib.ExitStack() as streams:

        def open_stream():
            return streams.enter_context(
                server.http.stream("POST", "/v1/completions", json=body, headers=bearer("pair"))
            )

        first, second, third = open_stream(), open_stream(), open_stream()
        assert [reply.status_code for reply in (first, second, third)] == [200, 200, 429]
        assert b"limit of 2 concurrent requests" in third.read()
        assert third.headers["retry-after"] == "1"
        first.close()
        wait_for(lambda: metric(server, "stagewise_key_open_requests", key="pair") == 1)
        assert open_stream().status_code == 200
    wait_for(lambda: metric(server, "stagewise_key_open_requests", key="pair") == 0)
    assert post(server, "pair", prompt=[10**9]).status_code == 400
    with ThreadPoolExecutor(2) as pool:  # A client that keeps exactly to its limit is never refused.
        replies = pool.map(lambda stream: post(server, "pair", stream=stream), [True, False] * 8)
        assert [reply.status_code for reply in replies] == [200] * 16
    assert metric(server, "stagewise_key_refusals_total", key="pair", reason="concurrency") == 1


def test_a_key_over_its_tokens_gets_each_api_s_error_with_the_time_to_wait(server):
    started = time.monotonic()
    assert post(server, "spent", [5] * 60, max_tokens=50).status_code == 200

    def check_wait(seconds):
        """110 tokens are 100 too many, which drain in 10 minutes."""
        assert 600 - (time.monotonic() - started) <= int(seconds) <= 601

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="hush-spent", max_retries=0)
    calls = [
        lambda stream: client.completions.create(model="m", prompt="hello", stream=stream),
        lambda stream: client.chat.completions.create(model="m", messages=HELLO, stream=stream),
        lambda stream: client.responses.create(model="m", input="hello", stream=stream),
    ]
    for call, stream in itertools.product(calls, [False, True]):
        with pytest.raises(openai.RateLimitError, match="The key spent is over its limit of 10 tokens") as caught:
            call(stream)
        assert caught.value.code == "rate_limit_exceeded"
        check_wait(caught.value.response.headers["retry-after"])

    with pytest.raises(anthropic.RateLimitError) as caught:
        claude = anthropic.Anthropic(base_url=server.url, api_key="hush-spent", max_retries=0)
        claude.messages.create(model="m", messages=HELLO, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "rate_limit_error")
    check_wait(caught.value.response.headers["retry-after"])

    with pytest.raises(grpc.RpcError) as caught:
        list(server.rpc.Generate(pb.GenerateRequest(prompt=pb.Prompt(text="a")), metadata=bearer("spent").items()))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    check_wait(dict(caught.value.trailing_metadata())["retry-after"])

    assert post(server, "bob").status_code == 200
    save_keys(server, spent={"secrets": ["hush-spent-2"], "tokens_per_minute": 10})
    check_wait(post(server, "spent-2").headers["retry-after"])
    save_keys(server, spent={"secrets": ["hush-spent-2"], "tokens_per_minute": 1000})
    assert post(server, "spent-2").status_code == 200


def test_a_client_that_waits_as_long_as_it_is_told_gets_in(server):
    refusal = wait_for(lambda: (reply := post(server, "brisk", [5] * 315)).status_code == 429 and reply)
    time.sleep(int(refusal.headers["retry-after"]))
    assert post(server, "brisk").status_code == 200


def test_a_flood_keeps_another_key_from_neither_the_queue_nor_the_slots(server, stages):
    server.wait_until_idle()
    preemptions, count = metric(server, "vllm:num_preemptions_total"), SLOTS + QUEUE
    with ThreadPoolExecutor(count + 1) as pool:
        with frozen(stages[1]):  # The one request with many choices fills the slots and the queue at once.
            flood = pool.submit(post, server, "flood", max_tokens=30, n=count + SLOTS, priority=-100)
            wait_for(lambda: server.status()["requests"] == {"running": SLOTS, "waiting": count})
            assert post(server, "flood").status_code == 429
            modest = pool.submit(post, server, "modest", max_tokens=3, priority=100)
            wait_for(lambda: metric(server, "stagewise_key_open_requests", key="modest"))
        assert modest.result().status_code == 200
        choices = flood.result().json()["choices"]
    assert server.output.index("key=modest") < server.output.index("key=flood")
    assert metric(server, "vllm:num_preemptions_total") == preemptions + 1
    assert metric(server, "stagewise_key_refusals_total", key="flood", reason="queue") == 1
    undisturbed = token_ids(post(server, "bob", max_tokens=30).json())
    assert [token_ids({"choices": [choice]}) for choice in choices] == [undisturbed] * (count + SLOTS)
