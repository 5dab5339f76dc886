"""`stagewise health`: a container's check on its own servers, whatever token and TLS they use."""

import http.client
import socket
import ssl
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stagewise._client import printable
from stagewise_proto.channels import DEFAULT_TIMEOUT, Address, channel_options
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError


def _local(listen: Address) -> Address:
    return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host), listen.port)


def check_router(listen: Address, https: bool) -> None:
    address = _local(listen)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The request carries no secret.
    connection = (
        http.client.HTTPSConnection(address.host, address.port, timeout=DEFAULT_TIMEOUT, context=context)
        if https
        else http.client.HTTPConnection(address.host, address.port, timeout=DEFAULT_TIMEOUT)
    )
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        said = printable(response.read(2000).decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        raise StagewiseError(f"The router at {address} does not answer ({error}). See its log.") from error
    finally:
        connection.close()
    if response.status != 200:
        raise StagewiseError(f"The router at {address} is not serving: {said}")


def check_stage(listen: Address, credentials: Credentials) -> None:
    address = _local(listen)
    try:
        with _channel(address, credentials) as channel:
            request = health_pb2.HealthCheckRequest()
            health_pb2_grpc.HealthStub(channel).Check(request, timeout=DEFAULT_TIMEOUT, metadata=credentials.metadata)
    except (OSError, grpc.RpcError) as error:
        cause = error.details() if isinstance(error, grpc.RpcError) else error
        raise StagewiseError(f"The stage at {address} is not well ({cause}). See its log.") from error


def _channel(address: Address, credentials: Credentials) -> grpc.Channel:
    """A certificate names the host as others dial it, and not loopback. So expect whichever name it has."""
    if not (credentials.cert and credentials.key):
        return credentials.channel(str(address), DEFAULT_TIMEOUT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    context.load_cert_chain(credentials.cert, credentials.key)
    authority = credentials.ca or credentials.cert
    context.load_verify_locations(authority)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with context.wrap_socket(socket.create_connection((address.host, address.port), DEFAULT_TIMEOUT)) as connection:
        certificate: Any = connection.getpeercert()
    subject = [field for part in certificate["subject"] for field in part]
    fields = [*certificate.get("subjectAltName", ()), *subject]
    name = next((value for kind, value in fields if kind in ("DNS", "IP Address", "commonName")), address.host)
    tls = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (authority, credentials.key, credentials.cert)))
    expected = ("grpc.ssl_target_name_override", str(Address(name.replace("*", "any"), address.port)))
    return grpc.secure_channel(str(address), tls, (*channel_options(DEFAULT_TIMEOUT), expected))
