"""Explains a request for a route that the router lacks."""

import re
from typing import Final

from stagewise_router.api.api_errors import ApiError

_MAX_PATH_CHARACTERS = 200
_PREFIXES = re.compile(r"\A(/v\d)*")
_OUR_ROUTES: Final = "/completions", "/chat/completions", "/responses", "/messages", "/models"
# The features that other servers have, by the start of their routes after any /v1.
_FEATURES: Final = {
    "embeddings": ("/embeddings", "/embed", "/pooling"),
    "reranking, scoring or classifying": ("/rerank", "/score", "/classify", "/moderations"),
    "audio": ("/audio", "/realtime"),
    "making images or videos": ("/images", "/videos"),
    "storing files": ("/files", "/uploads", "/vector_stores"),
    "batch jobs": ("/batches", "/messages/batches"),
    "assistants or stored conversations": ("/assistants", "/threads", "/conversations"),
    "compacting a conversation": ("/responses/compact",),
    "fine-tuning": ("/fine_tuning",),
    "Ollama's API": ("/api/",),
}


def missing_route(method: str, path: str, status: int) -> ApiError:
    """Return the error for a request that matches no route (404), or none with its method (405)."""
    problem = f"Stagewise has no route {method} {path[:_MAX_PATH_CHARACTERS]}"
    bare_path = _PREFIXES.sub("", path)
    for feature, starts in _FEATURES.items():
        if bare_path.startswith(starts):
            return ApiError(f"{problem}: it does not support {feature}. Use another server for that.", 404)
    if status == 404 and bare_path in _OUR_ROUTES:
        remedy = "OpenAI's clients need /v1 at the end of their base URL, and Anthropic's must not have it."
        return ApiError(f"{problem}, but it has /v1{bare_path}. {remedy}", status)
    return ApiError(f"{problem}. /docs lists the routes, such as POST /v1/chat/completions.", status)
