"""Turns every failure into an HTTP status and an error in OpenAI's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from stagewise_proto.image_files import BadImage
from stagewise_router.engine.streams import GenerationFailed, Overloaded, Unavailable
from stagewise_router.keys.account import OverLimit
from stagewise_router.media.image_reader import TooManyImageBytes
from stagewise_router.text.chat.conversation import ChatFormatError
from stagewise_router.text.grammar_error import GrammarError

_log = logging.getLogger(__name__)
_HEADERS_OF_STATUS: dict[int, dict[str, str]] = {
    408: {"Connection": "close"},  # The rest of the request is not worth waiting for.
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},  # Behind a load balancer, another router can take the request at once.
}


class ApiError(Exception):
    """A failure as the client is told of it. `param` names the request's field that is at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(_HEADERS_OF_STATUS.get(status, {}))
        # A message may quote a lone surrogate, which UTF-8 cannot encode.
        self.message = message.encode(errors="backslashreplace").decode()
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body: dict[str, Any] = {"error": {"message": self.message, "type": kind, "param": param, "code": code}}

    def response(self, body: dict[str, Any] | None = None) -> JSONResponse:
        """Return the HTTP response that reports this error. An API with another shape than OpenAI's gives `body`."""
        return JSONResponse(body or self.body, self.status, self.headers)


def unavailable(message: str) -> ApiError:
    """Return the error for a request that cannot be served now, but may be later or elsewhere."""
    return ApiError(message, 503, code="unavailable")


# These need handlers of their own. Starlette raises again whatever reaches the handler for `Exception`.
EXPECTED_ERRORS = (
    ApiError,
    HTTPException,
    ChatFormatError,
    GrammarError,
    BadImage,
    TooManyImageBytes,
    Unavailable,
    Overloaded,
    OverLimit,
)


def translate(error: Exception) -> ApiError:
    """Return what to tell the client about any exception. An unexpected one is logged, and its text is withheld."""
    match error:
        case ApiError():
            return error
        case ChatFormatError() | BadImage():
            return ApiError(str(error), param="messages")
        case GrammarError():
            return ApiError(str(error), param="response_format")
        case Unavailable():
            return unavailable(str(error))
        case Overloaded() | TooManyImageBytes():
            return ApiError(str(error), 429, code="rate_limit_exceeded")
        case OverLimit():
            refusal = ApiError(str(error), 429, code="rate_limit_exceeded")
            refusal.headers["Retry-After"] = str(error.retry_seconds)
            return refusal
        case GenerationFailed():
            return ApiError(str(error), 500)
    _log.error("A request failed", exc_info=error)
    return ApiError("The server failed on this request. Its log has the cause.", 500)
