"""What a large request costs the router: the work is bounded, done once, and kept off the event loop.

These tests count work and note where it runs. `benchmarks/isolation.py` times it.
"""

import asyncio
import contextlib
import functools
import gc
import json
import random
import threading
import tracemalloc
from types import SimpleNamespace

import httpx
import llguidance
import pydantic
import pytest
from fastapi import APIRouter, FastAPI
from transformers import AutoTokenizer

from stagewise_proto.v1 import router_pb2
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api import generation_routes, grpc_input, intake, json_limits, prompts, serializers
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.choice import Piece, PieceCollector
from stagewise_router.api.json_blocks import json_fragments, next_block
from stagewise_router.api.schemas import ChatBody, CompletionBody, DetokenizeBody
from stagewise_router.engine import wire
from stagewise_router.engine.streams import TokenStream
from stagewise_router.keys.caller import Caller
from stagewise_router.keys.keyring import Keyring
from stagewise_router.kv import hashes
from stagewise_router.requests.request import Request, ScoredToken
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.settings import RouterSettings
from stagewise_router.text.chat.parse_state import ReplyEvent
from stagewise_router.text.detokenizer import Detokenizer
from stagewise_router.text.model_text import ModelText
from stagewise_router.text.stop_strings import StopStrings
from support.schedulers import make_scheduler
from support.simulation import PAGE
from support.tiny import VOCAB

CONTEXT = 40_000
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "狐", "<eot>", "naïve", "12345", "\n"]


def prose(words):
    return " ".join(random.Random(0).choices(WORDS, k=words))


def load_text(model, **settings):
    return ModelText(RouterSettings("tiny", **settings), pb.ModelSource(name=str(model)))


@pytest.fixture(scope="module")
def text(model):
    return load_text(model)


class InstantEngine:
    """Stands for the engine. It scores every prompt and answers it with one token, at once."""

    def __init__(self):
        self.scheduler = make_scheduler(tokens=256, sequences=64, pages=4096)
        plan = SimpleNamespace(model=SimpleNamespace(vocab_size=VOCAB))
        self.pipeline = SimpleNamespace(max_model_len=CONTEXT, plan=plan)
        self.max_model_len = CONTEXT

    def check_room(self, caller):
        pass

    def finish(self, request, outcome):
        pass

    @contextlib.contextmanager
    def generate(self, requests, request_id, caller):
        stream = TokenStream(request_id)
        for request in requests:
            for position, token in enumerate(request.tokens[1:]):
                request.record_score(position, ScoredToken(token, -1.0, 1, [(5, -0.5)] * 20))
            stream.put(request, wire.Token(5, -0.5, [], "length"))
        yield stream


def make_router(text):
    serving = SimpleNamespace(engine=InstantEngine(), text=text)
    return SimpleNamespace(settings=RouterSettings("tiny"), serving=lambda: serving, keyring=Keyring())


@pytest.fixture
def router(text):
    return make_router(text)


@pytest.fixture
def complete(router, monkeypatch):
    """A coroutine function that posts a body to /v1/completions, in this process."""

    @contextlib.asynccontextmanager
    async def receive_body(request, extra_bytes=0):
        yield await request.body()

    monkeypatch.setattr(intake, "receive_body", receive_body)
    app, routes = FastAPI(), APIRouter()
    generation_routes.add_generation_routes(routes, intake.Intake(router, is_strict=False))
    app.include_router(routes)

    async def complete(**body):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://router") as client:
            return await client.post("/v1/completions", json=body)

    return complete


def spy(monkeypatch, owner, name):
    """Return a list that gets the thread and the arguments of each call of a function."""
    calls, original = [], getattr(owner, name)

    def noted(*arguments, **options):
        calls.append((threading.current_thread(), arguments))
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, noted)
    return calls


def generation(router, **body):
    generation, _ = intake.Intake(router, is_strict=False).new_generation(
        CompletionBody.parse(json.dumps(body).encode())
    )
    return generation


def random_json(generator, depth=0):
    """Return a value whose strings are full of JSON's own punctuation, and the number of its items."""

    def string():
        return "".join(generator.choices('\\"[{,}]:a\n狐', k=generator.randrange(8)))

    kind = generator.randrange(4 if depth < 4 else 2)
    if kind < 2:
        return (string(), 1) if kind else (generator.choice([1, -2.5, None, True]), 0)
    children = [random_json(generator, depth + 1) for _ in range(generator.randrange(5))]
    items = 1 + sum(count for _, count in children)
    if kind == 2:
        return [value for value, _ in children], items
    return {f"{index}{string()}": value for index, (value, _) in enumerate(children)}, items + len(children)


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1000])
def test_items_are_counted_exactly_wherever_the_slices_fall(monkeypatch, slice_bytes):
    monkeypatch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
    generator = random.Random(slice_bytes)
    for _ in range(200):
        value, items = random_json(generator)
        tally = json_limits.JsonTally()
        tally.add(json.dumps(value, ensure_ascii=False).encode())
        assert tally.items == items


