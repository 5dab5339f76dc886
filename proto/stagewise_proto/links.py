"""Dials a stage, says why that failed, and times the way there. Stages and `stagewise doctor` both do."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from stagewise_proto.channels import DEFAULT_TIMEOUT, Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_proto.framing import FRAME_BYTES
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageStub

_PINGS, _BURST_SECONDS, _BURST_PATIENCE = 5, 0.5, 60
# gRPC tells these apart only in its text.
_CAUSES = (
    ("connection refused", "the port is closed. Start a stage there with --listen 0.0.0.0:PORT, or correct the port"),
    ("resol(?:v|ut)|dns", "the name does not resolve. Correct it, or use the IP address"),
    ("ssl|tls|certificate|peer name", "TLS failed. Check the --tls flags at both ends"),
    (
        "socket closed|reset by peer|http/1",
        "the other end hung up. Check the port, and that both ends or neither use TLS",
    ),
    ("", "nothing answers. Check that the host is up, and that no firewall or missing route is in the way"),
)


class LinkError(StagewiseError):
    """The fault lies with the stage that was dialled, or the way there."""


def _cause(address: Address, error: grpc.RpcError) -> str:
    details = error.details() or ""
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return details[:1].lower() + details[1:].rstrip(".")
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return "what answers is not a stage of this version. Check the port, and install one version everywhere"
    return next(cause for pattern, cause in _CAUSES if re.search(pattern, details.replace(str(address), ""), re.I))


class Dialled:
    def __init__(self, stub: StageStub, credentials: Credentials) -> None:
        self._stub, self._metadata = stub, credentials.metadata
        self.info: pb.StageInfo = stub.Info(pb.InfoRequest(), timeout=DEFAULT_TIMEOUT, metadata=self._metadata)

    def measure(self) -> pb.Link:
        sent = 0

        def seconds(frames: Iterator[pb.Frame]) -> float:
            started = time.perf_counter()
            self._stub.Discard(frames, timeout=_BURST_PATIENCE, metadata=self._metadata)
            return time.perf_counter() - started

        def burst() -> Iterator[pb.Frame]:
            nonlocal sent
            frame, end = pb.Frame(data=bytes(FRAME_BYTES)), time.perf_counter() + _BURST_SECONDS
            while not sent or time.perf_counter() < end:
                sent += FRAME_BYTES
                yield frame

        round_trip = min(seconds(iter(())) for _ in range(_PINGS))
        took = seconds(burst())
        return pb.Link(stage_id=self.info.stage_id, round_trip_seconds=round_trip, bytes_per_second=sent / took)

    def measure_onward(self, address: str) -> pb.Link:
        """From the dialled stage to another."""
        try:
            request = pb.ProbeRequest(address=address)
            link: pb.Link = self._stub.MeasureLink(request, timeout=2 * _BURST_PATIENCE, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.ABORTED:
                raise LinkError(error.details()) from error
            raise
        return link


@contextmanager
def dial(address: Address, credentials: Credentials) -> Iterator[Dialled]:
    with credentials.channel(str(address), DEFAULT_TIMEOUT) as channel:
        try:
            yield Dialled(StageStub(channel), credentials)
        except grpc.RpcError as error:
            raise LinkError(f"{_cause(address, error)}.") from error
