"""The limits on gRPC connections and calls, on a server in this process whose deadlines are short."""

import asyncio
import contextlib
import gc

import grpc
import pytest
import uvloop

from stagewise_proto.v1 import router_pb2 as pb
from stagewise_proto.v1.router_pb2_grpc import RouterServicer, RouterStub, add_RouterServicer_to_server
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.rpc_guard import RpcGuard
from stagewise_router.keys.keyring import Keyring

SHORT = 0.3  # Seconds, for the deadline under test. The others keep their real length.
# HTTP/2's greeting, and an empty SETTINGS frame.
GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
SETTINGS_ACK = bytes([0, 0, 0, 4, 1, 0, 0, 0, 0])
GOAWAY = 7


class Service(RouterServicer):
    def __init__(self):
        self.stream_ended = asyncio.Event()

    async def LookUp(self, request, context):
        return pb.Cached(prompt_tokens=len(request.text))

    async def Generate(self, request, context):
        try:
            for _ in range(request.max_tokens):
                yield pb.Generated(text="a" * 100_000)
        finally:
            self.stream_ended.set()


@contextlib.asynccontextmanager
async def serving(**limits):
    service = Service()
    service.guard = RpcGuard(Keyring(), ClientLimits(**limits))
    server = service.guard.new_server()
    add_RouterServicer_to_server(service, server)
    service.port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]  # The first keeps the window small.
    try:
        async with asyncio.timeout(30), grpc.aio.insecure_channel(f"127.0.0.1:{service.port}", options) as channel:
            yield service, channel
    finally:
        await server.stop(0)


def in_a_loop(test):
    return lambda: uvloop.run(test())


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


@in_a_loop
async def test_a_message_has_the_limit_of_a_body():
    async with serving() as (_, channel):
        look_up = RouterStub(channel).LookUp
        assert (await look_up(pb.Prompt(text="a" * 16_000_000))).prompt_tokens == 16_000_000
        code, details = await failure(look_up(pb.Prompt(text="a" * 17_000_000)))
        assert (code, "16777216" in details) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)


@in_a_loop
async def test_a_message_that_is_late_absent_or_broken_is_refused():
    async with serving(rpc_message_seconds=SHORT) as (_, channel):
        look_up = channel.stream_unary("/stagewise.v1.Router/LookUp")
        late = grpc.StatusCode.DEADLINE_EXCEEDED, "The request message took over 0.3 s to arrive."
        assert await failure(look_up()) == late
        for messages in [], [b"\xff"]:
            code, _ = await failure(look_up(iter(messages)))
            assert code == grpc.StatusCode.INVALID_ARGUMENT


@in_a_loop
async def test_an_unread_stream_is_cancelled():
    async with serving(unread_seconds=SHORT) as (service, channel):
        call = RouterStub(channel).Generate(pb.GenerateRequest(max_tokens=1000))
        await service.stream_ended.wait()
        with pytest.raises(grpc.aio.AioRpcError, match="read none of the reply"):
            async for _ in call:
                pass
        assert (await RouterStub(channel).LookUp(pb.Prompt(text="hi"))).prompt_tokens == 2


@pytest.mark.parametrize("unread_seconds", [SHORT / 3, 60])
def test_a_client_may_cancel_in_the_middle_of_a_write(caplog, unread_seconds):
    async def cancel():
        async with serving(unread_seconds=unread_seconds) as (service, channel):
            call = RouterStub(channel).Generate(pb.GenerateRequest(max_tokens=1000))
            await call.read()
            await asyncio.sleep(SHORT)
            call.cancel()
            await service.stream_ended.wait()
            await service.guard.drain()

    uvloop.run(cancel())
    gc.collect()  # A task reports an exception that nobody saw only when it is collected.
    assert caplog.text == ""


@in_a_loop
async def test_a_drain_waits_for_a_stream_that_is_being_read():
    async with serving() as (service, channel):
        call = RouterStub(channel).Generate(pb.GenerateRequest(max_tokens=200))
        await call.read()
        drain = asyncio.create_task(service.guard.drain())
        await asyncio.wait([drain], timeout=SHORT)
        assert not drain.done()
        for _ in range(199):
            assert (await call.read()).text
        await drain


@in_a_loop
async def test_a_silent_socket_is_closed():
    async with serving(header_seconds=SHORT) as (service, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        await reader.read()
        assert reader.at_eof()
        writer.close()


@in_a_loop
async def test_an_idle_connection_is_told_to_go_away():
    async with serving(idle_seconds=SHORT) as (service, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        writer.write(GREETING + SETTINGS_ACK)
        kind = None
        while kind != GOAWAY:
            header = await reader.readexactly(9)
            kind, payload = header[3], await reader.readexactly(int.from_bytes(header[:3]))
        assert b"idle" in payload
        writer.close()
