"""Addresses, and the gRPC options that both ends of a connection must agree on."""

import ipaddress
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from stagewise_proto.errors import StagewiseError

DEFAULT_TIMEOUT = 5.0

_SHARED = (
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
)


def _keepalive(timeout: float) -> tuple[tuple[str, int], ...]:
    """gRPC's own threads answer pings, so a busy peer passes and a frozen or unplugged one fails within `timeout`."""
    every, wait = int(150 * timeout), int(700 * timeout)
    return ("grpc.keepalive_time_ms", every), ("grpc.keepalive_timeout_ms", wait), ("grpc.http2.ping_timeout_ms", wait)


def channel_options(timeout: float) -> tuple[tuple[str, int], ...]:
    return (
        *_SHARED,
        *_keepalive(timeout),
        ("grpc.min_reconnect_backoff_ms", int(700 * timeout)),  # In fact the limit on connecting.
        ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits an old one's backoff.
        ("grpc.enable_http_proxy", 0),  # A proxy set for downloads must not carry activations.
        ("grpc.enable_retries", 0),
    )


SERVER_OPTIONS = (
    *_SHARED,
    *_keepalive(60),  # Only to clear away dead calls. Noticing is the caller's business.
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),  # Or two stages silently share a port.
)


def favour_latency() -> None:
    """Stop one busy Python thread from holding up gRPC's for the default 5 ms at each hand-off."""
    sys.setswitchinterval(0.0002)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise StagewiseError(f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:50051.")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(entries: Iterable[str]) -> list[Address]:
    return [Address.parse(text) for entry in entries for text in entry.split(",") if text.strip()]
