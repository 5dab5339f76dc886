"""Applies the API key and the limits on clients to every call of the router's gRPC server, reflection included."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stagewise_proto.channels import SERVER_OPTIONS
from stagewise_router.api.access import check_key
from stagewise_router.api.api_errors import ApiError, translate
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.keys.caller import Caller
from stagewise_router.keys.keyring import Keyring

CallContext = grpc.aio.ServicerContext[Any, Any]

_MAX_ERROR_CHARACTERS = 2000  # An error travels in gRPC's trailing metadata, whose size clients limit.
_DRAIN_POLL_SECONDS = 0.05
_GRPC_CODE_OF_HTTP_STATUS = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def metadata_entry(context: CallContext, name: str) -> str:
    """Return an entry of the call's metadata, or an empty string if it has none of that name."""
    for key, value in context.invocation_metadata() or ():
        if key == name:
            return str(value)
    return ""


def rpc_caller(context: CallContext, keyring: Keyring) -> Caller:
    """Return the sender of a call, or raise a 401."""
    authorization, traceparent = metadata_entry(context, "authorization"), metadata_entry(context, "traceparent")
    return check_key(keyring, authorization, traceparent=traceparent)


class RpcGuard(grpc.aio.ServerInterceptor):
    """Runs each call: it checks the key, times every read and write, and turns exceptions into gRPC statuses."""

    def __init__(self, keyring: Keyring, limits: ClientLimits) -> None:
        self._keyring = keyring
        self._limits = limits
        self._replying: set[object] = set()  # One entry for each call that owes its client a reply.

    def new_server(self) -> grpc.aio.Server:
        """Return a server that this guards, with the limits that gRPC enforces by itself."""
        limits = self._limits
        options = dict(SERVER_OPTIONS) | {
            "grpc.max_receive_message_length": limits.body_bytes,
            "grpc.max_allowed_incoming_connections": limits.rpc_connections,
            "grpc.server_handshake_timeout_ms": round(1000 * limits.header_seconds),
            "grpc.max_connection_idle_ms": round(1000 * limits.idle_seconds),
        }
        return grpc.aio.server(interceptors=[self], options=list(options.items()))

    async def drain(self) -> None:
        """Wait until the calls that are being answered now have ended."""
        owed = set(self._replying)
        while owed & self._replying:  # noqa: ASYNC110 (it happens once, so polling is simpler than an event)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        """Wrap the call's handler in a streaming one, which starts before the request has been read."""
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        run = functools.partial(self._run, handler)
        return grpc.stream_stream_rpc_method_handler(run, handler.request_deserializer, handler.response_serializer)

    async def _run(self, handler: Any, _requests: object, context: CallContext) -> None:
        call = object()
        try:
            rpc_caller(context, self._keyring)
            if handler.request_streaming:  # Only reflection does this. Its callers keep it open, so no drain waits.
                await self._send(handler.stream_stream(self._requests(context), context), context)
                return
            request = await self._read(context)
            if request is grpc.aio.EOF:
                raise ApiError("The call has no request message. Send one.")
            self._replying.add(call)
            await self._send((handler.unary_stream or handler.unary_unary)(request, context), context)
        except grpc.aio.InternalError:  # A write failed, because the client has gone.
            pass
        except Exception as error:
            failure = translate(error)
            context.set_code(_GRPC_CODE_OF_HTTP_STATUS.get(failure.status, grpc.StatusCode.INTERNAL))
            context.set_details(str(failure)[:_MAX_ERROR_CHARACTERS])
            if seconds := failure.headers.get("Retry-After"):
                context.set_trailing_metadata((("retry-after", seconds),))
        finally:
            self._replying.discard(call)

    async def _requests(self, context: CallContext) -> AsyncIterator[Any]:
        while (request := await self._read(context)) is not grpc.aio.EOF:
            yield request

    async def _read(self, context: CallContext) -> Any:
        """Wait for a message. gRPC does not tell how much of it has arrived, so the deadline is for all of it."""
        seconds = self._limits.rpc_message_seconds
        try:
            async with asyncio.timeout(seconds):
                return await context.read()
        except TimeoutError as error:
            raise ApiError(f"The request message took over {seconds:g} s to arrive.", 408) from error
        except DecodeError as error:
            raise ApiError(f"The request message is not valid: {error}.") from error

    async def _send(self, answer: Any, context: CallContext) -> None:
        """Send what a handler returns or yields. Closing its generator cancels the request behind it."""
        if inspect.isawaitable(answer):
            await context.write(await answer)
            return
        seconds = self._limits.unread_seconds
        async with contextlib.aclosing(answer) as replies:
            async for reply in replies:
                write = asyncio.ensure_future(context.write(reply))
                try:
                    async with asyncio.timeout(seconds):
                        await asyncio.shield(write)
                except TimeoutError as error:
                    await replies.aclose()
                    await write  # A gRPC server can neither take a write back, nor send a status ahead of it.
                    raise ApiError(f"The client read none of the reply for {seconds:g} s.", 408) from error
