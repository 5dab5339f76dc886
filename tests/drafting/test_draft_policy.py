"""What the scheduler sends and asks for, given a drafter's agreement and the costs. The times are made up."""

import itertools
from dataclasses import replace

import pytest

import traces
from draft_simulator import DraftingRing, Setup
from scale import CPU_GUESS_SECONDS, GPU_GUESS_SECONDS, LLAMA_70B_AWQ, LLAMA_SPLIT, RTX_4090, SMOL_1_7B, TWO_CORES
from simulator import Link
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.cost_model import CostModel, FittedPrices, Prices
from stagewise_router.scheduling.step import DrafterKind
from support.schedulers import make_scheduler

GPUS = Setup(LLAMA_70B_AWQ, RTX_4090, LLAMA_SPLIT, Link(10, 0.0002), GPU_GUESS_SECONDS)
CPUS = Setup(SMOL_1_7B, TWO_CORES, (13, 11), Link(10, 0), CPU_GUESS_SECONDS, shared_device=True)
TRACES = traces.recorded()


def speed_up(setup, replies=TRACES, ring=None):
    plain = DraftingRing(setup, draft_tokens=0).tokens_per_second(replies)
    return (ring or DraftingRing(setup)).tokens_per_second(replies) / plain


@pytest.mark.parametrize(("setup", "least", "sends_ahead"), [(GPUS, 3, True), (CPUS, 1.6, False)])
def test_simulated_drafts_pay_and_go_ahead_only_in_a_ring_with_idle_stages(setup, least, sends_ahead):
    ring = DraftingRing(setup)
    assert speed_up(setup, ring=ring) > least
    assert bool(ring.scheduler.draft_counts.windows_ahead) == sends_ahead


def test_a_drafter_that_is_never_right_or_too_slow_costs_little():
    never_right = [trace._replace(ranks=[1] * len(trace.ranks)) for trace in TRACES]
    assert speed_up(CPUS, never_right) > 0.97
    assert speed_up(replace(CPUS, pass_seconds=0.07)) > 0.9


@pytest.mark.parametrize("slow_passes", [1, 15])
def test_slow_first_passes_do_not_end_drafting(slow_passes):
    ring = DraftingRing(CPUS)
    ring.scheduler.draft_policy.time_drafter([0.2] * slow_passes)
    assert speed_up(CPUS, ring=ring) > 1.5


def drafting_scheduler(stages=3):
    return make_scheduler(stages, tokens=64, pages=400, draft_tokens=2, drafter=DrafterKind.DRAFT_MODEL)


def test_nothing_is_drafted_while_a_decode_seems_to_cost_nothing(monkeypatch):
    only_prompts_cost = Prices(step=0, token=0, context=0, pair=0, ragged=1)
    monkeypatch.setattr(CostModel, "prices", lambda _: FittedPrices(only_prompts_cost, only_prompts_cost))
    scheduler = drafting_scheduler()
    scheduler.add(request := Request([1, 2, 3] * 3, SamplingParams(5)))
    while scheduler.schedule():
        finish_oldest(scheduler)
    assert (request.finish_reason, scheduler.draft_counts.windows) == ("length", 0)


def finish_oldest(scheduler, skipped=False, token_cost=0):
    """Complete a step as a model would that counts upwards, with a drafter that knows it."""
    step = scheduler.in_flight[0]
    sampled = [token for _, _, end, samples in step.chunks for token in range(end + 1 - samples, end + 1)]
    seconds = 1 + token_cost * step.work.tokens
    scheduler.observe(step, seconds, seconds * scheduler._limits.stages)
    scheduler.complete([] if skipped else sampled)
    for request, ask in step.guess_requests.items():
        position = len(request.tokens)
        scheduler.receive_guesses(ask.stream, position, range(position, position + 30), [0.99] * 30)


def test_a_window_ahead_names_the_step_before_it_even_if_that_held_a_prompt():
    scheduler, steps = drafting_scheduler(), []
    scheduler.add(stream := Request(range(5), SamplingParams(300)))
    while not stream.finish_reason:
        if len(steps) % 7 == 6 and len(scheduler.running) == 1:
            scheduler.add(Request([len(steps)] * (5 * len(steps) % 200 + 1), SamplingParams(1)))
        steps += iter(scheduler.schedule, None)
        finish_oldest(scheduler)
    own = [step for step in steps if any(chunk.request is stream for chunk in step.chunks)]
    pairs = [(before, step) for before, step in itertools.pairwise(own) if step.is_ahead and step.guess_requests]
    assert any(before.prompt_tokens for before, _ in pairs)
    assert all(step.guess_requests[stream].previous_step == before.number for before, step in pairs)


def test_a_window_that_was_skipped_by_mistake_is_computed_again():
    scheduler, skipped = drafting_scheduler(), 0
    scheduler.add(stream := Request(range(5), SamplingParams(100)))
    while list(iter(scheduler.schedule, None)) or scheduler.in_flight:
        oldest = scheduler.in_flight[0]
        skips = oldest.is_ahead and oldest.number % 3 == 0
        skipped += skips
        finish_oldest(scheduler, skips)
    assert skipped > 3
    assert list(stream.tokens) == list(range(105))


@pytest.mark.parametrize(("streams", "asks"), [(1, True), (16, False)])
def test_a_loaded_ring_asks_its_drafter_for_nothing(streams, asks):
    scheduler, asked = drafting_scheduler(stages=1), 0
    for index in range(streams):
        scheduler.add(Request([index], SamplingParams(40)))
    while step := scheduler.schedule():
        asked += len(step.guess_requests)
        finish_oldest(scheduler, token_cost=0.3)
    assert bool(asked) == asks
