"""The router's gRPC service. Each call is documented in router.proto."""

import json
from collections.abc import AsyncIterator

import grpc
from google.protobuf import json_format, struct_pb2
from grpc_reflection.v1alpha import reflection

from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError
from stagewise_proto.group_kinds import kind_name
from stagewise_proto.v1 import router_pb2 as pb
from stagewise_proto.v1.router_pb2_grpc import RouterServicer, add_RouterServicer_to_server
from stagewise_router.api.choice import Choice, Piece
from stagewise_router.api.connections.body_budget import BodyBudget
from stagewise_router.api.connections.rpc_guard import CallContext, RpcGuard, metadata_entry, rpc_caller
from stagewise_router.api.generation import Generation
from stagewise_router.api.grpc_input import generation_from_grpc
from stagewise_router.engine.streams import request_id
from stagewise_router.keys.caller import Caller
from stagewise_router.router import Router


async def start(router: Router, port: int, guard: RpcGuard, bodies: BodyBudget) -> tuple[grpc.aio.Server, Address]:
    """Start the gRPC server, and return it with its address. It has the HTTP API's host, key and certificate."""
    settings = router.settings
    server = guard.new_server()
    address = Address(settings.host, port)
    try:
        if settings.ssl_certfile and settings.ssl_keyfile:
            key_and_certificate = settings.ssl_keyfile.read_bytes(), settings.ssl_certfile.read_bytes()
            bound_port = server.add_secure_port(str(address), grpc.ssl_server_credentials([key_and_certificate]))
        else:
            bound_port = server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise StagewiseError(f"Cannot listen on {address}: the port is in use. Choose another --grpc-port.") from error
    add_RouterServicer_to_server(_RouterService(router, bodies), server)
    name = pb.DESCRIPTOR.services_by_name["Router"].full_name
    reflection.enable_server_reflection([name, reflection.SERVICE_NAME], server)
    await server.start()
    return server, Address(settings.host, bound_port)


class _RouterService(RouterServicer):
    """Answers the gRPC calls, through the same validation and generation as the HTTP API.

    The `RpcGuard` has checked the key by then, and turns any exception into a status.
    """

    def __init__(self, router: Router, bodies: BodyBudget) -> None:
        self._router = router
        self._bodies = bodies

    async def Status(self, request: pb.StatusRequest, context: CallContext) -> struct_pb2.Struct:
        """Return the same document as GET /status."""
        return json_format.Parse(json.dumps(self._router.status()), struct_pb2.Struct())

    async def Generate(self, request: pb.GenerateRequest, context: CallContext) -> AsyncIterator[pb.Generated]:
        """Stream one reply to a prompt."""
        caller = rpc_caller(context, self._router.keyring)
        self._router.serving().engine.check_room(caller)  # Refuse the call before any time goes into its prompt.
        generation = await self._new_generation(request, caller)
        call_id = request_id(metadata_entry(context, "x-request-id"))
        with generation.engine.generate([generation.choices[0].request], call_id, caller) as stream:
            await context.send_initial_metadata((("x-request-id", call_id),))
            async for pieces in generation.pieces(stream):
                for choice, piece in pieces:
                    yield _generated_message(choice, piece)

    async def LookUp(self, request: pb.Prompt, context: CallContext) -> pb.Cached:
        """Report how much of a prompt is in the prefix cache: overall, in each cache group and on each stage."""
        caller = rpc_caller(context, self._router.keyring)
        generation = await self._new_generation(pb.GenerateRequest(prompt=request, max_tokens=1), caller)
        self._router.check_health()  # While the ring is broken, nobody knows which pages survive.
        engine = generation.engine
        cache = engine.scheduler.cache
        probe = generation.choices[0].request  # It is matched against the cache, and never run.

        def cached_tokens(groups: list[int]) -> int:
            """Count the prompt's tokens that all these cache groups hold. An empty list means every group."""
            return cache.match(probe, groups).hit * cache.page_size

        reply = pb.Cached(prompt_tokens=probe.prompt_tokens, cached_tokens=cached_tokens([]))
        for index, group in enumerate(engine.pipeline.plan.model.groups):
            reply.groups.add(group=index, kind=kind_name(group), cached_tokens=cached_tokens([index]))
        for rank, address in enumerate(engine.ring.addresses):
            groups = sorted(engine.pipeline.cache_bytes(rank))
            reply.ranks.add(rank=rank, address=address, groups=groups, cached_tokens=cached_tokens(groups))
        return reply

    async def _new_generation(self, request: pb.GenerateRequest, caller: Caller) -> Generation:
        size = request.ByteSize()
        with self._bodies.share() as share:
            await self._bodies.grow(share, size, size)
            return await generation_from_grpc(self._router, request, caller)


def _generated_message(choice: Choice, piece: Piece) -> pb.Generated:
    """Serialize a piece. The last one also carries the token counts."""
    token_ids = [token.id for token in piece.tokens]
    message = pb.Generated(text=piece.text(), reasoning=piece.text("reasoning"), token_ids=token_ids)
    if piece.finish_reason:
        message.finish_reason = piece.finish_reason
        message.prompt_tokens = choice.request.prompt_tokens
        message.cached_tokens = choice.request.cached_tokens or 0
        message.completion_tokens = choice.generated
    return message
