"""A key's limits, on a clock that the tests set."""

import random

import pytest

from stagewise_router.keys.account import KeyAccount, OverLimit
from stagewise_router.keys.key_file import NamedKey


def retry_seconds(account, now):
    """Return 0 if a request may start."""
    try:
        account.check(now)
    except OverLimit as refusal:
        return refusal.retry_seconds
    return 0


def limited(tokens_per_minute):
    return NamedKey("a", tokens_per_minute=tokens_per_minute)


def test_the_wait_is_the_first_whole_second_at_which_a_request_is_taken():
    generator = random.Random(0)
    for _ in range(500):
        limit, now = generator.choice([1, 60, 977, 10**6]), generator.uniform(1, 10**6)
        account = KeyAccount(limited(limit))
        account.charge("prompt", generator.randint(limit + 1, 5 * limit), now)
        now += generator.uniform(0, 1e-5)
        seconds = retry_seconds(account, now)
        assert retry_seconds(account, now + seconds - 1) == 1
        assert retry_seconds(account, now + seconds) == 0


@pytest.mark.parametrize("request_tokens", [7, 500, 2500])
def test_a_greedy_client_gets_its_limit_and_no_more(request_tokens):
    account, minutes = KeyAccount(limited(1000)), 30
    for second in range(1, 60 * minutes + 1):
        while not retry_seconds(account, second):
            account.charge("output", request_tokens, second)
    # It may be ahead by a minute's tokens, and by its last request.
    assert 1000 * minutes <= account.tokens["output"] <= 1000 * (minutes + 1) + request_tokens


def test_idle_time_saves_up_no_more_than_a_minute():
    account = KeyAccount(limited(600))
    account.charge("prompt", 705, now=10**6)
    assert retry_seconds(account, 10**6) == 11


def test_a_new_limit_applies_to_what_was_used_already():
    account = KeyAccount(limited(600))
    account.charge("prompt", 900, now=1)
    account.update(limited(60), now=11)  # 100 tokens have drained at the old rate.
    assert retry_seconds(account, 11) == 800 - 60 + 1
    account.update(limited(6000), now=11)
    assert retry_seconds(account, 11) == 0


def test_tokens_used_without_a_limit_do_not_count_against_a_later_one():
    account = KeyAccount(limited(None))
    account.charge("prompt", 10**9, now=1)
    account.update(limited(60), now=2)
    assert retry_seconds(account, 2) == 0
