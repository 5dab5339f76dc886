"""A seeded simulation of the real scheduler, against a model of what every cache slot and state holds."""

import itertools
import random
from array import array
from collections import Counter, defaultdict, deque
from dataclasses import asdict, replace

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.kv.allocators import peak_pages
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.cost_model import Prices
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import DrafterKind, SchedulerLimits
from stagewise_router.scheduling.windows import NOT_FINITE
from stagewise_stage.drafting.chain import Chain
from stagewise_stage.drafting.guess_service import GuessService

PAGE, LONGEST, STOP = 4, 48, 2
FULL, WINDOW, CHUNK, RECURRENT = (getattr(pb.CacheGroup, f"KIND_{x}") for x in ("FULL", "WINDOW", "CHUNK", "RECURRENT"))
MIXES = [[FULL], [WINDOW], [WINDOW, FULL], [CHUNK, FULL], [RECURRENT, FULL], [FULL, WINDOW, CHUNK, RECURRENT]]


def next_token(history):
    """A stand-in for a model. A history is a number that depends on the salt and on every token so far."""
    return STOP if history % 41 == 0 else history % 41 % 2


def solo_run(request):
    """The tokens that the request must end with, and the history before and after each."""
    tokens, histories = list(request.tokens), [len(request.cache_salt)]
    for token in tokens:
        histories.append(hash((histories[-1], token)))
    while len(tokens) < request.prompt_tokens + request.sampling.max_tokens and tokens[-1] != STOP:
        tokens.append(next_token(histories[-1]))
        histories.append(hash((histories[-1], tokens[-1])))
    return tokens, histories


