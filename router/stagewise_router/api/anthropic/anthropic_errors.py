"""Puts errors in the shape of Anthropic's API."""

from typing import Final

from starlette.responses import Response

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json

MESSAGES_PATH = "/v1/messages"

_TYPE_OF_STATUS: Final = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_response(error: ApiError, path: str) -> Response:
    """Return the response that reports an error, in the shape that the clients of a route expect."""
    return error.response(anthropic_error(error) if path.startswith(MESSAGES_PATH) else None)


def anthropic_error(error: ApiError) -> Json:
    """Return an error as the body of a response, which is also the event that ends a failed stream."""
    message = error.message
    if error.code == "context_length_exceeded":
        message = f"prompt is too long. {message}"  # By these words, Claude Code knows to shorten its history.
    kind = _TYPE_OF_STATUS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
