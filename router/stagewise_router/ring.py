"""The streams of one epoch: steps into the first stage, results out of the last."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import grpc

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.stages import Stage, together


class RingBroken(StagewiseError):
    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(f"{stage} {reason}")
        self.stage = stage


class Ring:
    def __init__(self, stages: Sequence[Stage], epoch: int) -> None:
        self.epoch = epoch
        self._stages = stages
        self._calls: dict[Stage, Any] = {}
        self._outbox: asyncio.Queue[pb.Step] = asyncio.Queue()

    async def open(self) -> None:
        """From the last stage back, so that every link finds its receiver ready."""
        next_address = ""
        for stage in reversed(self._stages):
            request = pb.OpenRequest(epoch=self.epoch, next_address=next_address, load_id=stage.loaded.load_id)
            self._calls[stage] = stage.stub.Open(request)
            await stage.reply(self._calls[stage].read())
            stage.state, next_address = "serving", stage.link_address

    def send(self, step: pb.Step) -> None:
        self._outbox.put_nowait(step)

    async def run(self, on_result: Callable[[pb.Result], None]) -> None:
        """Carry steps and results until something breaks, then raise RingBroken."""
        try:
            await together([self._write(), *(self._read(stage, on_result) for stage in self._stages)])
        finally:
            for call in self._calls.values():
                call.cancel()

    async def _write(self) -> NoReturn:
        first = self._stages[0]
        call = first.stub.Forward()
        try:
            while True:
                await call.write(pb.Frame(step=await self._outbox.get()))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise RingBroken(first, f"takes no more steps: {await call.details()}") from error
        finally:
            call.cancel()

    async def _read(self, stage: Stage, on_result: Callable[[pb.Result], None]) -> NoReturn:
        try:
            while event := await self._calls[stage].read():
                on_result(event.result)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.ABORTED:
                lost = self._stages[stage.rank + 1]
                raise RingBroken(lost, f"is lost to the stage before it: {error.details()}") from error
            verb = "is lost" if error.code() is grpc.StatusCode.UNAVAILABLE else "failed"
            raise RingBroken(stage, f"{verb}: {error.details()}") from error
        raise RingBroken(stage, "left the ring")
