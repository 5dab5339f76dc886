"""Chats with images on a real server, and takes a model that sees through every state that its cache can be in."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from support import drawings
from support.drawings import noise, user
from support.processes import cached_tokens, router

GREEDY = dict(temperature=0, logprobs=True, top_logprobs=3, ignore_eos=True, return_tokens_as_token_ids=True)
QUESTION = "what is the quick brown fox"
LIMITS = "--kv-cache-tokens", 640, "--max-num-batched-tokens", 48, "--max-num-seqs", 8


def body_of(messages, max_tokens=8, **options):
    return {"messages": drawings.for_chat_completions(messages), "max_tokens": max_tokens} | GREEDY | options


def chat(server, messages, max_tokens=8, **options):
    """Return a chat completion, with its logprobs in the shape that `Reference` takes."""
    response = server.http.post("/v1/chat/completions", json=body_of(messages, max_tokens, **options))
    assert response.status_code == 200, response.text
    completion = response.json()
    for choice in completion["choices"]:
        entries = choice["logprobs"]["content"]
        choice["logprobs"] = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
        }
    return completion


def chat_all(server, conversations, max_tokens=8, **options):
    with ThreadPoolExecutor(len(conversations)) as pool:
        return list(pool.map(lambda messages: chat(server, messages, max_tokens, **options), conversations))


def streamed_tokens(server, messages, max_tokens, **options):
    """Yield each token of a streamed reply as it comes, with the text that came with it."""
    body = body_of(messages, max_tokens, stream=True, **options)
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                text = choice["delta"].get("content") or ""
                for entry in (choice.get("logprobs") or {}).get("content") or ():
                    yield entry["token"], text
                    text = ""


def encoded_images(server):
    """Return how many images have gone through the tower."""
    return float(re.search(r"^stagewise_images_encoded_total (.*)", server.http.get("/metrics").text, re.M)[1])


def check_cold_warm_concurrent_and_preempted(folder, reference, stages, *flags):
    with router(folder, stages, *LIMITS, *flags) as server:
        picture = noise(90, 60)
        messages = [user(QUESTION * 2, picture, QUESTION * 3)]
        cold, warm = chat(server.ready(), messages, 40), chat(server, messages, 4)
        tokens = len(reference.prompt(messages))
        assert cold["usage"]["prompt_tokens"] == tokens > 2 * 48
        assert (cached_tokens(cold), cached_tokens(warm)) == (0, (tokens - 1) // 16 * 16)
        reference.check(messages, cold)
        reference.check(messages, warm)

        other_question = [user(QUESTION * 2, picture, "a lazy dog")]
        other_place = [user(picture, QUESTION)]
        other_picture = [user(QUESTION * 2, noise(90, 60, seed=1), QUESTION * 3)]
        hits = []
        for each in other_question, other_place, other_picture:
            completion = chat(server, each, 4)
            reference.check(each, completion)
            hits.append(cached_tokens(completion))
        image_start = reference.prompt(messages).index(reference.image_token)
        assert hits[0] >= 64 and hits[1] == 0 and hits[2] <= image_start < hits[0]
        assert encoded_images(server) == 2

        conversations = [[user(noise(60 + 3 * i, 50), QUESTION, noise(30, 20 + i))] for i in range(5)]
        conversations += [[user(picture, QUESTION * 2)], [user(QUESTION * 9)]]
        for each, completion in zip(conversations, chat_all(server, conversations, 100), strict=True):
            reference.check_in_either_precision(each, completion)  # How its steps were cut varies from run to run.
        assert server.status()["preemptions"] > 0
        assert encoded_images(server) == 12
        server.wait_until_idle()
