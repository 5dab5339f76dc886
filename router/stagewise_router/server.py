"""Runs a router behind HTTP until it is told to stop or cannot start."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import Protocol

import uvicorn
import uvloop

from stagewise_proto import files
from stagewise_proto.channels import Address, favour_latency
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api.app import create_app
from stagewise_router.router import Router
from stagewise_router.settings import RouterSettings

_log = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: open requests must be told before the server waits for them."""
        yield


class Stages(Protocol):
    def addresses(self) -> Sequence[Address]: ...

    def obituary(self) -> str | None:
        """How a stage ended, if one has and we can know."""


def run(settings: RouterSettings, source: pb.ModelSource, stages: Stages, listener: socket.socket) -> None:
    favour_latency()
    text_folder = files.text_folder(source)  # Before the loop, where Ctrl-C still interrupts a download.
    addresses = stages.addresses()

    async def main() -> None:
        await _serve(Router(settings, source, text_folder, addresses), stages, listener)

    uvloop.run(main())


async def _serve(router: Router, stages: Stages, listener: socket.socket) -> None:
    url = f"http://{Address(router.settings.host, listener.getsockname()[1])}"
    config = uvicorn.Config(
        create_app(router),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, or they race our close.
        timeout_graceful_shutdown=2,
    )
    server = _HttpServer(config)
    http = asyncio.create_task(server.serve([listener]))
    work = asyncio.create_task(_work(router, stages, url))
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await work
    finally:
        await router.close()
        server.should_exit = True
        await http


async def _death(stages: Stages) -> str:
    while not (obituary := stages.obituary()):  # noqa: ASYNC110 (there is no event to wait for)
        await asyncio.sleep(0.5)
    return obituary


async def _work(router: Router, stages: Stages, url: str) -> None:
    _log.info("Starting at %s", url)
    starting, death = asyncio.create_task(router.start()), asyncio.create_task(_death(stages))
    try:
        await asyncio.wait([starting, death], return_when=asyncio.FIRST_COMPLETED)
        if obituary := stages.obituary():
            raise StagewiseError(obituary)
        engine = starting.result()
    finally:
        starting.cancel()
        death.cancel()
    pipeline = engine.pipeline
    _log.info(
        "Serving %s at %s/v1 (%s, requests of up to %d tokens, a cache of %d)",
        router.settings.model_name, url, pipeline.dtype, pipeline.max_model_len, pipeline.cache_tokens,
    )  # fmt: skip
    await engine.run()
    _log.error("%s", await _death(stages))
    await asyncio.Event().wait()  # The ring is broken. Stay up, so that /health can say where.
