"""Addresses, and the gRPC options that both ends of a connection must agree on."""

import ipaddress
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from stagewise_proto.errors import StagewiseError

DEFAULT_TIMEOUT, DEFAULT_PORT = 5.0, 50051
MAX_LOCAL_STAGES = 64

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


def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        if is_ip(text := text.strip()):
            return cls(text, DEFAULT_PORT)
        match = re.fullmatch(r"(?:\[(.+)\]|((?:[\w-]+\.)*[\w-]+\.?))(?::(\d{1,5}))?", text)
        if match:
            host, port = match[1] or match[2], int(match[3] or DEFAULT_PORT)
            # No name ends in a number: that is a port on its own, or a mistyped IP address.
            is_name = match[2] and not host.rstrip(".").rpartition(".")[2].isdecimal()
            if (is_name or is_ip(host)) and port <= 65535:
                return cls(host, port)
        raise StagewiseError(f"{text!r} is not an address. Write HOST or HOST:PORT, such as 10.0.0.1:{DEFAULT_PORT}.")

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback if is_ip(self.host) else self.host == "localhost"

    def shifted(self, ports: int) -> "Address":
        """Port 0, which stands for any, stays."""
        if self.port + ports > 65535:
            raise StagewiseError(f"There are no {ports} ports after {self}. Start from a lower one.")
        return Address(self.host, self.port and self.port + ports)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(entries: Iterable[str]) -> list[Address]:
    """Lists of HOST, HOST:PORT or HOST:FIRST-LAST."""
    addresses: list[Address] = []
    for text in re.findall(r"""[^\s,;"']+""", ",".join(entries)):
        ports = re.fullmatch(r"(.+:\d+)-(\d{1,5})", text)
        first = Address.parse(ports[1] if ports else text)
        count = int(ports[2]) - first.port + 1 if ports else 1
        if not 0 < count <= MAX_LOCAL_STAGES:
            raise StagewiseError(
                f"{text!r} is not a range of 1 to {MAX_LOCAL_STAGES} ports. Write it as in HOST:50051-50054."
            )
        addresses += map(first.shifted, range(count))
    return addresses
