"""Reads the value of --otlp-traces-endpoint."""

from typing import NamedTuple
from urllib.parse import urlsplit

from stagewise_proto.errors import StagewiseError


class TraceEndpoint(NamedTuple):
    """Where a collector takes spans. The URL starts with http:// or, for TLS, with https://."""

    url: str
    is_grpc: bool


def parse_trace_endpoint(text: str) -> TraceEndpoint:
    """Parse a collector's address. A URL with a path means OTLP over HTTP, and any other address OTLP over gRPC."""
    problem = StagewiseError(
        "--otlp-traces-endpoint is not a collector's address. "
        "Write it like grpc://HOST:4317 for gRPC, or like http://HOST:4318/v1/traces for HTTP."
    )
    try:
        url = urlsplit(text if "://" in text else f"grpc://{text}")
        has_address = bool(url.hostname) and url.port != 0 and " " not in text
    except ValueError:
        raise problem from None
    is_grpc = not url.path.strip("/")
    schemes = ("http", "https", "grpc") if is_grpc else ("http", "https")
    if not has_address or url.scheme not in schemes:
        raise problem
    if url.username or url.password:  # The exporters log their URL when they fail.
        raise StagewiseError("--otlp-traces-endpoint has a login in it. Put that in OTEL_EXPORTER_OTLP_HEADERS.")
    return TraceEndpoint(url._replace(scheme="https" if url.scheme == "https" else "http").geturl(), is_grpc)
