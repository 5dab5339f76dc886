"""The scheduler with images, against a model of the stages that notices any wrong or missing embedding."""

import itertools
import random
from array import array
from collections import deque

import pytest

from stagewise_proto.image_geometry import Grid
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.prompt_images import ImageRun, PromptImage, rotary_positions
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits

PAD, PAGE = 9, 16
FULL, RECURRENT = (pb.CacheGroup(kind=kind) for kind in (pb.CacheGroup.KIND_FULL, pb.CacheGroup.KIND_RECURRENT))


def request_of(*parts, salt="", max_tokens=3):
    """Make a request of lists of tokens, and of images. An image is its name and the lengths of its tiles."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        name, *tiles = part
        runs = []
        for length in tiles:
            runs.append(ImageRun(len(tokens), sum(run.length for run in runs), length))
            tokens += [PAD] * length + [1]
        images.append(PromptImage(b"", name.encode(), runs))
    return Request(tokens, SamplingParams(max_tokens), salt, images=images)


def contents(request):
    """List what truly lies at each position: a token, or one embedding of one image."""
    listed = list(request.tokens)
    for image in request.images:
        for position, first, length in image.runs:
            listed[position : position + length] = [(image.digest, first + offset) for offset in range(length)]
    return listed


class World:
    """A scheduler, with stages that write what they are sent into pages, and a tower that the test finishes."""

    def __init__(self, capacity=100, pages=64, groups=(FULL,), sequences=8):
        self.limits = SchedulerLimits(stages=2, lanes=2, tokens=24, sequences=sequences, image_tokens=capacity)
        self.cache = Cache(groups, [pages] * len(groups), PrefixHasher([], PAGE), self.limits.tokens_in_flight)
        self.scheduler = Scheduler(self.limits, self.cache)
        self.sent, self.kept, self.slots, self.encoded = deque(), {}, {}, []

    def feed(self):
        while step := self.scheduler.schedule():
            message = wire.encode(step, self.cache)
            wire.add_images(message, step, self.scheduler.images)
            self.sent.append((step, message))
        if job := self.scheduler.next_image():  # It overtakes the steps.
            self.kept = {image_id: self.kept[image_id] for image_id in job.kept_ids}
            assert sum(image.tokens for image in [job.image, *self.kept.values()]) <= self.limits.image_tokens

    def finish_image(self):
        job = self.scheduler.images.job
        self.kept[job.image_id] = job.image
        self.encoded.append(job.image.digest.decode())
        self.scheduler.images.finish_job()

    def finish_step(self):
        step, message = self.sent.popleft()
        rows = list(array("i", message.token_ids))
        for run in message.image_rows:
            digest = self.kept[run.image_id].digest
            rows[run.first_row : run.first_row + run.count] = [
                (digest, run.first_embedding + i) for i in range(run.count)
            ]
        rows, pages = iter(rows), iter(array("i", message.tables[0].pages))
        for (request, start, end, _), count in zip(step.chunks, array("i", message.tables[0].counts), strict=True):
            own = [next(pages) for _ in range(count)]
            slots = [(own[position // PAGE], position % PAGE) for position in range(end)]
            self.slots.update((slot, next(rows)) for slot in slots[start:])
            assert [self.slots[slot] for slot in slots] == contents(request)[:end]
        self.scheduler.complete([2] * sum(chunk.samples for chunk in step.chunks))

    def run(self, *requests, tower_works=True):
        for request in requests:
            self.scheduler.add(request)
        while True:
            self.feed()
            if self.sent:
                self.finish_step()
            elif self.scheduler.images.job and tower_works:
                self.finish_image()
            else:
                return requests

    def break_ring(self):
        self.scheduler.images.drop_job()
        self.scheduler.interrupt()
        self.sent.clear()
        self.kept.clear()
        self.scheduler.resume(self.scheduler.epoch + 1, self.limits, self.cache)


def test_two_images_share_no_page_and_a_repeated_one_skips_the_tower():
    world = World(capacity=120)
    asked = [("cat", [3]), ("dog", [3]), ("cat", [4])]
    requests = [world.run(request_of([5] * 20, (name, 30, 30), question * 9))[0] for name, question in asked]
    assert [request.cached_tokens for request in requests] == [0, 16, 80]
    assert world.encoded == ["cat", "dog"]


def test_an_image_is_encoded_once_wherever_it_stands_but_once_for_each_salt():
    world = World()
    world.run(*(request_of([number] * number, ("cat", 20), ("cat", 20)) for number in range(1, 5)))
    assert world.encoded == ["cat"]
    world.run(request_of(("cat", 20), salt="another tenant"))
    assert world.encoded == ["cat", "cat"]


def test_an_image_inside_a_cached_prefix_needs_no_embeddings():
    world = World(capacity=40)
    conversation = ("cat", 40), [5] * 20
    world.run(request_of(*conversation), request_of(("dog", 40)))
    world.run(request_of(*conversation, [6] * 20))
    assert world.encoded == ["cat", "dog"]


def test_a_recurrent_model_resumes_at_the_end_of_its_image():
    world = World(groups=(FULL, RECURRENT))
    world.run(request_of(("cat", 70), [3] * 40))
    (second,) = world.run(request_of(("cat", 70), [4] * 40))
    assert second.cached_tokens == 64


def test_text_passes_requests_that_wait_for_the_tower():
    world = World()
    waiting = [request_of([3] * 5, (name, 90), [4] * 60) for name in ("cat", "dog")]
    *_, text = world.run(*waiting, request_of([5] * 100), tower_works=False)
    assert text.finish_reason == "length"
    assert [request.kv.computed for request in waiting] == [5, 5]
    world.run()
    assert [request.finish_reason for request in waiting] == ["length", "length"]


def test_newer_requests_that_keep_reading_an_image_do_not_starve_an_older_one():
    world = World(capacity=100, pages=400)
    world.run(request_of(("logo", 60)))
    world.scheduler.add(request_of([3], ("logo", 60)))
    world.feed()
    older = request_of(("photo", 60))
    world.scheduler.add(older)
    for number in range(100):  # Each has the logo after another text, so the prefix cache never has it.
        if world.scheduler.waiting < 2:
            world.scheduler.add(request_of([10 + number], ("logo", 60), max_tokens=1))
        world.feed()
        if world.scheduler.images.job:
            world.finish_image()
        elif world.sent:
            world.finish_step()
    assert older.finish_reason == "length"


@pytest.mark.parametrize("images_each", [1, 4])
def test_keys_do_not_push_out_the_images_that_others_are_about_to_use(images_each):
    world = World(capacity=240, pages=400)
    names = [f"{key}{number}" for key in "abc" for number in range(images_each)]
    for name in names:
        world.scheduler.add(request_of((name, 200 if images_each == 1 else 100), max_tokens=1), key_name=name[0])
    for _ in range(1000):  # The tower takes as long as a step.
        world.feed()
        if world.scheduler.images.job:
            world.finish_image()
            world.feed()
        if world.sent:
            world.finish_step()
    assert not world.scheduler.running
    assert sorted(world.encoded) == names


@pytest.mark.parametrize("flood_has_urgent_text", [False, True])
def test_a_flood_of_images_does_not_starve_a_large_one_of_a_busy_key(flood_has_urgent_text):
    world = World(capacity=100, pages=4000, sequences=24)
    scheduler, numbers = world.scheduler, itertools.count(10)

    def keep_busy(steps):
        for _ in range(steps):
            while scheduler.queue.waiting_of("flood") < 2:
                scheduler.add(request_of((f"small {next(numbers)}", 30), max_tokens=1), "flood")
            for key, priority in [("busy", 0), ("flood", -1)][: 1 + flood_has_urgent_text]:
                if all(request.kv.holdings or request.finish_reason for request in texts[key]):
                    texts[key] = [Request([next(numbers)] * 100, SamplingParams(1, priority=priority))]
                    scheduler.add(texts[key][0], key)
            world.feed()
            if scheduler.images.job:
                world.finish_image()
                world.feed()
            world.finish_step()

    texts = {"busy": [], "flood": []}
    keep_busy(20)
    large = request_of(("large", 95), max_tokens=1)
    scheduler.add(large, "busy")
    keep_busy(80)
    assert large.finish_reason == "length"
    assert world.encoded.count("large") == 1


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_whatever_the_order_of_events(seed):
    generator = random.Random(seed)
    images = [(name, *(generator.randint(1, 20) for _ in range(generator.randint(1, 3)))) for name in "abcdef"]
    capacity = max(sum(tiles) for _, *tiles in images) + generator.choice([0, 20, 200])
    world = World(capacity, pages=generator.choice([16, 40]), groups=generator.choice([[FULL], [FULL, RECURRENT]]))
    scheduler, wanted = world.scheduler, []
    for _ in range(1500):
        event = generator.random()
        if event < 0.06:
            parts = [generator.choice([*images, [PAD] * 7, [3] * 16]) for _ in range(generator.randint(1, 3))]
            wanted.append(request_of(*parts, salt=generator.choice("xxy"), max_tokens=generator.randint(1, 40)))
            scheduler.add(wanted[-1], key_name=generator.choice("abc") if seed % 2 else "")
        elif event < 0.07 and wanted:
            scheduler.cancel(wanted.pop(generator.randrange(len(wanted))))
        elif event < 0.075:
            world.break_ring()
        elif event < 0.085:
            scheduler.images.drop_job()
        elif event < 0.25 and scheduler.images.job:
            world.finish_image()
        elif world.sent:
            world.finish_step()
        world.feed()
    world.run()
    assert {request.finish_reason for request in wanted} == {"length"}
    assert [allocator.pool.held for allocator in world.cache.allocators] == [0] * len(world.cache.allocators)


def test_rotary_positions_are_the_same_however_a_prompt_is_cut():
    images = [PromptImage(b"", b"", [ImageRun(start, 0, 6)], Grid(*grid)) for start, grid in [(1, (2, 3)), (8, (6, 1))]]
    first = [(1, 1 + row, 1 + column) for row in range(2) for column in range(3)]
    second = [(5, 5 + row, 5) for row in range(6)]
    expected = [(0, 0, 0), *first, (4, 4, 4), *second, (11, 11, 11), (12, 12, 12)]
    for start in range(len(expected)):
        for end in range(start + 1, len(expected) + 1):
            assert list(rotary_positions(images, start, end)) == [axis for axes in expected[start:end] for axis in axes]
