"""One key's flood does not starve another: the real scheduler, with time counted in steps."""

import itertools
import random
from collections import Counter

import pytest

from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from support.schedulers import make_scheduler
from support.simulation import PAGE


class Clients:
    """Sends prompts that share no prefix, and runs steps."""

    def __init__(self, **limits):
        self.scheduler = make_scheduler(**limits)
        self.tokens = Counter()  # Computed for each key.
        self._first_tokens = itertools.count(10)

    def send(self, key, prompt=4, output=20, priority=0):
        request = Request([next(self._first_tokens)] * prompt, SamplingParams(output, priority=priority))
        self.scheduler.add(request, key)
        return request

    def keep_waiting(self, key, count, **request):
        while self.scheduler.queue.waiting_of(key) < count:
            self.send(key, **request)

    def step(self, count=1):
        for _ in range(count):
            while self.scheduler.schedule():
                pass
            chunks = self.scheduler.in_flight[0].chunks
            for request, start, end, _ in chunks:
                self.tokens[request.scheduling.key_name] += end - start
            self.scheduler.complete([1] * len(chunks))

    def steps_until(self, condition, each_step=lambda: None, most=600):
        for steps in range(most):
            if condition():
                return steps
            each_step()
            self.step()
        return most

    def running(self):
        return Counter(request.scheduling.key_name for request in self.scheduler.running)


FLOODS = {
    "long replies in every slot": (dict(sequences=8, pages=4000), dict(output=1000)),
    "urgent long replies": (dict(sequences=8, pages=4000), dict(output=1000, priority=-(10**9))),
    "long prompts": (dict(pages=4000), dict(prompt=2000, output=1)),
    "urgent long prompts": (dict(pages=4000), dict(prompt=2000, output=1, priority=-1)),
    "requests that fill the cache": (dict(pages=100), dict(prompt=48, output=300)),
    "short requests": (dict(sequences=2), dict(output=2, priority=-1)),
}


def steps_beside_flood(flood, stages, key):
    limits, request = FLOODS[flood]
    clients = Clients(stages=stages, **limits)
    clients.keep_waiting("flood", 400, **request)
    clients.step(30)
    modest = clients.send(key, prompt=24, output=5)
    return clients.steps_until(lambda: modest.finish_reason, lambda: clients.keep_waiting("flood", 400, **request))


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_modest_request_is_served_at_once_beside_a_flood(flood, stages):
    # By itself it needs 2 trips for its prompt and 4 for the rest. A trip has at most stages + 1 steps.
    assert steps_beside_flood(flood, stages, "modest") <= 2 * 6 * (stages + 1)
    assert steps_beside_flood(flood, stages, "flood") > 300, "under the flood's own key, it must wait"


def test_slots_are_divided_equally_and_then_stay_where_they_are():
    clients = Clients(stages=2, sequences=12, pages=4000)
    expected = [{"a": 12}, {"a": 6, "b": 6}, {"a": 4, "b": 4, "c": 4}]
    for key, shares in zip("abc", expected, strict=True):
        clients.keep_waiting(key, 30, output=500)
        clients.step(40)
        assert clients.running() == shares
    assert clients.scheduler.preemptions == 6 + 4


def test_a_key_leaves_the_slots_that_it_does_not_need_to_others():
    clients = Clients(sequences=8, pages=4000)
    clients.keep_waiting("flood", 30, output=500)
    clients.send("modest", output=500)
    clients.step(20)
    assert clients.running() == {"flood": 7, "modest": 1}


def test_keys_take_turns_at_a_single_slot():
    clients = Clients(sequences=1)
    requests = [clients.send(key, output=2, priority=-(key == "a")) for key in "aaaabbc"]
    order = {}
    clients.steps_until(
        lambda: all(request.finish_reason for request in requests),
        lambda: order.update(dict.fromkeys(clients.scheduler.running)),
    )
    assert "".join(request.scheduling.key_name for request in order) == "abcabaa"
    assert not clients.scheduler.preemptions


