"""A client's request as it goes on to a router, and a router's plain answer as it comes back."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final, Self

import aiohttp
from starlette.types import Scope

from stagewise_router.api.anthropic.anthropic_errors import error_response
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import json_object
from stagewise_router.api.relay.relay_frames import JOURNAL_HEADER
from stagewise_router.engine.streams import request_id
from stagewise_router.gateway.client_reply import RESPONSES_PATH

# These describe one connection, and each side of the gateway writes its own.
_CONNECTION_HEADERS: Final = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade".split()
)
_NOT_FORWARDED: Final = _CONNECTION_HEADERS | {
    *b"host content-length expect accept-encoding x-request-id".split(),
    JOURNAL_HEADER.encode(),
}
_ORIGIN = re.compile(rb"\Ahttps?://[^/]*")
_NOT_RETURNED: Final = _CONNECTION_HEADERS | {b"date", b"server"}


@dataclass(frozen=True)
class ForwardedRequest:
    """All that is needed to send a request to one router after another."""

    method: str
    path: str
    target: str  # The path and the query, as the client has encoded them.
    id: str
    headers: tuple[tuple[str, str], ...]
    body: bytes

    @classmethod
    def of(cls, scope: Scope, body: bytes) -> Self:
        """Take a request from its ASGI scope. Its id is fixed here, so that every router logs the same."""
        given_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        own_id = request_id(given_id.decode("latin-1"))
        kept = (pair for pair in scope["headers"] if pair[0] not in _NOT_FORWARDED)
        headers = (
            *((name.decode("latin-1"), value.decode("latin-1")) for name, value in kept),
            ("x-request-id", own_id),
        )
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        return cls(scope["method"], scope["path"], target.decode("latin-1"), own_id, headers, body)


@dataclass(frozen=True)
class PlainAnswer:
    """A router's response that is not in frames: a refusal, or the answer of a route that generates nothing."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> Self:
        """Read a router's response. A redirect, as from a path with a slash at its end, must lead to the gateway."""
        headers = [
            (name, _ORIGIN.sub(b"", value) if name == b"location" else value)
            for name, value in _lower_case_headers(response)
            if name not in _NOT_RETURNED
        ]
        return cls(response.status, headers, await response.read())

    @classmethod
    def of_error(cls, error: ApiError, path: str) -> Self:
        """Return the response with which a router would report an error at this path."""
        response = error_response(error, path)
        return cls(response.status_code, response.raw_headers, bytes(response.body))

    def as_error(self) -> ApiError:
        """Return a refusal as an error. OpenAI's shape and Anthropic's have the message in the same place."""
        error = (json_object(self.body.decode(errors="replace")) or {}).get("error")
        details = error if isinstance(error, dict) else {}
        message = str(details.get("message", f"The router answered {self.status}."))
        return ApiError(message, self.status, code=details.get("code"))

    def is_about_the_store(self, path: str) -> bool:
        """Say whether it reports a missing response or item, which another replica may have."""
        if not path.startswith(RESPONSES_PATH) or self.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
            return False
        return self.status == HTTPStatus.NOT_FOUND or self.as_error().code == "previous_response_not_found"


def cors_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    """Return the headers that --allowed-origins has added to a router's response. They stand outside its frames."""
    headers = _lower_case_headers(response)
    return [(name, value) for name, value in headers if name.startswith(b"access-control-") or name == b"vary"]


def _lower_case_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in response.raw_headers]
