"""A seeded simulation of the real scheduler, against a model of what every cache slot holds."""

import random
from collections import Counter, deque

import pytest

from stagewise_router.pages import PagePool, PrefixHasher
from stagewise_router.request import Request, Sampling
from stagewise_router.scheduler import Scheduler, SchedulerLimits

PAGE = 4
STOP = 2


def make_scheduler(stages=1, lanes=None, tokens=16, sequences=16, pages=64):
    limits = SchedulerLimits(stages, lanes or stages, tokens, sequences)
    return Scheduler(limits, PagePool(pages), PrefixHasher([b"rank"] * stages, PAGE))


def next_token(tokens):
    """A stand-in for a model: every earlier token matters."""
    mixed = hash(tuple(tokens)) % 41
    return STOP if mixed == 0 else mixed % 2


def solo_run(request):
    tokens = list(request.tokens[: request.prompt_tokens])
    while len(tokens) < request.prompt_tokens + request.sampling.max_tokens and tokens[-1] != STOP:
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    def __init__(self, seed):
        self.random = generator = random.Random(seed)
        stages, tokens = generator.randint(1, 4), generator.choice([3, 8, 32])
        self.limits = SchedulerLimits(stages, generator.randint(1, stages), tokens, generator.randint(2, tokens))
        self.scheduler = Scheduler(self.limits, PagePool(generator.choice([12, 16, 40])), PrefixHasher([b"x"], PAGE))
        self.prefixes = [[generator.randrange(2) for _ in range(24)] for _ in range(3)]
        self.slots = {}  # (page, offset) -> the salt and every token up to the one stored there
        self.ring = deque()  # Steps as they were sent: stages see no later change.
        self.live = []
        self.seen = Counter()

    def arrive(self):
        generator = self.random
        prompt = generator.choice(self.prefixes)[: generator.randint(0, 24)]
        prompt += [generator.randrange(2) for _ in range(generator.randint(1, 6))]
        sampling = Sampling(generator.randint(1, 48 - len(prompt)), stop_token_ids=frozenset([STOP]))
        self.live.append(Request(prompt, sampling, generator.choice(["", "", "salt"])))
        self.scheduler.add(self.live[-1])

    def cancel(self):
        request = self.live.pop(self.random.randrange(len(self.live)))
        self.seen["cancelled in flight"] += bool(request.in_flight)
        self.scheduler.cancel(request)

    def finish_step(self):
        sampled = []
        for salt, tokens, pages, start, samples in self.ring.popleft():
            for position in range(len(tokens)):
                slot, content = (pages[position // PAGE], position % PAGE), (salt, tokens[: position + 1])
                if position >= start:
                    assert self.scheduler.pool.references[slot[0]] == 1, "wrote to a shared or unheld page"
                    self.slots[slot] = content
                assert self.slots[slot] == content, "read a page that holds other tokens"
            if samples:
                sampled.append(next_token(tokens))
        for _, request in self.scheduler.complete(sampled):
            assert request in self.live, "a request advanced after it ended"
            if request.finish_reason:
                assert list(request.tokens) == solo_run(request)
                self.live.remove(request)
                self.seen.update(finished=1, hits=bool(request.cached_tokens))

    def schedule(self):
        while step := self.scheduler.schedule():
            assert sum(chunk.end - chunk.start for chunk in step.chunks) <= self.limits.tokens
            assert len(step.chunks) <= self.limits.sequences
            assert all(chunk.start < chunk.end and chunk.request in self.live for chunk in step.chunks)
            self.ring.append(
                [
                    (r.cache_salt, tuple(r.tokens[:end]), list(r.pages), start, draws)
                    for r, start, end, draws in step.chunks
                ]
            )
            self.check_pages()
        assert len(self.ring) <= self.limits.stages + 1
        assert self.ring or not self.live, "stalled with work to do"

    def check_pages(self):
        pool = self.scheduler.pool
        holders = {*self.live, *(chunk.request for step in self.scheduler.in_flight for chunk in step.chunks)}
        held = Counter(page for request in holders for page in request.pages)
        assert min(pool.references) >= 0
        assert pool.references == [held[page] for page in range(pool.size)]
        assert sorted([*pool.free, *pool.cached, *held]) == list(range(pool.size))
        assert self.scheduler.waiting + len(self.scheduler.running) == len(self.live)

    def apply(self, event):
        event()
        self.check_pages()
        self.schedule()

    def run(self, events):
        for _ in range(events):
            options = {self.arrive: 2 * (len(self.live) < 12), self.cancel: 0.4 * bool(self.live)}
            options[self.finish_step] = 10 * bool(self.ring)
            self.apply(self.random.choices(list(options), list(options.values()))[0])
        for _ in range(5000):
            if self.ring:
                self.apply(self.finish_step)
        assert not self.live
        assert self.scheduler.pool.available == self.scheduler.pool.size
        return self.seen + Counter(preempted=self.scheduler.preemptions)


def test_simulation():
    seen = sum((Simulation(seed).run(2000) for seed in range(60)), Counter())
    assert min(seen[kind] for kind in ("finished", "hits", "preempted", "cancelled in flight")) > 300, seen


def add(scheduler, prompt, max_tokens=50):
    request = Request(prompt, Sampling(max_tokens))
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
    computed = 0
    while scheduler.running or scheduler.waiting:
        computed += sum(chunk.end - chunk.start for chunk in turn(scheduler).chunks)
    assert computed == 40 + 5 + 8
    assert [request.cached_tokens for request in burst] == [0, 40, 40, 40, 40]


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
        request = Request([first, *range(11)], Sampling(1), salt)
        PrefixHasher(fingerprints, PAGE).extend(request)
        return request.hashes[-1]

    others = [last_hash(ranks) for ranks in ((b"a", b"c"), (b"c", b"b"), (b"b", b"a"), (b"ab",))]
    assert last_hash() == last_hash()
    assert len({last_hash(), last_hash(salt="x"), last_hash(first=1), *others}) == 7
