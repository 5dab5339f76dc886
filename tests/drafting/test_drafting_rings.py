"""Real rings with every kind of drafter give the tokens and logprobs of plain decoding, whatever happens to them."""

import functools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from stagewise_stage.drafting.draft_model import DraftModel
from support import fixed_costs, in_process, tiny
from support.drafters import LAYERS, blurred_copy, with_prediction_layer
from support.processes import Stage, router, wait_for
from support.reference import TOLERANCE, random_prompt, token_ids
from support.slow_link import SlowLink

FLAGS = "--max-num-batched-tokens", 48, "--max-num-seqs", 8
EXACT = "--speculative-quantization", "none"
DELAY = 0.004  # Enough for several windows to be on their way.
COMMAND = sys.executable, "-P", fixed_costs.__file__
TOKENS = 60
BODIES = [
    {"prompt": random_prompt(40) + random_prompt(3 + 9 * i), "temperature": 0.9 * (i % 2), "seed": i} for i in range(4)
]


@contextmanager
def slow_ring(folder, stages, *flags):
    """Yield a router whose links into and out of the last stage are slow."""
    *others, last = [stage if isinstance(stage, str) else stage.address for stage in stages]
    with (
        SlowLink(int(last.rpartition(":")[2]), DELAY) as link,
        router(folder, [*others, link.address], *FLAGS, *flags, command=COMMAND) as server,
    ):
        yield server.ready()


def complete(server, bodies, together=True):
    with ThreadPoolExecutor(len(bodies) if together else 1) as pool:
        return list(pool.map(lambda body: server.complete(max_tokens=TOKENS, **body), bodies))


def plain(folder, stages, bodies):
    with router(folder, stages[:1], *FLAGS, "--speculative-tokens", 0) as server:
        return complete(server.ready(), bodies)


def assert_same(completions, expected):
    assert list(map(token_ids, completions)) == list(map(token_ids, expected))
    for ours, theirs in zip(completions, expected, strict=True):
        ours, theirs = (each["choices"][0]["logprobs"]["token_logprobs"] for each in (ours, theirs))
        assert ours == pytest.approx(theirs, abs=TOLERANCE)


def counts(server):
    return server.status()["speculation"]


@pytest.fixture(scope="module")
def case(tmp_path_factory, stages):
    """Return a function that gives a target, the flags for its drafter, and its plain completions of BODIES."""

    @functools.cache
    def make(family, drafter):
        home = tmp_path_factory.mktemp(family)
        if drafter == "prediction layer":
            folder, flags = with_prediction_layer(home, family, agreeing=True), EXACT
        else:
            folder = tiny.build(home / "target", family=family, num_hidden_layers=LAYERS)
            flags = "--speculative-model", blurred_copy(folder, home / "drafter"), *EXACT
        return folder, flags, plain(folder, stages, BODIES)

    return make


CASES = [
    ("llama", "draft model"),
    ("mistral", "draft model"),
    ("llama4", "draft model"),
    ("deepseek_v4", "draft model"),
    ("deepseek_v32", "prediction layer"),
    ("qwen3_5_moe", "prediction layer"),
]


@pytest.mark.parametrize(("family", "drafter"), CASES)
def test_alone_together_and_preempted(case, stages, family, drafter):
    folder, flags, expected = case(family, drafter)
    with slow_ring(folder, stages[:2], *flags, "--kv-cache-tokens", 256) as server:
        assert_same(complete(server, BODIES[:2], together=False), expected[:2])
        alone = counts(server)
        assert alone["drafter"] == drafter
        assert 20 < alone["accepted"] < alone["drafted"]
        assert server.status()["traffic"]["tokens_per_trip"] > 1.2
        assert_same(complete(server, BODIES), expected)
        assert server.status()["preemptions"]
        server.wait_until_idle()
        assert counts(server)["drafter"] == drafter


def test_windows_go_ahead_and_stale_ones_are_skipped(case, stages):
    folder, flags, expected = case("llama", "draft model")
    with slow_ring(folder, stages[:3], *flags, "--speculative-tokens", 2) as server:
        assert_same(complete(server, BODIES, together=False), expected)
        assert counts(server)["windows_ahead"] > 10
        assert 3 < counts(server)["stale_windows"] < counts(server)["windows_ahead"]
        steps = server.http.get("/status/timeline").json()["steps"]
        assert any(started == computed for step in steps for _, started, computed, _ in step["stages"])
        metrics = server.http.get("/metrics").text
        assert int(re.search(r"^stagewise_stream_trips_total (\d+)", metrics, re.MULTILINE)[1]) < 2 * TOKENS


