"""The scheduler, with no network: a seeded simulation, and its policies one by one."""

import os
from collections import Counter

import pytest

from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling import batcher
from stagewise_router.scheduling.scheduler import Scheduler
from support.schedulers import make_scheduler
from support.simulation import CHUNK, FULL, MIXES, PAGE, RECURRENT, WINDOW, Simulation

EVENTS = int(os.environ.get("SIMULATION_EVENTS", "120000"))
RUN = 2000


@pytest.mark.parametrize("mix", range(len(MIXES)))
def test_simulation(mix):
    seen = sum((Simulation(seed).run(RUN) for seed in range(mix, EVENTS // RUN, len(MIXES))), Counter())
    print(dict(seen))
    assert min(seen[kind] for kind in ("finished", "hits", "preempted", "cancelled in flight", "waits")) > 20, seen
    assert min(seen[kind] for kind in ("restarts", "partitions", "failed steps", "isolated", "late results")) > 5, seen
    assert min(seen[kind] for kind in ("four losses", "not finite", "retracted")) > 5, seen
    assert min(seen["accepted"], seen["rejected"]) > 20, seen
    assert seen["late guesses"] > 20 or FULL not in MIXES[mix], seen
    ahead = seen["windows_ahead"], seen["skipped"]
    assert seen["skipped by the last stage"] > 5 or FULL not in MIXES[mix] or RECURRENT in MIXES[mix], seen
    assert ahead == (0, 0) if RECURRENT in MIXES[mix] else min(ahead) > 5, seen


def test_the_simulation_notices_a_rejected_token_that_is_published(monkeypatch):
    record = Scheduler._record_computed

    def as_if_all_were_right(self, chunk, computed):
        record(self, chunk, min(chunk.end, len(chunk.request.tokens)))

    monkeypatch.setattr(Scheduler, "_record_computed", as_if_all_were_right)
    with pytest.raises(AssertionError, match="a rejected token was published"):
        for seed in range(0, 60, len(MIXES)):
            Simulation(seed).run(RUN)


def test_the_simulation_notices_a_stream_that_starves(monkeypatch):
    def only_the_oldest(decoding, count):
        return [request for request in decoding if not request.scheduling.in_flight][: min(count, 1)]

    monkeypatch.setattr(batcher, "_longest_waiting", only_the_oldest)
    with pytest.raises(AssertionError, match="a stream is starving"):
        for seed in range(len(MIXES)):
            Simulation(seed).run(RUN)


def add(scheduler, prompt, max_tokens=50):
    request = Request(prompt, SamplingParams(max_tokens))
    scheduler.add(request)
    return request


def turn(scheduler):
    """Fill the ring, then finish its oldest step and return it."""
    while scheduler.schedule():
        pass
    step = scheduler.in_flight[0]
    scheduler.complete([1] * len(step.chunks))
    return step


def test_the_chunks_of_one_prompt_follow_each_other_without_waiting():
    scheduler = make_scheduler(stages=3)
    add(scheduler, range(200))
    assert [step.chunks[0][1:3] for step in iter(scheduler.schedule, None)] == [(0, 16), (16, 32), (32, 48), (48, 64)]


@pytest.mark.parametrize(("stages", "lanes", "sizes"), [(3, 3, [4, 4, 4]), (2, 1, [12]), (1, 1, [12])])
def test_decodes_spread_evenly_over_the_stages_that_can_compute_at_once(stages, lanes, sizes):
    scheduler = make_scheduler(stages, lanes, pages=200)
    for i in range(12):
        add(scheduler, [i] * 5)
    for _ in range(20):
        turn(scheduler)
    scheduler.schedule()
    assert [len(step.chunks) for step in scheduler.in_flight] == sizes


def test_a_burst_computes_its_shared_prefix_once_and_holds_up_no_one_else():
    scheduler = make_scheduler(stages=2, tokens=64)
    burst = [add(scheduler, [7] * 40 + [i], max_tokens=1) for i in range(5)]
    other = add(scheduler, [9] * 8, max_tokens=1)
    scheduler.schedule()
    assert scheduler.running == [burst[0], other]
    assert drain(scheduler) == 40 + 5 + 8
    assert [request.cached_tokens for request in burst] == [0, 40, 40, 40, 40]


def test_many_choices_of_a_long_prompt_are_admitted_over_several_steps():
    scheduler = make_scheduler(tokens=4096, sequences=64, pages=5000)
    first = add(scheduler, [1] * (4096 * PAGE + 1), 1)
    drain(scheduler)
    choices = [first.sibling(seed) for seed in range(32)]
    for choice in choices:
        scheduler.add(choice)
    assert len(scheduler.schedule().chunks) == 8
    drain(scheduler)
    assert all(choice.finish_reason for choice in choices)


def test_the_newest_request_is_preempted_and_nothing_passes_it():
    scheduler = make_scheduler(pages=6)
    oldest, newest = add(scheduler, [1] * 8, 16), add(scheduler, [2] * 8, 16)
    while not scheduler.preemptions:
        turn(scheduler)
    add(scheduler, [3], 1)
    turn(scheduler)
    assert scheduler.running == [oldest]
    assert not newest.finish_reason


def test_hashes_depend_on_every_rank_the_salt_and_all_earlier_tokens():
    def last_hash(fingerprints=(b"a", b"b"), salt="", first=0):
        request = Request([first, *range(11)], SamplingParams(1), salt)
        PrefixHasher(fingerprints, PAGE).extend(request)
        return request.kv.hashes[-1]

    others = [last_hash(ranks) for ranks in ((b"a", b"c"), (b"c", b"b"), (b"b", b"a"), (b"ab",))]
    assert last_hash() == last_hash()
    assert len({last_hash(), last_hash(salt="x"), last_hash(first=1), *others}) == 7


def drain(scheduler):
    """Return the tokens computed."""
    computed = 0
    while scheduler.running or scheduler.waiting:
        computed += sum(chunk.end - chunk.start for chunk in turn(scheduler).chunks)
    return computed


@pytest.mark.parametrize("kind", [WINDOW, CHUNK])
def test_a_bounded_group_holds_no_more_as_the_context_grows_tenfold(kind):
    def most_held(length):
        scheduler = make_scheduler(stages=3, pages=2000, kinds=(kind, FULL))
        add(scheduler, range(length), max_tokens=length)
        held = []
        while scheduler.running or scheduler.waiting:
            turn(scheduler)
            held.append([allocator.pool.size - allocator.pool.available for allocator in scheduler.cache.allocators])
        return [max(column) for column in zip(*held, strict=True)]

    assert (most_held(200), most_held(2000)) == ([25, 100], [25, 1000])


def test_a_snapshot_is_taken_where_prompts_branch():
    scheduler = make_scheduler(stages=2, tokens=64, pages=400, kinds=(RECURRENT, FULL))
    burst = [add(scheduler, [7] * 42 + [i] * 9, max_tokens=1) for i in range(8)]
    drain(scheduler)
    assert [request.cached_tokens for request in burst] == [0, 0, *[40] * 6]
    next_turn = add(scheduler, [*burst[3].tokens, 1, 2, 3], max_tokens=1)
    drain(scheduler)
    assert next_turn.cached_tokens == 48


def test_long_prompts_do_not_flush_each_others_last_window():
    scheduler = make_scheduler(pages=[60, 2000], kinds=(WINDOW, FULL))
    for first in 0, 1, 2, 0:
        request = add(scheduler, [first, *range(1000)], max_tokens=20)
        drain(scheduler)
    assert request.cached_tokens == 1000


@pytest.mark.parametrize("shared", [False, True])
def test_a_waiting_request_is_not_matched_again_after_every_step(monkeypatch, shared):
    scheduler, matched, match = make_scheduler(stages=4, tokens=256, pages=300), [], Cache.match
    monkeypatch.setattr(Cache, "match", lambda self, request: matched.append(request) or match(self, request))
    add(scheduler, [1] * 800, max_tokens=100)
    waiting = add(scheduler, [1 if shared else 2] * 801, max_tokens=1)
    drain(scheduler)
    assert (matched.count(waiting), waiting.cached_tokens) == (2, 800 * shared)


def test_an_urgent_request_does_not_wait_for_the_long_prompt_of_another():
    scheduler = make_scheduler(tokens=16, pages=512)
    scheduler.add(Request(range(1600), SamplingParams(1)))
    scheduler.schedule()
    scheduler.add(urgent := Request([7] * 4, SamplingParams(1, priority=-1)))
    scheduler.complete([])
    assert scheduler.schedule().chunks[0].request is urgent
