"""The router's handle on one stage."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

import grpc

from stagewise_proto import PROTOCOL_REVISION, VERSION
from stagewise_proto.channels import CHANNEL_OPTIONS, Address
from stagewise_proto.errors import StagewiseError, gib
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageStub

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_REMINDER_SECONDS = 10
_POLL_SECONDS, _PROGRESS_SECONDS = 0.25, 3


class Stage:
    def __init__(self, rank: int, address: Address) -> None:
        self.rank, self.address = rank, address
        self.channel = grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)
        self.stub = StageStub(self.channel)
        self.state = "waiting"
        self.info = pb.StageInfo()
        self.loaded = pb.LoadReply()
        self.progress = pb.Progress()

    def __str__(self) -> str:
        return f"stage {self.rank} ({self.address})"

    @property
    def link_address(self) -> str:
        """Where the previous stage dials, which behind NAT is not where the router does."""
        return self.info.advertised_address or str(self.address)

    @property
    def activity(self) -> str:
        progress = self.progress
        if not progress.total_bytes:
            return self.state
        share = progress.done_bytes * 100 // progress.total_bytes
        return f"{progress.phase}, {gib(progress.done_bytes)} of {gib(progress.total_bytes)} ({share}%)"

    async def connect(self) -> None:
        """Wait for the stage however long it takes, since processes start in any order."""
        while True:
            try:
                await asyncio.wait_for(self.channel.channel_ready(), _REMINDER_SECONDS)
                break
            except TimeoutError:
                _log.warning("Waiting for %s. Is `stagewise stage` listening there, and the port open?", self)
        await self.refresh()
        if self.info.protocol_revision != PROTOCOL_REVISION:
            raise StagewiseError(f"{self} runs Stagewise {self.info.version}. Install {VERSION} on every host.")
        self.state = "connected"

    async def load(self, request: pb.LoadRequest) -> None:
        """Follow its progress meanwhile."""
        self.state, phase, said, said_at = "loading", "", "", 0.0
        loading = asyncio.ensure_future(self.reply(self.stub.Load(request)))
        try:
            while not (await asyncio.wait([loading], timeout=_POLL_SECONDS))[0]:
                with contextlib.suppress(StagewiseError):  # The load itself will say what went wrong.
                    self.progress = (await self.reply(self.stub.Info(pb.InfoRequest()))).progress
                progress = self.progress
                due = progress.phase != phase or time.monotonic() > said_at + _PROGRESS_SECONDS
                if due and progress.total_bytes and self.activity != said:
                    phase, said, said_at = progress.phase, self.activity, time.monotonic()
                    _log.info("%s is %s", self, said)
            self.loaded, self.state = loading.result(), "loaded"
        finally:
            loading.cancel()
            self.progress = pb.Progress()

    async def refresh(self) -> None:
        self.info = await self.reply(self.stub.Info(pb.InfoRequest()))

    async def reply(self, call: Awaitable[_T]) -> _T:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise StagewiseError(f"{self}: {error.details()}") from error

    def status(self) -> dict[str, Any]:
        loaded, progress = self.loaded, self.progress
        return {
            "rank": self.rank,
            "address": str(self.address),
            "state": self.state,
            "progress": {
                "phase": progress.phase,
                "done_bytes": progress.done_bytes,
                "total_bytes": progress.total_bytes,
            }
            if progress.total_bytes
            else None,
            "device": self.info.device.name,
            "device_description": self.info.device.description,
            "layers": [loaded.layers.start, loaded.layers.end] if loaded.HasField("layers") else None,
            "backends": dict(sorted(loaded.backends.items())),
            "kernels": loaded.kernels,
            "graphs": loaded.graphs,
            "weight_bytes": loaded.weight_bytes,
        }


async def together(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Like gather, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
