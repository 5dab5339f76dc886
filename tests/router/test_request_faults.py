"""What goes wrong with one request ends that request alone, and only a guilty one is blamed for a broken ring."""

import asyncio
import math
from array import array
from unittest import mock

import pytest

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import engine
from stagewise_router.engine.streams import GenerationFailed
from stagewise_router.keys.caller import Caller
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.windows import NOT_FINITE
from stagewise_router.settings import RouterSettings
from support.schedulers import make_scheduler


def run_until(scheduler, position):
    """Complete steps until the oldest in flight reaches past this position."""
    while True:
        list(iter(scheduler.schedule, None))
        if scheduler.in_flight[0].chunks[0].end > position:
            return
        scheduler.complete([1])


def lose_a_stage(scheduler):
    """Return the request that is blamed, if any. The new ring has an empty cache."""
    guilty = scheduler.assign_blame(None)
    scheduler.interrupt()
    fresh = long_context_scheduler()
    scheduler.resume(2, fresh._limits, fresh.cache)
    return guilty


def long_context_scheduler():
    return make_scheduler(stages=2, tokens=512, pages=5100)


@pytest.mark.parametrize(
    ("places", "is_blamed"),
    [
        ([20_002, 3000, 9000, 15_000, 6000, 12_000], False),
        ([20_002, 15_000, 12_000, 9000, 6000, 3000], False),
        ([9000, 9000, 9000, 15_000, 9000, 9000], False),
        ([9000, 9000, 9000, 9000], True),
        ([20_002, 20_002, 20_002, 20_002], True),
    ],
)
def test_a_lone_long_request_is_blamed_only_for_losses_at_one_place(places, is_blamed):
    scheduler, request = long_context_scheduler(), Request(range(20_000), SamplingParams(10))
    scheduler.add(request)
    verdicts = []
    for place in places:
        run_until(scheduler, place)
        verdicts.append(lose_a_stage(scheduler))
    assert verdicts == [None] * (len(places) - 1) + [request if is_blamed else None]


def test_a_request_that_advances_between_losses_is_not_blamed_although_its_steps_in_flight_overlap():
    scheduler = make_scheduler(stages=8, tokens=512, pages=5100)
    scheduler.add(Request(range(20_000), SamplingParams(10)))
    for loss in range(1, 7):
        run_until(scheduler, 512 * loss)
        assert scheduler.assign_blame(None) is None
        scheduler.interrupt()
        scheduler.resume(1 + loss, scheduler._limits, scheduler.cache)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_no_page_that_led_to_nan_logits_stays_in_the_prefix_cache(is_cancelled):
    scheduler = make_scheduler()
    spoiled, again = (Request(range(41), SamplingParams(5)) for _ in range(2))
    scheduler.add(spoiled)
    run_until(scheduler, 40)
    assert scheduler.cache.match(again).hit > 0  # No logits have yet been computed from these earlier chunks.
    if is_cancelled:
        scheduler.cancel(spoiled)
    scheduler.complete([NOT_FINITE])
    (pool,) = (allocator.pool for allocator in scheduler.cache.allocators)
    assert (scheduler.cache.match(again).hit, len(pool.free), scheduler.running) == (0, pool.size, [])


class Grammar:
    """Allows every token, and raises in one of its two members once it has accepted two."""

    error = ""

    def __init__(self, failing):
        self._failing, self._accepted = failing, 0

    @property
    def mask(self):
        if self._failing == "mask" and self._accepted == 2:
            raise RuntimeError("a secret")
        return b""

    def accept(self, token):
        self._accepted += 1
        if self._failing == "accept" and self._accepted == 2:
            raise RuntimeError("a secret")


async def serve(requests, nan_seed):
    """Run requests on an engine whose ring answers 7 to everything, and return each one's tokens or error."""
    steps, pipeline = asyncio.Queue(), mock.Mock(max_model_len=100)
    ring = mock.Mock(epoch=1, send=lambda step, *_: steps.put_nowait(step))
    scheduler = make_scheduler()
    with mock.patch.object(engine, "Scheduler", return_value=scheduler), mock.patch.object(engine, "_new_cache"):
        driver = engine.Engine(RouterSettings("model"), pipeline, ring, mock.MagicMock())
    driver._record_step = lambda *_: None

    async def answer():
        for number in range(100):
            step = await steps.get()
            assert step.number == number
            logprobs = [math.nan if seed == nan_seed else -1 for seed in array("Q", step.sampling.seeds)]
            ids = array("i", [7] * len(logprobs)).tobytes()
            result = pb.Result(epoch=1, number=number, token_ids=ids, logprobs=array("f", logprobs).tobytes())
            driver.on_event(pb.Event(result=result))

    async def read(request):
        tokens = []
        with driver.generate([request], "id", Caller()) as stream:
            while len(tokens) < request.sampling.max_tokens:
                tokens += [token.id for _, token in await stream.take()]
        return tokens

    answering = asyncio.create_task(answer())
    async with asyncio.timeout(20):
        outcomes = await asyncio.gather(*map(read, requests), return_exceptions=True)
    answering.cancel()
    assert not any(allocator.pool.held for allocator in scheduler.cache.allocators)
    return outcomes


@pytest.mark.parametrize("neighbours", [0, 2])
@pytest.mark.parametrize("failing", ["accept", "mask", "logits"])
def test_an_error_in_one_request_ends_only_that_one(caplog, failing, neighbours):
    faulty = Request([1, 2], SamplingParams(6, seed=99), grammar=Grammar(failing))
    others = [Request([3, 4], SamplingParams(6)) for _ in range(neighbours)]
    error, *rest = asyncio.run(serve([faulty, *others], nan_seed=99 if failing == "logits" else None))
    assert rest == [[7] * 6] * neighbours
    assert isinstance(error, GenerationFailed)
    assert ("not finite" if failing == "logits" else "Its log has the cause") in str(error)
    assert ("a secret" in caplog.text) == (failing != "logits")