@pytest.mark.parametrize("field", ["metadata", "guided_json", "chat_template_kwargs"])
def test_a_free_form_object_is_not_copied_by_validation(field):
    given = {"type": "object"}
    body = ChatBody.model_validate({"messages": [{"role": "user", "content": "Hello"}], field: given})
    assert getattr(body, field) is given


def test_a_million_strings_are_refused_before_any_is_built():
    data = json.dumps({"tokens": [str(1000 + i % 9000) for i in range(1_000_000)]}).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="limit of 200000"):
            DetokenizeBody.parse(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(data) / 2


def test_an_agents_history_is_within_the_limits():
    result = json.dumps([{"line": i, "tags": ["a", "b"]} for i in range(50)])  # Its punctuation is only text.
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"path": "a"})}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": result}]
    fields = {f"field{i}": {"type": "string", "description": "A field."} for i in range(20)}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}] * 500
    data = json.dumps({"messages": turn * 4000, "tools": tools}).encode()
    assert len(data) > 8_000_000
    assert len(ChatBody.parse(data).messages) == 8000


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (DetokenizeBody, {"tokens": ["1"] * 1000}),
        (ChatBody, {"messages": [1] * 1000}),
        (ChatBody, {"messages": [{"role": "assistant", "tool_calls": [1] * 1000}]}),
        (CompletionBody, {"prompt": "a", "guided_choice": [1] * 1000}),
    ],
)
def test_a_list_of_wrong_items_makes_only_one_error(schema, body):
    with pytest.raises(pydantic.ValidationError) as caught:
        schema.model_validate(body)
    assert caught.value.error_count() == 1


