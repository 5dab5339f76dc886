"""The limits on what a client may hold of the router, and for how long. docs/limits.md states them for users."""

from dataclasses import dataclass, replace
from typing import Self

# A model that sees takes bodies of this many times the usual size, which holds ten photos from a phone in base64.
_GROWTH_FOR_IMAGES = 3


@dataclass(frozen=True)
class ClientLimits:
    """The sizes and deadlines that apply to the HTTP and gRPC APIs. Only tests use other values than these."""

    # A minute outlasts the outages that a mobile link recovers from.
    header_seconds: float = 60  # For a TLS handshake, and for a request's line and headers.
    body_lag_seconds: float = 60  # How far a body may fall behind `body_bytes_per_second`.
    unread_seconds: float = 60  # How long a client may take none of a reply that is waiting for it.
    # Longer than clients keep an idle connection, so that none sends a request just as we close it.
    idle_seconds: float = 75
    rpc_message_seconds: float = 300  # For a whole gRPC request. The largest takes that long at 450 kbit/s.

    header_bytes: int = 64 << 10  # Twice what nginx lets through by default.
    body_bytes: int = 16 << 20  # A million tokens of history are about 5 MB of JSON.
    body_bytes_per_second: int = 4 << 10  # Slower than a dial-up modem.

    budget_bytes: int = 96 << 20  # For all bodies together. It must be at least twice `body_bytes`.
    small_body_bytes: int = 64 << 10  # A body up to this size needs no share of the budget.
    crowded_lag_seconds: float = 5  # Replaces `body_lag_seconds` while other bodies wait for the budget.
    budget_wait_seconds: float = 60
    budget_waiters: int = 256  # Each holds a few hundred kB in its connection's buffers.

    http_connections: int = 4096
    rpc_connections: int = 1024

    def with_room_for_images(self) -> Self:
        """Return the limits of a server whose model takes images."""
        body_bytes, budget_bytes = _GROWTH_FOR_IMAGES * self.body_bytes, _GROWTH_FOR_IMAGES * self.budget_bytes
        return replace(self, body_bytes=body_bytes, budget_bytes=budget_bytes)
