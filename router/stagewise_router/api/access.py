"""Checks the API key, for HTTP and gRPC alike."""

import secrets
from collections.abc import Sequence

from fastapi import Request

from stagewise_router.api.api_errors import ApiError


def key_of(request: Request, keys: Sequence[str]) -> str:
    """Return the API key that an HTTP request has, as OpenAI's or as Anthropic's clients send it, or raise a 401."""
    return check_key(keys, request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))


def check_key(keys: Sequence[str], authorization: str, x_api_key: str = "") -> str:
    """Return the one of `keys` that a request's headers carry, or raise a 401.

    If there are no keys, every caller is let in, and has the empty key.
    """
    if not keys:
        return ""
    scheme, _, bearer = authorization.partition(" ")
    offered = [bearer, x_api_key] if scheme.lower() == "bearer" else [x_api_key]
    for given in offered:
        for key in keys:
            if secrets.compare_digest(given.encode(), key.encode()):
                return key
    message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    raise ApiError(message, 401, code="invalid_api_key")
