"""Runs a router with its HTTP and gRPC servers, until it is told to stop or cannot start."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Sequence
from typing import NoReturn, Protocol

import uvloop

from stagewise_proto import files
from stagewise_proto.channels import Address, favour_latency
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api import router_service
from stagewise_router.api.app import create_app
from stagewise_router.api.connections.body_budget import BodyBudget
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.descriptors import fit_to_descriptors
from stagewise_router.api.connections.http_server import HttpServer, listening_url
from stagewise_router.api.connections.rpc_guard import RpcGuard
from stagewise_router.control.stop_signals import STOP_SECONDS, STOP_STEP_SECONDS, StopSignals
from stagewise_router.control.watchdog import Watchdog
from stagewise_router.placement.sizing import DoesNotFit
from stagewise_router.router import Router
from stagewise_router.settings import LISTEN_BACKLOG, RouterSettings
from stagewise_router.transport.tasks import together

_log = logging.getLogger(__name__)

# How often to look for a stage that has exited. A restart takes seconds, so looking more often would gain little.
_EXIT_POLL_SECONDS = 0.5
# Keeps a stage that exits as soon as it starts from being restarted in a tight loop.
_RESTART_PAUSE_SECONDS = 1


class StageSupplier(Protocol):
    """Tells the router where its stages are, and looks after their processes if they run on this machine."""

    def addresses(self) -> Sequence[Address]:
        """Return the stages in ring order. This may wait for them to start."""

    def spares(self) -> Sequence[Address]:
        """Return the stages that stand by to replace a lost one."""

    def describe_exit(self) -> str | None:
        """Say how a stage's process exited, or return None if none is known to have."""

    def has_failure(self) -> bool:
        """Say whether some stage's process has exited without being told to."""

    def restart_exited(self) -> None:
        """Start each stage that has exited again, if this supplier started it."""

    def fall_back(self, reason: str) -> bool:
        """Replace stages of several ranks by stages of one, and say whether this supplier could."""


def run(settings: RouterSettings, source: pb.ModelSource, stages: StageSupplier, listener: socket.socket) -> None:
    """Serve the model on `listener` until a signal stops the router. The process must exit soon after this ends."""
    favour_latency()
    limits = fit_to_descriptors(ClientLimits(), settings)
    # This comes before the event loop starts, so that Ctrl-C can interrupt a download.
    text_folder = files.text_folder(source)
    stages.addresses()
    watchdog = Watchdog()

    address = listener.getsockname()

    async def main(listener: socket.socket) -> None:
        signals = StopSignals(settings.drain_timeout, watchdog)
        while True:
            router = Router(settings, source, text_folder, await asyncio.to_thread(stages.addresses), stages.spares())
            try:
                return await _serve(router, stages, listener, limits, signals)
            except DoesNotFit as error:
                if not await asyncio.to_thread(stages.fall_back, str(error)):
                    raise
                listener = socket.create_server(address, family=listener.family, backlog=LISTEN_BACKLOG)

    # `uvloop.run` would end by waiting for every task and thread, for however long they take.
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        try:
            loop.run_until_complete(main(listener))
            watchdog.exit_status = 0
        finally:
            watchdog.exit_within(STOP_SECONDS)
            loop.run_until_complete(_cancel_other_tasks())


async def _serve(
    router: Router, stages: StageSupplier, listener: socket.socket, limits: ClientLimits, signals: StopSignals
) -> None:
    """Run the router and its servers until a signal or a failure, and then stop them in order."""
    settings = router.settings
    bodies = BodyBudget(limits)
    rpc_guard = RpcGuard(router.keyring, limits)
    rpc_server = None
    if settings.grpc_port is not None:
        rpc_server, rpc_address = await router_service.start(router, settings.grpc_port, rpc_guard, bodies)
        _log.info("gRPC at %s", rpc_address)
    http_server = HttpServer(create_app(router, bodies), listener, limits, settings.ssl_certfile, settings.ssl_keyfile)

    async def drain_on_sigterm() -> None:
        await signals.drain.wait()
        _log.info("Finishing open requests, for up to %g s. Signal again to stop now.", settings.drain_timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout):
                await router.drain()
                await together([http_server.drain(), rpc_guard.drain()])

    work = asyncio.create_task(
        _run_router(router, stages, bodies, listening_url(settings.host, listener, settings.ssl_certfile))
    )
    drained = asyncio.create_task(drain_on_sigterm())
    told_to_stop = asyncio.create_task(signals.stop.wait())
    watching_keys = asyncio.create_task(router.keyring.watch())
    tasks = [work, http_server.running, drained, told_to_stop, watching_keys]
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    watching_keys.cancel()
    work.cancel()
    await _briefly(work)
    await _briefly(router.close())
    await http_server.close(STOP_STEP_SECONDS)
    if rpc_server:
        await rpc_server.stop(STOP_STEP_SECONDS)
    if router.traces:
        await asyncio.to_thread(router.traces.close)
    for task in ended:
        task.result()  # This raises the failure, if it was one that stopped the router.


async def _briefly(step: Awaitable[object]) -> None:
    """Wait for a step of stopping, but only for a moment. Unlike a timeout, this needs no cancellation to work."""
    await asyncio.wait([asyncio.ensure_future(step)], timeout=STOP_STEP_SECONDS)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await _briefly(asyncio.gather(*tasks, return_exceptions=True))


async def _keep_stages_running(stages: StageSupplier) -> NoReturn:
    """Restart every stage that exits."""
    while True:
        description = await _wait_for_exit(stages)
        _log.log(logging.ERROR if stages.has_failure() else logging.INFO, "%s Starting it again.", description)
        await asyncio.to_thread(stages.restart_exited)  # A process may take seconds to let go of its GPU.
        await asyncio.sleep(_RESTART_PAUSE_SECONDS)


async def _wait_for_exit(stages: StageSupplier) -> str:
    """Wait until a stage has exited, and say how it did."""
    while not (description := stages.describe_exit()):  # noqa: ASYNC110 (there is no event to wait for)
        await asyncio.sleep(_EXIT_POLL_SECONDS)
    return description


async def _run_router(router: Router, stages: StageSupplier, bodies: BodyBudget, url: str) -> None:
    """Form the ring and then serve. A stage that exits is an error during start-up, and is restarted afterwards."""
    _log.info("Starting at %s", url)
    starting = asyncio.create_task(router.start())
    stage_exit = asyncio.create_task(_wait_for_exit(stages))
    try:
        await asyncio.wait([starting, stage_exit], return_when=asyncio.FIRST_COMPLETED)
        if description := stages.describe_exit():
            raise StagewiseError(description)
        starting.result()
    finally:
        starting.cancel()
        stage_exit.cancel()
    if router.takes_images:
        bodies.limits = bodies.limits.with_room_for_images()
    pipeline = router.serving().engine.pipeline
    _log.info(
        "Serving %s at %s/v1 (%s, requests of up to %d tokens, a cache of %d)",
        router.settings.model_name, url, pipeline.plan.model.dtype, pipeline.max_model_len, pipeline.cache.tokens,
    )  # fmt: skip
    await together([router.run(), _keep_stages_running(stages)])
