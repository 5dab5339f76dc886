"""Drafts save trips round the ring, and change no token."""

import random
from array import array

import pytest

from stagewise_router.requests.drafter import Guess
from stagewise_router.requests.look_up import LookUp, _look_up
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from support import in_process, tiny
from support.reference import Reference, random_prompt, token_ids
from support.schedulers import make_scheduler


class Oracle:
    """Knows the answer, but gets every fifth position wrong."""

    def __init__(self, texts):
        self.texts, self.asked = texts, 0

    def guess(self, tokens, count):
        self.asked += 1
        (text,) = (each for each in self.texts if each[: len(tokens)] == list(tokens))
        return [Guess(token ^ (at % 5 == 0), 0.9) for at, token in enumerate(text)][len(tokens) :][:count]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "llama4", "gpt_oss", "qwen3_next", "deepseek_v4"])
def test_right_and_wrong_drafts_match_transformers(tmp_path, family, device):
    folder, prompts = tiny.build(tmp_path, family=family, num_hidden_layers=4), [random_prompt(27), random_prompt(3)]
    plain = in_process.generate(folder, [0, 2, 4], prompts, 50, device=device)
    oracle = Oracle([prompt + token_ids(each) for prompt, each in zip(prompts, plain, strict=True)])
    drafted, reference = in_process.generate(folder, [0, 2, 4], prompts, 50, oracle, device=device), Reference(folder)
    assert list(map(token_ids, drafted)) == list(map(token_ids, plain))
    for prompt, completion in zip(prompts, drafted, strict=True):
        reference.check(prompt, completion)
    assert 15 < oracle.asked < 30


def test_the_look_up_finds_the_latest_use_of_the_longest_ending():
    generator = random.Random(0)
    for _ in range(2000):  # These values also match across the boundaries of tokens.
        tokens = generator.choices([0, 1, 256, 65536], k=generator.randint(1, 60))
        places = (
            end for n in (6, 3, 2) for end in range(len(tokens) - 1, n - 1, -1) if tokens[end - n : end] == tokens[-n:]
        )
        assert _look_up(array("i", tokens)) == next(places, 0)


def test_drafting_stops_when_guesses_miss_and_resumes_when_they_hit():
    generator, drafter, tokens = random.Random(0), LookUp(), array("i")

    def drafts_among_the_last_20(text):
        made = [tokens.append(token) or bool(drafter.guess(tokens, 4)) for token in text]
        return sum(made[-20:])

    passage = generator.sample(range(100, 999), 60)
    misleading = [token for other in range(1000, 1060) for token in (1, 2, other, -other)]
    assert [drafts_among_the_last_20(text) for text in (passage, passage, misleading, passage)] == [0, 20, 0, 20]


@pytest.mark.parametrize(
    ("streams", "token_cost", "drafts"), [(1, 0.01, True), (1, 1, False), (8, 0.001, True), (9, 0.001, False)]
)
def test_a_busy_ring_or_dear_tokens_get_no_drafts(streams, token_cost, drafts):
    scheduler = make_scheduler(tokens=256, pages=1000, draft_tokens=8)
    for index in range(streams):
        scheduler.add(Request([index, *range(100, 120), *[7] * 4], SamplingParams(100)))
    while step := scheduler.schedule():
        seconds = 0.1 + token_cost * step.work.tokens
        scheduler.observe(step, seconds, seconds)
        scheduler.complete([7] * sum(chunk.samples for chunk in step.chunks))
    counts = scheduler.draft_counts
    assert counts.accepted == counts.drafted
    assert counts.drafted > 60 * streams if drafts else counts.drafted < 20
