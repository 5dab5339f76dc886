"""What the engine refuses and charges for each key, on a ring that is a stand-in."""

import asyncio
import contextlib
from unittest import mock

import pytest

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import engine
from stagewise_router.engine.streams import Overloaded
from stagewise_router.keys.account import KeyAccount
from stagewise_router.keys.caller import Caller
from stagewise_router.keys.key_file import NamedKey
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.settings import RouterSettings
from support.schedulers import make_scheduler


def caller(name):
    return Caller(KeyAccount(NamedKey(name)))


@pytest.fixture
def driver():
    settings, pipeline = RouterSettings("model", max_queued_requests=12), mock.Mock(max_model_len=100)
    with mock.patch.object(engine, "Scheduler", return_value=make_scheduler()), mock.patch.object(engine, "_new_cache"):
        driver = engine.Engine(settings, pipeline, mock.Mock(epoch=1), mock.MagicMock())
    driver._record_step = lambda *_: None
    return driver


def accepted(driver, names, images=lambda: ()):
    """Let each key in turn send requests to a broken ring until it is refused, and count those that were taken."""
    driver.scheduler.interrupt()
    counts = []
    with contextlib.ExitStack() as streams:
        for name in names:
            counts.append(0)
            with pytest.raises(Overloaded):
                for _ in range(100):
                    request = Request([1], SamplingParams(1), images=images())
                    streams.enter_context(driver.generate([request], "id", caller(name)))
                    counts[-1] += 1
    return counts


def test_a_full_queue_gives_each_other_key_an_equal_share(driver):
    assert accepted(driver, ["a", "b", "", "a", "b"]) == [12, 6, 4, 0, 0]


def test_full_memory_for_images_gives_each_other_key_an_equal_share(driver, monkeypatch):
    monkeypatch.setattr(engine, "_MOST_IMAGE_BYTES", 600)
    assert accepted(driver, "aba", lambda: [mock.Mock(file=bytes(100))]) == [6, 3, 0]


def test_output_is_charged_as_it_comes_and_that_of_a_resumed_request_as_prompt(driver):
    request, sender = Request([1, 2, 3], SamplingParams(20)), caller("a")
    sibling = request.sibling(seed=1)
    request.resume(0, [4] * 5, finish_reason=None)
    sibling.resume(1, [4] * 2, finish_reason=None)

    async def one_token():
        with driver.generate([request, sibling], "id", sender) as stream:
            assert sender.account.tokens == {"prompt": 3 + 5 + 2, "output": 0}
            driver.on_event(pb.Event(result=pb.Result(epoch=1, token_ids=bytes(4), logprobs=bytes(4))))
            await stream.take()
            assert sender.account.tokens == {"prompt": 3 + 5 + 2, "output": 1}

    asyncio.run(one_token())
    assert sender.account.open_requests == 0