@pytest.mark.parametrize("words", [300_000, 2_000_000])
@pytest.mark.parametrize("schema", [CompletionBody, ChatBody])
def test_tokenizing_stops_soon_after_the_context(text, monkeypatch, schema, words):
    content = "the quick " * (words // 2)
    body = (
        schema(prompt=content) if schema is CompletionBody else schema(messages=[{"role": "user", "content": content}])
    )
    characters_that_fit = CONTEXT * 1000 / len(text.tokenizer.encode(content[:1000]))
    calls = spy(monkeypatch, text.tokenizer, "encode")
    with pytest.raises(ApiError, match="maximum context length"):
        prompts.prepare(body, text, CONTEXT)
    assert sum(len(arguments[0]) for _, arguments in calls) < 2 * characters_that_fit < len(content)


def test_a_prompt_that_just_fits_gets_the_ids_of_one_whole_encode(text, model, monkeypatch):
    content = " quick" * 30_000 + prose(3000)
    expected = AutoTokenizer.from_pretrained(model).encode(content)
    calls = spy(monkeypatch, text.tokenizer, "encode")
    prepared = prompts.prepare(CompletionBody(prompt=content, max_tokens=1), text, len(expected) + 1)
    assert len(calls) > 1, "the text is long enough to be counted in slices first"
    assert list(prepared.prompts[0]) == expected


def test_a_small_prompt_does_not_wait_for_large_ones(text, complete, monkeypatch):
    release, encode = threading.Event(), text.tokenizer.encode
    started = threading.Semaphore(0)

    def stuck_if_large(content, *arguments, **options):
        if len(content) > 1000:
            started.release()
            assert release.wait(20)
        return encode(content, *arguments, **options)

    async def scenario():
        bodies = [{"prompt": "a" * 2000, "user": "u" * size} for size in [100_000] * 32 + [2_000_000] * 8]
        large = [asyncio.create_task(complete(**body, max_tokens=1)) for body in bodies]
        try:
            for _ in range(3):
                assert await asyncio.to_thread(started.acquire, timeout=20)
            assert (await asyncio.wait_for(complete(prompt="hi"), 10)).status_code == 200
            assert not started.acquire(blocking=False), "no more than three large ones are tokenized at a time"
        finally:
            release.set()
        assert {response.status_code for response in await asyncio.gather(*large)} == {200}

    monkeypatch.setattr(text.tokenizer, "encode", stuck_if_large)
    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_no_parsing_hashing_or_formatting_of_a_long_prompt_runs_on_the_loop(complete, monkeypatch, stream):
    watched = [(json_limits.JsonTally, "add"), (hashes, "_sha256"), (serializers.Serializer, "_token_name")]
    calls = [spy(monkeypatch, *each) for each in watched]
    response = asyncio.run(complete(prompt=prose(300), echo=True, logprobs=20, stream=stream))
    assert response.status_code == 200
    for each in calls:
        assert each
        assert threading.current_thread() not in {thread for thread, _ in each}


def test_a_grpc_prompt_is_measured_before_it_is_copied(router, monkeypatch):
    calls = spy(monkeypatch, intake.Intake, "parse")
    request = router_pb2.GenerateRequest(prompt=router_pb2.Prompt(token_ids=[5] * CONTEXT))
    with pytest.raises(ApiError, match="maximum context length"):
        asyncio.run(grpc_input.generation_from_grpc(router, request, Caller()))
    assert not calls


def test_the_choices_of_a_prompt_score_it_once(router):
    scheduler = router.serving().engine.scheduler
    for choice in generation(router, prompt=[[5] * 100, [6] * 50], n=32, prompt_logprobs=1, max_tokens=1).choices:
        scheduler.add(choice.request)
    scored = 0
    while step := scheduler.schedule():
        scored += len(wire.encode(step, scheduler.cache).sampling.scored_rows) // 4
        scheduler.complete([7] * len(step.chunks))
    assert not scheduler.waiting
    assert scored == 99 + 49


def test_the_choices_of_a_prompt_hash_it_once_for_each_cache(router, monkeypatch):
    pages, calls = 100, spy(monkeypatch, hashes, "_sha256")
    prompt = list(range(3, 3 + PAGE)) * pages
    requests = [choice.request for choice in generation(router, prompt=prompt, n=128).choices]
    cache = router.serving().engine.scheduler.cache
    for request in requests:
        cache.match(request)
    assert pages <= len(calls) < 2 * pages

    before = list(requests[-1].kv.hashes)
    cache.hasher = hashes.PrefixHasher([b"a stage that has restarted"], PAGE)
    calls.clear()
    for request in requests:
        cache.adopt(request)
        cache.match(request)
    assert pages <= len(calls) < 2 * pages
    alone = Request(prompt, SamplingParams(1), requests[0].cache_salt)
    cache.match(alone)
    assert requests[-1].kv.hashes == alone.kv.hashes != before


def test_the_first_grammar_finds_the_vocabulary_ready(model, monkeypatch):
    router = make_router(load_text(model))
    calls = spy(monkeypatch, llguidance, "LLTokenizer")  # Making one holds the GIL for a second or more.
    constrained = generation(router, prompt="a", guided_regex="b+", n=2)
    asyncio.run(constrained.compile_grammar())
    assert len({id(choice.request.grammar) for choice in constrained.choices}) == 2
    assert not calls


def test_the_servers_seed_decides_the_seeds_of_unseeded_requests(model):
    def seeds(seed):
        router = make_router(load_text(model, seed=seed))
        return [generation(router, prompt="a").choices[0].request.sampling.seed for _ in range(2)]

    first, second = seeds(0)
    assert first != second
    assert seeds(0) == [first, second] != seeds(None)


def test_a_whole_reply_keeps_no_object_for_each_token():
    collector, tokens = PieceCollector(keep_tokens=True), 2000
    gc.collect()
    before = len(gc.get_objects())
    for i in range(tokens):
        collector.add(Piece([ReplyEvent("content", "a")], [wire.Token(i, -0.5, [(i + 1, -0.25)], None)], [i], None))
    assert len(gc.get_objects()) - before < tokens / 10
    whole = collector.joined()
    assert whole.text() == "a" * tokens
    assert [(each.id, each.alternatives) for each in whole.tokens] == [(i, [(i + 1, -0.25)]) for i in range(tokens)]


def test_a_reader_that_has_fallen_behind_lets_others_run():
    async def scenario():
        stream, turns = TokenStream("a"), []
        for token in range(1000):
            stream.put(None, token)
        asyncio.get_running_loop().call_soon(turns.append, "another task")
        first = await stream.take()
        assert turns
        assert 0 < len(first) < 200
        while len(first) < 1000:
            first += await stream.take()
        assert [token for _, token in first] == list(range(1000))

    asyncio.run(scenario())


def test_json_in_blocks_is_the_json_of_the_whole():
    def reply(array):
        choices = array({"text": '狐"', "logprobs": {"a": array(range(50_000)), "none": array([])}} for _ in range(3))
        return {"id": "a", "choices": choices, "usage": {}}

    blocks = list(iter(functools.partial(next_block, json_fragments(reply(lambda items: (x for x in items)))), b""))
    assert len(blocks) > 2
    assert json.loads(b"".join(blocks)) == reply(list)


def test_many_tokens_are_decoded_in_slices_to_their_whole_text(text, monkeypatch):
    generator, decode = random.Random(0), text.tokenizer.decode
    calls = spy(monkeypatch, text.tokenizer, "decode")
    for tokens in generator.choices(range(VOCAB), k=50_000), text.tokenizer.encode("🦊狐" * 7000), []:
        assert Detokenizer(text.tokenizer.decode).decode_rest(tokens) == decode(tokens)
    assert max(len(arguments[0]) for _, arguments in calls) < 15_000


def test_long_stop_strings_cost_no_more_as_text_is_held_back():
    class Counted(str):
        comparisons = 0

        def startswith(self, prefix):
            Counted.comparisons += 1
            return super().startswith(prefix)

    stop_strings = StopStrings([Counted("a" * 1000 + "b"), Counted("a" + "c" * 1000)])
    assert "".join(stop_strings.push("a") for _ in range(1000)) == ""
    assert Counted.comparisons < 5000
