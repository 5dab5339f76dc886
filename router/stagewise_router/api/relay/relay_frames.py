"""The protocol between a gateway and a router. Within it, headers and kinds of frame are only ever added.

The gateway posts the client's body, after any journal, with the journal's length in `JOURNAL_HEADER`. A router that
refuses the request, or generates nothing for it, answers as it would answer a client. Otherwise it answers in frames.
"""

import struct
from enum import IntEnum
from typing import Final

JOURNAL_HEADER: Final = "x-stagewise-journal-bytes"
FRAMES_TYPE: Final = "application/vnd.stagewise.relay"
REPLICA_PATH: Final = "/replica"  # Where a router says what it serves, and whether it can.
MAX_JOURNAL_BYTES = 32 << 20  # A token takes about 40 bytes, and each of its alternatives 8 more.

_HEADER = struct.Struct("!BI")  # A frame's kind, and the length of its payload.


class FrameKind(IntEnum):
    """What a frame holds. The client must not get any HEAD or BODY until a TOKENS, NOTE or END has followed it."""

    HEAD = 1  # The status and headers for the client, as JSON.
    BODY = 2  # Some bytes for the client.
    TOKENS = 3  # More of the journal, with new tokens.
    NOTE = 4  # More of the journal, without any.
    END = 5  # The reply is complete.
    GIVE_UP = 6  # This router cannot finish the reply, for the reason given. Another may.


def frame(kind: FrameKind, payload: bytes = b"") -> bytes:
    """Return the bytes of one frame."""
    return _HEADER.pack(kind, len(payload)) + payload


class FrameReader:
    """Finds the frames in a stream of bytes, however that is cut."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, bytearray]]:
        """Return the kind and the payload of each frame that these bytes complete."""
        buffer = self._buffer
        buffer += data
        frames = []
        start = 0
        while len(buffer) >= start + _HEADER.size:
            kind, length = _HEADER.unpack_from(buffer, start)
            end = start + _HEADER.size + length
            if end > len(buffer):
                break
            frames.append((kind, buffer[end - length : end]))
            start = end
        del buffer[:start]
        return frames
