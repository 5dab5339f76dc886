"""Cuts a step's activations into frames and joins them again."""

from collections.abc import Iterable, Iterator

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb

# Python gRPC moves messages of this size more than twice as fast as ones of many MiB.
FRAME_BYTES = 512 << 10


def split(step: pb.Step, tensors: Iterable[memoryview]) -> Iterator[pb.Frame]:
    """The first frame carries data too, so that a decode step is a single message."""
    pieces = (bytes(data[at : at + FRAME_BYTES]) for data in tensors for at in range(0, len(data), FRAME_BYTES))
    yield pb.Frame(step=step, data=next(pieces, b""))
    for piece in pieces:
        yield pb.Frame(data=piece)


def join(first: pb.Frame, rest: Iterator[pb.Frame], into: memoryview) -> None:
    """Fill `into` from `first` and as much of `rest` as belongs to its step."""
    data, filled = first.data, 0
    while filled + len(data) <= len(into):
        if len(data) > FRAME_BYTES or (into and not data):
            raise StagewiseError(f"step {first.step.number} has a frame without 1 to {FRAME_BYTES} bytes")
        into[filled : filled + len(data)] = data
        filled += len(data)
        if filled == len(into):
            return
        frame = next(rest, None)
        if frame is None or frame.HasField("step"):
            raise StagewiseError(f"step {first.step.number} ended after {filled} of {len(into)} activation bytes")
        data = frame.data
    raise StagewiseError(f"step {first.step.number} has more than the {len(into)} activation bytes that it declares")
