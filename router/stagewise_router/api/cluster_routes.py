"""The routes that add and drain hosts, and the check of who may call them."""

import ipaddress
import secrets
from collections.abc import Awaitable, Callable, Sequence

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ValidationError

from stagewise_proto.channels import Address, is_ip, parse_addresses
from stagewise_proto.errors import StagewiseError
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.http_input import receive_body
from stagewise_router.engine.streams import Unavailable
from stagewise_router.router import Router

_PROXY_HEADERS = "forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via"
_MOST_BODY_BYTES = 4096  # That is room for hundreds of stages, written as ranges of ports.


class _HostsBody(BaseModel):
    address: str  # One or more stages, written as for --stage.


def cluster_routes(router: Router) -> APIRouter:
    """Return the routes under /cluster. They are left out of the OpenAPI document, which is for the API's clients."""

    async def authorize(request: Request) -> None:
        _check_origin(request)
        if token := router.settings.credentials.token:
            _check_token(request, token)
        else:
            _check_local(request)

    routes = APIRouter(prefix="/cluster", dependencies=[Depends(authorize)], include_in_schema=False)

    async def run(verb: str, command: Callable[[Sequence[Address]], Awaitable[None]], request: Request) -> Json:
        addresses = await _read_addresses(request)
        try:
            await command(addresses)
        except Unavailable:
            raise
        except StagewiseError as error:
            message = f"Cannot {verb} {', '.join(map(str, addresses))}. {error}"
            raise ApiError(message, 409, "address", "change_refused") from error
        return router.describe_ring()

    @routes.post("/add")
    async def add(request: Request) -> Json:
        """Put stages into the ring, and answer when it serves with them."""
        return await run("add", router.serving().hosts.add, request)

    @routes.post("/drain")
    async def drain(request: Request) -> Json:
        """Take stages out of the cluster, and answer when the ring serves without them."""
        return await run("drain", router.serving().hosts.drain, request)

    return routes


async def _read_addresses(request: Request) -> list[Address]:
    usage = 'Send a body such as {"address": "10.0.0.1:50051"}.'
    async with receive_body(request) as body:
        if len(body) > _MOST_BODY_BYTES:
            raise ApiError(f"The body is over the limit of {_MOST_BODY_BYTES} bytes. {usage}", 413)
        try:
            addresses = parse_addresses([_HostsBody.model_validate_json(body).address])
        except ValidationError as error:
            raise ApiError(f"The body is not JSON with an address as text. {usage}", param="address") from error
        except StagewiseError as error:
            raise ApiError(str(error), param="address") from error
    if not addresses:
        raise ApiError(f"The address is empty. {usage}", param="address")
    return addresses


def _forbidden(message: str) -> ApiError:
    return ApiError(message, 403, code="cluster_access_denied")


def _check_origin(request: Request) -> None:
    """Refuse a request that a browser makes for a page of another origin, whatever --allowed-origins says."""
    headers = request.headers
    if "sec-fetch-site" in headers:  # The browser's own verdict holds even if a proxy has rewritten Host.
        is_foreign = headers["sec-fetch-site"] != "same-origin"
    else:  # Browsers send that header only to HTTPS and loopback, but they send Origin with every POST.
        is_foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if is_foreign:
        raise _forbidden("A page of another origin cannot change the cluster. Use the router's own dashboard.")


def _check_token(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), token.encode()):
        raise _forbidden(
            "The cluster token is missing or wrong, and an API key is not enough. "
            "Set STAGEWISE_TOKEN, or send 'Authorization: Bearer TOKEN'."
        )


def _check_local(request: Request) -> None:
    """Refuse a request unless it began on this machine, and was meant for it.

    A proxy on this machine makes every caller look local. So does a page whose own DNS name has been pointed at
    loopback, but that name is then in the Host header.
    """
    is_forwarded = any(name in request.headers for name in _PROXY_HEADERS)
    is_from_loopback = request.client is not None and Address(request.client.host, 0).is_loopback
    if is_forwarded or not is_from_loopback or not _names_this_machine(request.headers.get("host", "")):
        raise _forbidden(
            "This router has no cluster token, so only its own host may change the cluster, at localhost or 127.0.0.1 "
            "and through no proxy. Call it there, or set STAGEWISE_TOKEN on every host."
        )


def _names_this_machine(host_header: str) -> bool:
    """Say whether a Host header is loopback, or 0.0.0.0, which people copy from --host."""
    try:
        address = Address.parse(host_header.lower())
    except StagewiseError:
        return False
    return address.is_loopback or (is_ip(address.host) and ipaddress.ip_address(address.host).is_unspecified)
