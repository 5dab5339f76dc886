"""The way from this stage to the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from stagewise_proto.channels import DEFAULT_TIMEOUT, Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageStub


class LinkError(StagewiseError):
    """The fault lies with the next stage or the way there."""


def probe(request: pb.ProbeRequest, credentials: Credentials) -> pb.StageInfo:
    with credentials.channel(str(Address.parse(request.address)), DEFAULT_TIMEOUT) as channel:
        try:
            info: pb.StageInfo = StageStub(channel).Info(
                pb.InfoRequest(), timeout=DEFAULT_TIMEOUT, metadata=credentials.metadata
            )
        except grpc.RpcError as error:
            remedy = "Open that port, check the TLS flags, or start the next stage with --advertise HOST:PORT."
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                remedy = error.details() or ""
            raise LinkError(f"It cannot reach the next stage at {request.address}. {remedy}") from error
    return info


@contextmanager
def sending(
    request: pb.OpenRequest, credentials: Credentials, frames: Iterator[pb.Frame], closed: Callable[[LinkError], None]
) -> Iterator[None]:
    """A thread of gRPC's takes the frames."""
    timeout = request.timeout_seconds if 1 <= request.timeout_seconds <= 3600 else DEFAULT_TIMEOUT
    with credentials.channel(str(Address.parse(request.next_address)), timeout) as channel:
        call = StageStub(channel).Forward.future(frames, metadata=credentials.metadata)
        call.add_done_callback(lambda call: closed(LinkError(call.details() or "the link closed")))
        yield
