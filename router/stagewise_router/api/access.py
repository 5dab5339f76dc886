"""Checks the API key, for HTTP and gRPC alike."""

from fastapi import Request

from stagewise_router.api.api_errors import ApiError
from stagewise_router.keys.caller import Caller
from stagewise_router.keys.keyring import Keyring


def http_caller(request: Request, keyring: Keyring) -> Caller:
    """Return the sender of an HTTP request, whose key is where OpenAI's or Anthropic's clients put it."""
    header = request.headers.get
    return check_key(keyring, header("authorization", ""), header("x-api-key", ""), header("traceparent", ""))


def check_key(keyring: Keyring, authorization: str, x_api_key: str = "", traceparent: str = "") -> Caller:
    """Return the caller whose key a request's headers carry, or raise a 401."""
    scheme, _, bearer = authorization.partition(" ")
    offered = [bearer, x_api_key] if scheme.lower() == "bearer" else [x_api_key]
    if caller := keyring.identify([secret for secret in offered if secret], traceparent):
        return caller
    message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    raise ApiError(message, 401, code="invalid_api_key")
