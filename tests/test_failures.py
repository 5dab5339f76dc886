"""Nothing hangs, and one request's fault is its own."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from support import tiny
from support.processes import Stage, router, wait_for
from support.reference import random_prompt

ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("rank", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_lost_stage_ends_its_requests_and_is_named(model, reference, stages, rank, how):
    with Stage() as victim:
        ring = [*stages[:rank], victim, *stages[rank:2]]
        with router(model, ring) as server, ThreadPoolExecutor() as pool:
            name = f"stage {rank} ({victim.address})"
            client = openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="-", max_retries=0)
            whole = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
            stream = client.completions.create(model="", prompt="", stream=True, extra_body=ENDLESS)
            wait_for(lambda: server.status()["requests"]["running"] == 2)
            victim.process.send_signal(how)
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            assert name in caught.value.message
            for response in (
                whole.result(),
                server.http.get("/health"),
                server.http.post("/v1/completions", json=ENDLESS),
            ):
                assert response.status_code == 503
                assert name in response.json()["error"]["message"]
            assert [stage["state"] == "failed" for stage in server.status()["stages"]] == [i == rank for i in range(3)]
            assert "Traceback" not in server.output
    with router(model, stages[:2]) as server:
        reference.check([5], server.ready().complete([5]))


def test_stages_refuse_a_second_router_until_the_first_is_gone(model, reference, stages):
    prompt = random_prompt(50)
    with router(model, stages[:2]) as first:
        first.ready()
        with router(model, stages[:2]) as second:
            assert "serving another router" in second.refusal()
        reference.check(prompt, first.complete(prompt))
    with router(model, stages[:2]) as third:
        completion = third.ready().complete(prompt)
        reference.check(prompt, completion)
        assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_links_survive_idling(model, reference, stages):
    with router(model, stages[:2]) as server:
        server.ready()
        time.sleep(14)  # Seven pings. A server with gRPC's defaults hangs up after three.
        reference.check([5], server.complete([5]))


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
