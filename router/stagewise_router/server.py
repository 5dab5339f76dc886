"""Runs a router behind HTTP until it is told to stop or cannot start."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator, Sequence

import uvicorn
import uvloop

from stagewise_proto.channels import Address, favour_latency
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


def run(settings: RouterSettings, source: pb.ModelSource, stages: Sequence[Address], listener: socket.socket) -> None:
    favour_latency()
    uvloop.run(_serve(settings, source, stages, listener))


async def _serve(
    settings: RouterSettings, source: pb.ModelSource, stages: Sequence[Address], listener: socket.socket
) -> None:
    url = f"http://{Address(settings.host, listener.getsockname()[1])}"
    router = Router(settings, source, stages)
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
    work = asyncio.create_task(_work(router, url))
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await work
    finally:
        await router.close()
        server.should_exit = True
        await http


async def _work(router: Router, url: str) -> None:
    _log.info("Starting at %s", url)
    engine = await router.start()
    pipeline = engine.pipeline
    _log.info(
        "Serving %s at %s/v1 (%s, requests of up to %d tokens, a cache of %d)",
        router.settings.model_name, url, pipeline.dtype, pipeline.max_model_len, pipeline.pages * pipeline.page_size,
    )  # fmt: skip
    await engine.run()
    await asyncio.Event().wait()  # The ring is broken. Stay up, so that /health can say where.