class GroupModel:
    """One group as a stage sees it: only the messages, and its own idea of who sees what."""

    def __init__(self, allocator):
        self.kind, self.span, self.pool = allocator.group.kind, allocator.group.span, allocator.pool
        self.contents = [[None] * PAGE for _ in range(self.pool.size)]

    def check_published(self, request, histories):
        """Whatever another request could find under this one's hashes must hold its true tokens, and no guess."""
        for index, page_hash in enumerate(request.kv.hashes):
            if self.pool.has(page_hash):
                (page,) = self.pool.find([page_hash])
                expected = histories[index * PAGE + 1 : (index + 1) * PAGE + 1]
                found = self.contents[page]
                is_right = found[0] == expected[-1] if self.kind == RECURRENT else found == expected
                assert is_right, "a rejected token was published"

    def run(self, table, spans, checks_reads=True):
        copies, pages = array("i", table.copies), iter(array("i", table.pages))
        for source, target in zip(copies[::2], copies[1::2], strict=True):
            assert source < 0 or self.pool.references[source], "copied from an unheld state"
            self.write(target, 0, "zero" if source < 0 else self.contents[source][0])
        for count, (start, end, histories) in zip(array("i", table.counts), spans, strict=True):
            own = [next(pages) for _ in range(count)]
            if self.kind == RECURRENT:
                assert [self.contents[page][0] for page in own] == [histories[start] if start else "zero"]
                self.write(own[0], 0, histories[end])
                continue
            first = {FULL: 0, WINDOW: max(0, start + 1 - self.span), CHUNK: start - start % (self.span or 1)}[self.kind]
            assert count == (end - 1) // PAGE - first // PAGE + 1
            assert all(self.pool.references[page] for page in own), "read an unheld page"
            for position in range(start, end):
                self.write(own[position // PAGE - first // PAGE], position % PAGE, histories[position + 1])
            seen = [slot for page in own for slot in self.contents[page]][first % PAGE :][: end - first]
            assert seen == histories[first + 1 : end + 1] or not checks_reads, "read a page that holds other tokens"

    def write(self, page, offset, content):
        assert self.pool.references[page] == 1, "wrote to a shared or unheld page"
        self.contents[page][offset] = content


class Simulation:
    def __init__(self, seed):
        self.random = generator = random.Random(seed)
        spans = {WINDOW: generator.choice([1, 6, 8, 13]), CHUNK: generator.choice([6, 8, 16])}
        self.groups = [pb.CacheGroup(kind=kind, span=spans.get(kind, 0)) for kind in MIXES[seed % len(MIXES)]]
        self.priorities = generator.choice([[0], [-1, 0, 0, 1]])
        self.key_names = generator.choice([[""], ["a", "b"], ["flood"] * 5 + ["a", "b"]])
        self.epoch = 1
        self.new_stages()
        self.scheduler = Scheduler(self.limits, self.cache, self.epoch)
        self.late = []  # The epoch and number of steps that were dropped.
        self.poisons = {}  # The position that a request cannot get past, and whether that crashes a stage.
        self.prefixes = [[generator.randrange(2) for _ in range(24)] for _ in range(3)]
        self.ring = deque()  # Steps as they were sent: stages see no later change.
        self.cancelled = set()  # The numbers of the steps that the stages were told to skip.
        self.guess_service = GuessService(None, None)  # Only to tell which windows the last stage skips.
        self.late_guesses = None  # What the last stage will send after its latest result.
        self.live = {}
        self.losses = defaultdict(list)  # For each request, its positions in flight at each loss of a stage.
        self.trips = 0  # A trip is over when every step that was in flight at its start has come back.
        self.last_step_of_trip = None
        self.waiting_since = {}  # For each running stream that is in no step, the trip in which its wait began.
        self.seen = Counter()

    def new_stages(self):
        """Another split, with empty caches of other sizes."""
        generator = self.random
        stages, tokens = generator.randint(1, 4), generator.choice([2, 3, 8, 32])
        lanes, sequences = generator.randint(1, stages), generator.randint(2, tokens)
        has_full_group = any(group.kind == FULL for group in self.groups)
        drafter = DrafterKind.DRAFT_MODEL if has_full_group and generator.random() < 0.6 else None
        self.limits = SchedulerLimits(stages, lanes, tokens, sequences, generator.choice([0, 2, 7]), drafter)
        self.prices = Prices(1, *(generator.choice([0, 0.001, 0.3]) for _ in range(4)))
        self.delay = generator.choice([0, 0, generator.uniform(0, 10), 30])
        self.most_held = [self.least_pages(group) for group in self.groups]
        pools = [least + generator.choice([0, 4, 24]) for least in self.most_held]
        hasher = PrefixHasher([b"rank %d" % self.epoch], PAGE)
        self.cache = Cache(self.groups, pools, hasher, self.limits.tokens_in_flight)
        self.models = [GroupModel(allocator) for allocator in self.cache.allocators]

    def least_pages(self, group):
        if group.span:
            return min(LONGEST // PAGE, peak_pages(group, PAGE, self.limits.tokens_in_flight))
        return 2 if group.kind == RECURRENT else LONGEST // PAGE

    def arrive(self):
        generator = self.random
        prompt = generator.choice(self.prefixes)[: generator.randint(0, 24)]
        prompt += [generator.randrange(2) for _ in range(generator.randint(1, 6))]
        sampling = SamplingParams(generator.randint(1, LONGEST - len(prompt)), stop_token_ids=frozenset([STOP]))
        sampling = replace(sampling, priority=generator.choice(self.priorities))
        request = Request(prompt, sampling, generator.choice(["", "", "salt"]))
        self.live[request] = solo_run(request)
        if generator.random() < 0.03:  # With a salt of its own, or it might find the place cached.
            request.cache_salt = f"poison {generator.random()}"
            self.live[request] = solo_run(request)
            self.poisons[request] = generator.randrange(len(self.live[request][0]) - 1 or 1), generator.random() < 0.5
        self.scheduler.add(request, generator.choice(self.key_names))

    def cancel(self):
        request = self.random.choice(list(self.live))
        del self.live[request]
        self.seen["cancelled in flight"] += bool(request.scheduling.in_flight)
        self.scheduler.cancel(request)

    def finish_step(self):
        for request, start, end, _ in self.scheduler.in_flight[0].chunks:
            position, crashes = self.poisons.get(request, (-1, False))
            if start <= position < end:
                return self.break_ring(None if crashes else self.ring[0][0].number, restarts=crashes)
        message, spans, sampled = self.ring.popleft()
        if message is self.last_step_of_trip:
            self.trips += 1
            self.last_step_of_trip = None
        assert self.scheduler.expects(message.epoch, message.number)
        step = self.scheduler.in_flight[0]
        if self.guess_service.skip_if_stale(message):
            assert step.chunks[0].request.draft.stale_steps, "the last stage skipped a window that was wanted"
            self.cancelled.add(message.number)
            sampled = []
            self.seen["skipped by the last stage"] += 1
        elif message.number in self.cancelled and self.random.random() < 0.5:  # The word has reached them in time.
            sampled = []
            self.seen["skipped"] += 1
        elif step.is_ahead and step.chunks[0].request.draft.stale_steps:
            for model, table in zip(self.models, message.tables, strict=True):
                model.run(table, spans, checks_reads=False)  # A window before it may have been skipped.
        else:
            for model, table in zip(self.models, message.tables, strict=True):
                model.run(table, spans)
            self.check_guess_requests(message)
            self.begin_chains(step, spans, sampled)
        bottleneck = self.random.uniform(1, 2) * self.prices.seconds(step.work)
        self.scheduler.observe(step, bottleneck, bottleneck * self.limits.stages + self.delay)
        if sampled and self.random.random() < 0.003:
            sampled[self.random.randrange(len(sampled))] = NOT_FINITE
        new_tokens = self.scheduler.complete(sampled)
        assert all(each.request in self.live for each in new_tokens), "a request advanced after it ended"
        for request in {each.request for each in new_tokens}:
            for model in self.models:
                model.check_published(request, self.live[request][1])
        for row, request, finish_reason in new_tokens:
            if sampled[row] == NOT_FINITE:
                del self.live[request]
                self.seen["not finite"] += 1
            elif finish_reason:
                assert list(request.tokens) == self.live.pop(request)[0]
                self.seen.update(finished=1, hits=bool(request.cached_tokens))
        self.late_guesses = None
        for request, ask in step.guess_requests.items():
            if request in self.live and any(each.request is request for each in new_tokens):
                position, guesses = len(request.tokens), self.guesses(request, ask.after_result.length)
                self.late_guesses = ask.stream, position, guesses, [0.9] * len(guesses)
                early = guesses[: self.random.randint(0, ask.before_result.length)]
                self.scheduler.receive_guesses(ask.stream, position, early, [0.9] * len(early))
        return None

    def begin_chains(self, step, spans, sampled):
        """Leave with the stage's real service what it would remember of this step."""
        samples = iter(sampled)
        for (request, _, end, count), (_, _, histories) in zip(step.chunks, spans, strict=True):
            own = list(itertools.islice(samples, count))
            if ask := step.guess_requests.get(request):
                position = end - count + 1
                while position < end and hash((histories[position], own[0])) == histories[position + 1]:
                    position, own = position + 1, own[1:]
                self.guess_service._chains[ask.stream] = Chain(ask, None, None, 0, step.number, own[0], position)

    def guesses(self, request, count):
        """What a drafter on the last stage might send: the true tokens, with one in five flipped."""
        true = self.live[request][0][len(request.tokens) :][:count]
        return [token ^ 1 if token != STOP and self.random.random() < 0.2 else token for token in true]

    def deliver_late_guesses(self):
        self.scheduler.receive_guesses(*self.late_guesses)
        self.late_guesses = None
        self.seen["late guesses"] += 1

    def check_guess_requests(self, message):
        """The drafter may write every position before a request's `end`, so it must own the pages for them."""
        for ask in message.guess_requests:
            pool, pages = self.cache.allocators[self.cache.full_group].pool, array("i", ask.pages)
            own_pages = array("i", message.tables[self.cache.full_group].counts)[ask.sequence]
            assert (own_pages + len(pages)) * PAGE >= ask.end
            assert all(pool.references[page] == 1 for page in pages), "the drafter got a shared or unheld page"

    def lose_stage(self):
        """A host fails, and sometimes again and again while its requests are being recomputed."""
        for _ in range(self.random.choice([1, 1, 1, 1, 6])):
            self.break_ring(None, restarts=self.random.random() < 0.5)
            self.schedule()
            for _ in range(self.random.randrange(6)):
                if self.ring:
                    self.apply(self.finish_step)

    def blame(self, failed_step):
        """Nothing can tell an innocent request from a poisoned one if one place in it is in flight at four losses."""
        if failed_step is None:
            positions = defaultdict(set)
            for request, start, end, _ in (chunk for step in self.scheduler.in_flight for chunk in step.chunks):
                positions[request].update(range(start, end))
            for request in positions:
                self.losses[request].append(positions[request])
                self.seen["four losses"] += len(self.losses[request]) == 4
        if guilty := self.scheduler.assign_blame(failed_step):
            losses = self.losses[guilty][-4:]
            assert guilty in self.poisons or (len(losses) == 4 and set.intersection(*losses)), "an innocent was ended"
            del self.live[guilty]
            self.seen["isolated"] += 1

    def break_ring(self, failed_step, restarts):
        for message, spans, _ in list(self.ring)[: self.random.randint(0, len(self.ring))]:
            for model, table in zip(self.models, message.tables, strict=True):
                model.run(
                    table, spans, checks_reads=message.number not in self.cancelled
                )  # Some stages got further than the router knows.
        self.late = [(message.epoch, message.number) for message, _, _ in self.ring] + self.late[:20]
        self.ring.clear()
        self.cancelled.clear()
        self.guess_service = GuessService(None, None)
        self.late_guesses = None
        self.last_step_of_trip = None
        self.blame(failed_step)
        self.scheduler.interrupt()
        self.check_pages()
        assert all(allocator.pool.available == allocator.pool.size for allocator in self.cache.allocators)
        for _ in range(self.random.randrange(3)):
            (self.cancel if self.live and self.random.random() < 0.5 else self.arrive)()
            assert not self.scheduler.schedule()
        self.epoch += 1
        if restarts:
            self.new_stages()
        self.scheduler.resume(self.epoch, self.limits, self.cache)
        self.seen["restarts" if restarts else "failed steps" if failed_step is not None else "partitions"] += 1

    def late_result(self):
        assert not self.scheduler.expects(*self.random.choice(self.late))
        self.seen["late results"] += 1

    def schedule(self):
        while step := self.scheduler.schedule():
            if self.random.random() < 0.002:  # One of its requests cannot be encoded.
                faulty = self.random.choice(step.chunks).request
                del self.live[faulty]
                self.seen["retracted"] += 1
                if not (step := self.scheduler.retract([faulty])):
                    continue
            message = wire.encode(step, self.cache)
            sent, spans, sampled = iter(array("i", message.token_ids)), [], []
            for request, start, end, samples in step.chunks:
                tokens, histories = self.live[request]
                own, known = [next(sent) for _ in range(start, end)], min(end, len(request.tokens))
                assert own[: max(0, known - start)] == tokens[start:known]
                assert samples == end - start if step.is_ahead else samples in (0, 1 + end - known)
                histories = histories[: min(start, known) + 1]
                earlier_guesses = [guess.token for guess in request.draft.guesses][: max(0, start - known)]
                for token in earlier_guesses + own:  # A wrong guess leaves wrong contents.
                    histories.append(hash((histories[-1], token)))
                spans.append((start, end, histories))
                sampled += map(next_token, histories[len(histories) - samples :])
            assert len(sampled) == len(message.sampling.rows) // 4
            assert len(message.token_ids) // 4 <= self.limits.tokens
            assert len(step.chunks) <= self.limits.sequences
            assert all(chunk.start < chunk.end for chunk in step.chunks)
            self.ring.append((message, spans, sampled))
        self.cancelled.update(self.scheduler.newly_stale)
        self.scheduler.newly_stale.clear()
        assert sum(len(message.token_ids) // 4 for message, _, _ in self.ring) <= self.limits.tokens_in_flight
        assert self.ring or not self.live, "stalled with work to do"

    def check_fairness(self):
        """A stream is in a step by the end of the trip after the one in which its wait began.

        Only a lack of pages, or a suspect that has the ring to itself, may hold it up for longer.
        """
        running = self.scheduler.running
        if self.ring and not self.last_step_of_trip:
            self.last_step_of_trip = self.ring[-1][0]
        if any(request.scheduling.lacks_pages or request.blame.suspect_until for request in running):
            self.waiting_since = {}
            return
        waiting = [request for request in running if request.scheduling.decoding and request.unscheduled_tokens > 0]
        self.waiting_since = {request: self.waiting_since.get(request, self.trips) for request in waiting}
        assert all(self.trips - since < 2 for since in self.waiting_since.values()), "a stream is starving"
        self.seen["waits"] += len(waiting)

    def check_pages(self):
        holders = {*self.live, *(chunk.request for step in self.scheduler.in_flight for chunk in step.chunks)}
        for index, allocator in enumerate(self.cache.allocators):
            pool, counts = allocator.pool, [0] * allocator.pool.size
            for held in (request.kv.holdings[index] for request in holders if request.kv.holdings):
                assert len(held.pages) <= self.most_held[index]
                for page in held.all_pages():
                    counts[page] += 1
            assert pool.references == counts  # So none is negative.
            assert sorted([*pool.free, *pool.cached]) == [page for page, count in enumerate(counts) if not count]
        assert self.scheduler.waiting + len(self.scheduler.running) == len(self.live)
        assert len(self.scheduler.running) <= self.limits.sequences
        waiting = Counter(request.scheduling.key_name for request in self.live if not request.kv.holdings)
        assert all(self.scheduler.queue.waiting_of(name) == waiting[name] for name in self.key_names)

    def apply(self, event):
        event()
        self.schedule()
        self.check_pages()
        self.check_fairness()

    def run(self, events):
        for event in range(events):
            crowd = 12 if event % 1000 < 600 else 2  # Only a quiet ring drafts.
            weights = {
                self.arrive: 2 * (len(self.live) < crowd),
                self.cancel: 0.4 * bool(self.live),
                self.finish_step: 10 * bool(self.ring),
                self.deliver_late_guesses: 10 * bool(self.late_guesses),
                self.lose_stage: 0.05,
                self.late_result: bool(self.late) / 4,
            }
            self.apply(self.random.choices(list(weights), weights.values())[0])
        for _ in range(5000):
            if self.ring:
                self.apply(self.finish_step)
        assert not self.live
        assert all(allocator.pool.available == allocator.pool.size for allocator in self.cache.allocators)
        counts = Counter(asdict(self.scheduler.draft_counts), preempted=self.scheduler.preemptions, events=events)
        return self.seen + counts + Counter(rejected=counts["drafted"] - counts["accepted"])
