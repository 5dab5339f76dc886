"""The engine ends only the requests whose images cannot be had. Its ring is a mock, which the tests break."""

import asyncio
from dataclasses import replace
from unittest import mock

import grpc
import pytest

from stagewise_router.engine import engine
from stagewise_router.engine.streams import GenerationFailed, Overloaded, Unavailable
from stagewise_router.keys.caller import Caller
from stagewise_router.requests.prompt_images import ImageRun, PromptImage
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.step import SchedulerLimits
from stagewise_router.settings import RouterSettings
from support.schedulers import make_scheduler

LIMITS = SchedulerLimits(stages=1, lanes=1, tokens=16, sequences=8, image_tokens=100)


def request_with(*files):
    images = [PromptImage(file, file, [ImageRun(4 * index, 0, 4)]) for index, file in enumerate(files)]
    return Request([9] * 4 * len(files) + [3], SamplingParams(5), images=images)


def new_ring(code=grpc.StatusCode.UNAVAILABLE):
    """Return a ring on which every image fails with this status, and from which no step returns."""
    error = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), "Socket closed")
    return mock.Mock(epoch=1, encode_image=mock.AsyncMock(side_effect=error))


def new_engine(ring):
    pipeline = mock.Mock(max_model_len=100, **{"plan.limits": LIMITS})
    with mock.patch.object(engine, "_new_cache", return_value=make_scheduler().cache):
        return engine.Engine(RouterSettings("model"), pipeline, ring, mock.MagicMock())


def open_requests(driver):
    return len(driver.scheduler.running) + driver.scheduler.waiting


@pytest.mark.parametrize(
    ("code", "is_blamed"), [(grpc.StatusCode.UNAVAILABLE, True), (grpc.StatusCode.FAILED_PRECONDITION, False)]
)
def test_an_image_is_blamed_for_three_losses_of_the_first_stage_but_not_of_another(code, is_blamed):
    async def run():
        driver = new_engine(new_ring(code))
        with (
            driver.generate([request_with(b"cat")], "a", Caller()) as stream,
            driver.generate([request_with()], "b", Caller()),
        ):
            for _ in range(3):
                assert open_requests(driver) == 2
                await asyncio.sleep(0)  # The job runs until it has failed.
                driver.ring.encode_image.assert_awaited_once()
                driver.pause("a stage is lost", 0)
                driver.resume(driver.pipeline, new_ring(code))
            assert open_requests(driver) == (1 if is_blamed else 2)
            if is_blamed:
                with pytest.raises(GenerationFailed, match="lost 3 times while it encoded"):
                    await stream.take()

    asyncio.run(run())


def test_a_new_ring_without_a_tower_ends_only_the_requests_with_images():
    async def run():
        driver, text = new_engine(new_ring()), request_with()
        blind = mock.Mock(max_model_len=100, **{"plan.limits": replace(LIMITS, image_tokens=0), "plan.tower": None})
        with driver.generate([request_with(b"cat")], "a", Caller()) as stream, driver.generate([text], "b", Caller()):
            driver.pause("a stage is lost", 0)
            driver.resume(blind, new_ring())
            assert (driver.scheduler.running, driver.scheduler.waiting) == ([text], 0)
            with pytest.raises(Unavailable, match="cannot run the vision tower"):
                await stream.take()
        with (
            pytest.raises(Unavailable, match="cannot run the vision"),
            driver.generate([request_with(b"dog")], "c", Caller()),
        ):
            pass

    asyncio.run(run())


def test_the_files_of_open_requests_are_limited_and_choices_share_theirs(monkeypatch):
    monkeypatch.setattr(engine, "_MOST_IMAGE_BYTES", 6)

    async def run():
        driver, first = new_engine(new_ring()), request_with(b"cat", b"dog")
        with (
            driver.generate([first, first.sibling(1)], "a", Caller()),
            driver.generate([request_with()], "b", Caller()),
        ):
            with (
                pytest.raises(Overloaded, match="images of open"),
                driver.generate([request_with(b"x")], "c", Caller()),
            ):
                pass
            assert open_requests(driver) == 3
        with driver.generate([request_with(b"x")], "d", Caller()):
            assert open_requests(driver) == 1

    asyncio.run(run())