def test_a_key_keeps_its_turn_when_its_clients_give_up_waiting():
    clients = Clients(sequences=1)
    for _ in range(40):
        for key in "a", "b", "impatient":
            clients.keep_waiting(key, 3)
        abandoned = clients.send("impatient")
        clients.step(10)
        clients.scheduler.cancel(abandoned)
        clients.step(2)
    assert len(clients.tokens) == 3
    assert min(clients.tokens.values()) > 0.6 * max(clients.tokens.values()), clients.tokens


def test_priority_still_orders_the_requests_of_one_key():
    clients = Clients(sequences=2)
    clients.keep_waiting("other", 10, output=30)
    usual, urgent = clients.send("own"), clients.send("own", priority=-1)
    clients.step()
    assert urgent in clients.scheduler.running
    assert usual not in clients.scheduler.running


def test_a_key_with_many_streams_still_gets_its_turn_at_prompts():
    clients = Clients(pages=4000)
    for _ in range(5):
        clients.send("busy", output=1000)
    clients.keep_waiting("flood", 20, prompt=400, output=1)
    clients.step(10)
    late = clients.send("busy", prompt=110, output=1)
    # Every other step gives it the 11 tokens that the streams leave.
    assert clients.steps_until(lambda: late.finish_reason) <= 2 * 10 + 1


def test_a_huge_prompt_gets_its_turn_without_pushing_out_small_requests():
    clients = Clients(pages=100)
    clients.keep_waiting("small", 30, output=12)
    clients.step(10)
    huge = clients.send("huge", prompt=95 * PAGE, output=1)

    def while_it_waits():
        assert clients.scheduler.preemptions <= 1, "it may take one slot, and no pages"
        clients.keep_waiting("small", 30, output=12)

    assert clients.steps_until(lambda: huge.kv.holdings, while_it_waits) < 20


def test_a_flood_that_waits_for_pages_leaves_the_free_ones_to_a_key_with_fewer_tokens():
    clients = Clients(pages=1000, tokens=256)
    clients.keep_waiting("flood", 5, prompt=600 * PAGE, output=500)
    clients.step(20)
    clients.keep_waiting("modest", 10, output=100)
    clients.step(20)
    assert clients.running() == {"flood": 1, "modest": 10}


def test_a_slot_is_not_taken_again_and_again_for_a_request_that_lacks_pages():
    clients = Clients(pages=1000, tokens=256, sequences=8)
    clients.send("large", prompt=600 * PAGE, output=500)
    clients.keep_waiting("small", 20, output=100)
    clients.step(20)
    clients.send("large", prompt=600 * PAGE, output=500)
    clients.step(40)
    assert clients.running() == {"large": 1, "small": 6}
    assert clients.scheduler.preemptions == 1


def test_a_request_that_needs_the_whole_cache_is_not_preempted_by_every_older_one_of_a_flood():
    clients = Clients(pages=20)
    clients.keep_waiting("flood", 50, output=70)
    clients.step(5)
    modest = clients.send("modest", output=70)
    assert clients.steps_until(lambda: modest.finish_reason) < 3 * 70


def test_a_request_never_waits_for_a_prefix_that_another_key_is_computing():
    clients = Clients(pages=4000)
    leader, other = (Request([7] * 160, SamplingParams(1)) for _ in range(2))
    clients.scheduler.add(leader, "flood")
    clients.step()
    clients.scheduler.add(other, "modest")
    hold_up_leader = lambda: clients.keep_waiting("flood", 3, prompt=100, output=1, priority=-1)  # noqa: E731
    assert clients.steps_until(lambda: other.finish_reason, hold_up_leader) <= 2 * 10
    assert not leader.finish_reason


@pytest.mark.parametrize("seed", range(6))
def test_keys_that_all_have_a_queue_get_about_equal_work(seed):
    generator = random.Random(seed)
    clients = Clients(
        stages=generator.randint(1, 3), sequences=generator.randint(1, 12), pages=generator.choice([30, 300])
    )
    for _ in range(2500):
        for key, depth, priority in ("flood", 60, -5), ("steady", 6, 0), ("meek", 6, 5):
            size = dict(prompt=generator.randint(1, 30), output=generator.randint(1, 20))
            clients.keep_waiting(key, depth if clients.scheduler.in_flight else 1, priority=priority, **size)
        clients.step()
    assert len(clients.tokens) == 3
    assert min(clients.tokens.values()) > 0.6 * max(clients.tokens.values()), clients.tokens
