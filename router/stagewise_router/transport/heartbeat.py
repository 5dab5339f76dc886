"""Keeps a connection to one stage open, holds the stage's lease, and notices when the stage is lost or stuck."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from typing import NoReturn

import grpc

from stagewise_proto import PROTOCOL_REVISION, VERSION
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.settings import RouterSettings
from stagewise_router.telemetry.trips import RemoteClock
from stagewise_router.transport.stage_handle import StageHandle

_log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25  # Several fit into the shortest --stage-timeout, which is also the length of the lease.
_REDIAL_SECONDS = 0.25
_REDIAL_SECONDS_AFTER_REFUSAL = 2  # A refusal seldom ends soon, and each try is a line in the stage's log.
_PROGRESS_LOG_SECONDS = 3

# These two are multiples of --stage-timeout. A healthy stage may be slow to answer while its interpreter is busy, and
# shows no sign of work while it waits for its GPU, so both get the long limit.
_LONG_LIMIT = 12
_CPU_STALL_LIMIT = 0.7  # It is under 1, so that the router hears of a stall within the timeout.

# gRPC gives INTERNAL when a heartbeat is being written just as the connection breaks. No stage answers with it.
_UNREACHABLE = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL
_MENTIONS_TLS = re.compile(r"(?i)ssl|tls|certificate|peer name")  # gRPC has no status code for a failed handshake.


class Heartbeat:
    """Watches one stage, and calls `on_change` whenever it may have gone down or come up.

    gRPC's keepalive notices a frozen or unplugged host. The answers to our own heartbeats show a step that is stuck,
    and the progress of a load.
    """

    def __init__(self, stage: StageHandle, settings: RouterSettings, on_change: Callable[[], None]) -> None:
        self._stage = stage
        self._credentials = settings.credentials
        self._timeout = settings.stage_timeout
        self._long_timeout = _LONG_LIMIT * settings.stage_timeout
        self._on_change = on_change
        self._logged_activity = ""
        self._logged_at = 0.0

    async def run(self) -> NoReturn:
        """Dial the stage again whenever the connection ends. A fresh channel has no backoff and no stale address."""
        stage = self._stage
        while True:
            async with self._credentials.aio_channel(str(stage.address), self._timeout) as channel:
                stage.use_channel(channel, self._credentials)
                try:
                    await self._introduce()
                    await self._exchange_heartbeats()
                except grpc.aio.AioRpcError as error:
                    self._record_failure(error)
                except (asyncio.InvalidStateError, TimeoutError):
                    stage.mark_lost("it does not answer")
                except Exception as error:  # Whatever it is, the watch must go on.
                    stage.mark_refusing(str(error))
                self._on_change()
                await asyncio.sleep(_REDIAL_SECONDS_AFTER_REFUSAL if stage.refusal else _REDIAL_SECONDS)

    async def _introduce(self) -> None:
        """Ask the stage who it is, since it may have restarted."""
        stage = self._stage
        info = await stage.stub.Info(pb.InfoRequest(), timeout=self._long_timeout)
        if info.protocol_revision != PROTOCOL_REVISION:
            raise StagewiseError(f"It runs Stagewise {info.version}. Install {VERSION} on every host.")
        if info.stage_id != stage.info.stage_id:
            stage.speed = 0.0
        stage.info = info
        stage.pulse = info.pulse
        stage.clock = RemoteClock()

    async def _exchange_heartbeats(self) -> NoReturn:
        stage = self._stage
        call = stage.stub.Watch()
        reading = asyncio.ensure_future(call.read())
        try:
            while True:
                asked = time.perf_counter()
                beat = pb.Beat(router_id=stage.router_id, lease_seconds=self._timeout, is_needed=stage.is_needed)
                # Unlike `wait_for`, this never swallows a cancellation that arrives together with the answer.
                async with asyncio.timeout(self._long_timeout):
                    with contextlib.suppress(asyncio.InvalidStateError):  # The call is over, and the read says why.
                        await call.write(beat)
                    pulse = await reading
                if not pulse:
                    raise TimeoutError
                stage.answered_at = time.perf_counter()
                if pulse.compiler_seconds != stage.pulse.compiler_seconds:
                    stage.progressed_at = stage.answered_at
                stage.pulse = pulse
                stage.clock.observe(asked, pulse.clock, stage.answered_at)
                self._check_for_stall(pulse.stalled_seconds)
                self._record_progress(pulse.progress)
                # The next read starts before the pause, so that the end of the call cuts the pause short.
                reading = asyncio.ensure_future(call.read())
                await asyncio.wait([reading], timeout=_HEARTBEAT_SECONDS)
        finally:
            reading.cancel()
            call.cancel()

    def _check_for_stall(self, stalled_seconds: float) -> None:
        stage = self._stage
        limit = self._long_timeout if stage.info.device.accelerator else _CPU_STALL_LIMIT * self._timeout
        is_stuck = stalled_seconds > limit
        if is_stuck and stage.is_up:
            stage.mark_stuck()
            self._on_change()
        elif not is_stuck and not stage.is_up:
            stage.mark_up()
            self._on_change()

    def _record_progress(self, progress: pb.Progress) -> None:
        """Note how far a download or load has got. Log it when its phase changes, and every few seconds between."""
        stage = self._stage
        is_due = progress.phase != stage.progress.phase or time.monotonic() > self._logged_at + _PROGRESS_LOG_SECONDS
        if progress != stage.progress:
            stage.progressed_at = time.perf_counter()
        stage.progress = progress
        if is_due and progress.total_bytes and stage.activity != self._logged_activity:
            self._logged_activity = stage.activity
            self._logged_at = time.monotonic()
            _log.info("%s %s", stage, stage.activity)

    def _record_failure(self, error: grpc.aio.AioRpcError) -> None:
        stage, details = self._stage, error.details() or ""
        if error.code() not in _UNREACHABLE:
            stage.mark_refusing(details)
        elif _MENTIONS_TLS.search(details.replace(stage.address.host, "")):  # The host's own name may contain "tls".
            stage.mark_refusing(f"TLS failed ({details}). Check the --tls flags at both ends.")
        else:
            stage.mark_lost(stage.explain_loss(details))