def test_prompts_that_arrive_beside_a_drafting_stream_change_nothing(case, stages):
    folder, flags, expected = case("llama", "draft model")
    with slow_ring(folder, stages[:3], *flags, "--speculative-tokens", 2) as server, ThreadPoolExecutor(1) as pool:
        running = pool.submit(complete, server, BODIES, together=False)
        for seed in range(40):
            ahead = counts(server)["windows_ahead"]
            wait_for(lambda ahead=ahead: running.done() or counts(server)["windows_ahead"] > ahead)
            server.complete(random_prompt(60 + 3 * seed, seed), 1)
        assert_same(running.result(), expected)
        assert (counts(server)["windows_ahead"] > 10, server.status()["recoveries"]) == (True, 0)


def test_penalties_biases_and_grammars_get_drafts_too(case, stages):
    folder, flags, _ = case("llama", "draft model")
    options = [
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.3},
        {"min_p": 0.05, "logit_bias": {"7": 2}, "min_tokens": 20, "temperature": 0.8, "seed": 1},
        {"structured_outputs": {"regex": "[^q]{400}"}, "ignore_eos": False, "repetition_penalty": 1.1},
    ]
    bodies = [{"prompt": random_prompt(9)} | each for each in options]
    expected = plain(folder, stages, bodies)
    with slow_ring(folder, stages[:2], *flags) as server:
        for body, completion in zip(bodies, expected, strict=True):
            before = counts(server)["accepted"]
            assert_same(complete(server, [body]), [completion])
            assert counts(server)["accepted"] > before + 5


def test_text_that_a_grammar_forces_is_a_draft_with_no_drafter(model, stages):
    schema = {"type": "object", "properties": {"UNPREDICTABLE_KEY_0123456789": {"const": "ZYXWVUTSRQ"}}}
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    body = {"prompt": random_prompt(9), "structured_outputs": {"json": schema}, "ignore_eos": False}
    expected = plain(model, stages, [body])
    with slow_ring(model, stages[:2]) as server:
        (completion,) = complete(server, [body])
        assert_same([completion], expected)
        assert json.loads(completion["choices"][0]["text"]) == {"UNPREDICTABLE_KEY_0123456789": "ZYXWVUTSRQ"}
        assert counts(server)["accepted"] > 20


@pytest.mark.parametrize(("family", "drafter"), [CASES[0], CASES[-1]])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_stage_with_the_drafter_is_killed_and_comes_back(case, stages, family, drafter, ranks):
    folder, flags, expected = case(family, drafter)
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        last = stack.enter_context(Stage("-tp", ranks))
        server = stack.enter_context(slow_ring(folder, [stages[0], last], *flags))
        running = pool.submit(complete, server, BODIES, together=False)
        wait_for(lambda: counts(server)["accepted"])
        last.process.kill()
        last.process.wait()
        wait_for(lambda: server.status()["state"] == "recovering")
        before = counts(server)["accepted"]
        stack.enter_context(Stage("-tp", ranks, port=last.address.rpartition(":")[2]))
        assert_same(running.result(), expected)
        assert counts(server)["drafter"] == drafter
        assert counts(server)["accepted"] > before + 20


def test_a_drafter_that_fails_only_ends_drafting(case, monkeypatch):
    folder, flags, expected = case("llama", "draft model")
    passes, extend = iter(range(10)), DraftModel.extend

    def failing(self, chains):
        if next(passes, None) is None:
            raise RuntimeError("a kernel gave up")
        extend(self, chains)

    monkeypatch.setattr(DraftModel, "extend", failing)
    with in_process.stage_servers(1) as addresses, slow_ring(folder, addresses, *flags) as server:
        assert_same(complete(server, BODIES, together=False), expected)
        assert (
            server.output.count("The drafter has failed, so the ring goes on without it: RuntimeError: a kernel") == 1
        )
        assert (counts(server)["drafter"], server.status()["recoveries"]) == (None, 0)
