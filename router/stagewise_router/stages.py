"""The router's handle on one stage."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

import grpc

from stagewise_proto import PROTOCOL_REVISION, VERSION
from stagewise_proto.channels import CHANNEL_OPTIONS, Address
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageStub

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_REMINDER_SECONDS = 10


class Stage:
    def __init__(self, rank: int, address: Address) -> None:
        self.rank, self.address = rank, address
        self.channel = grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)
        self.stub = StageStub(self.channel)
        self.state = "waiting"
        self.info = pb.StageInfo()
        self.loaded = pb.LoadReply()

    def __str__(self) -> str:
        return f"stage {self.rank} ({self.address})"

    @property
    def link_address(self) -> str:
        """Where the previous stage dials, which behind NAT is not where the router does."""
        return self.info.advertised_address or str(self.address)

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

    async def refresh(self) -> None:
        self.info = await self.reply(self.stub.Info(pb.InfoRequest()))

    async def reply(self, call: Awaitable[_T]) -> _T:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise StagewiseError(f"{self}: {error.details()}") from error

    def status(self) -> dict[str, Any]:
        loaded = self.loaded
        return {
            "rank": self.rank,
            "address": str(self.address),
            "state": self.state,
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
