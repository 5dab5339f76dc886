"""Cuts a step's activations into frames and joins them again.

The bytes are those of the Frame message. Going round protobuf for its one large field saves two copies at each end.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb

# Python gRPC moves messages of this size more than twice as fast as ones of many MiB.
FRAME_BYTES = 512 << 10
FORWARD = "/stagewise.v1.Stage/Forward"
_DATA_TAG = pb.Frame.DATA_FIELD_NUMBER << 3 | 2


class Frame(NamedTuple):
    step: pb.Step
    data: bytes | memoryview
    begins_step: bool


def _data_header(size: int) -> bytes:
    header = [_DATA_TAG]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def split(step: pb.Step, tensors: Iterable[memoryview]) -> Iterator[bytes]:
    """The first frame carries data too, so that a decode step is a single message."""
    lead = pb.Frame(step=step).SerializeToString()
    for piece in (data[at : at + FRAME_BYTES] for data in tensors for at in range(0, len(data), FRAME_BYTES)):
        yield b"".join((lead, _data_header(len(piece)), piece))
        lead = b""
    if lead:
        yield lead


def parse(message: bytes) -> Frame:
    header = _data_header(FRAME_BYTES)
    if len(message) == len(header) + FRAME_BYTES and message.startswith(header):
        return Frame(pb.Step(), memoryview(message)[len(header) :], False)
    frame = pb.Frame.FromString(message)
    return Frame(frame.step, frame.data, frame.HasField("step"))


def join(first: Frame, rest: Iterator[Frame], into: memoryview) -> None:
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
        if frame is None or frame.begins_step:
            raise StagewiseError(f"step {first.step.number} ended after {filled} of {len(into)} activation bytes")
        data = frame.data
    raise StagewiseError(f"step {first.step.number} has more than the {len(into)} activation bytes that it declares")
