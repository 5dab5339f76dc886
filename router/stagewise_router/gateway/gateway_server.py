"""Runs a gateway until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import socket
from dataclasses import replace

import uvloop

from stagewise_proto.channels import favour_latency
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.descriptors import share_descriptors
from stagewise_router.api.connections.http_server import HttpServer, listening_url
from stagewise_router.control.stop_signals import STOP_SECONDS, STOP_STEP_SECONDS, StopSignals
from stagewise_router.control.watchdog import Watchdog
from stagewise_router.gateway.fleet import Fleet
from stagewise_router.gateway.gateway_app import GatewayApp
from stagewise_router.gateway.gateway_settings import GatewaySettings

_log = logging.getLogger(__name__)

_CLIENT_CONNECTIONS = 16384
_BUDGET_BYTES = 1 << 30  # For the bodies of all open requests, which a gateway keeps until their replies end.


def run(settings: GatewaySettings, listener: socket.socket) -> None:
    """Serve on `listener` until a signal stops the gateway. The process must exit soon after this ends."""
    favour_latency()
    watchdog = Watchdog()
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        try:
            loop.run_until_complete(_serve(settings, listener, watchdog))
            watchdog.exit_status = 0
        finally:
            watchdog.exit_within(STOP_SECONDS)


async def _serve(settings: GatewaySettings, listener: socket.socket, watchdog: Watchdog) -> None:
    signals = StopSignals(settings.drain_timeout, watchdog)
    url = listening_url(settings.host, listener, settings.ssl_certfile)
    _log.info("Starting at %s", url)
    fleet = Fleet(settings)
    await fleet.start()
    limits = _limits()
    app = GatewayApp(settings, fleet, limits)
    http_server = HttpServer(app, listener, limits, settings.ssl_certfile, settings.ssl_keyfile)
    gc.freeze()
    _log.info("Serving as a gateway at %s/v1", url)

    async def drain_on_sigterm() -> None:
        await signals.drain.wait()
        _log.info("Finishing open requests, for up to %g s. Signal again to stop now.", settings.drain_timeout)
        app.is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout):
                await http_server.drain()

    tasks = [asyncio.create_task(each) for each in (fleet.run(), drain_on_sigterm(), signals.stop.wait())]
    ended, _ = await asyncio.wait([*tasks, http_server.running], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await http_server.close(STOP_STEP_SECONDS)
    await fleet.close()
    for task in ended:
        task.result()  # This raises the failure, if it was one that stopped the gateway.


def _limits() -> ClientLimits:
    """Return limits that let through any body that a router may take. Each client needs a second connection."""
    limits = share_descriptors(ClientLimits().with_room_for_images(), http=2 * _CLIENT_CONNECTIONS, rpc=0)
    return replace(limits, http_connections=limits.http_connections // 2, budget_bytes=_BUDGET_BYTES)
