"""Replaces the ids of a conversation's tool calls, for models that were trained on ids of one form.

An id depends only on the messages up to its own, so a prompt stays the start of the next turn's prompt.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

from stagewise_router.text.chat.call_history import CallFinder, answered_id

_Json = dict[str, Any]
_SHORT_LENGTH = 9


def shortened(messages: list[_Json]) -> list[_Json]:
    """Give every call an id of nine letters and digits, as Mistral's templates demand."""
    return _replaced(messages, lambda call: _short_id(call["id"]), _short_id)


def numbered(messages: list[_Json]) -> list[_Json]:
    """Give every call an id like `functions.weather:0`, as Kimi K2 writes them."""
    numbers = itertools.count()
    return _replaced(messages, lambda call: f"functions.{call['function']['name']}:{next(numbers)}", str)


def _short_id(call_id: str) -> str:
    if len(call_id) == _SHORT_LENGTH and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_LENGTH]


def _replaced(messages: list[_Json], id_of: Callable[[_Json], str], id_of_stray: Callable[[str], str]) -> list[_Json]:
    """Give each call the id `id_of(call)`, and its result the same. `id_of_stray` is for a result without a call."""
    finder = CallFinder()
    changed = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [call | {"id": id_of(call)} for call in message["tool_calls"]]
            finder.add((old["id"] for old in message["tool_calls"]), calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            answered = finder.answered_by(message)
            message = message | {"tool_call_id": answered["id"] if answered else id_of_stray(answered_id(message))}
        changed.append(message)
    return changed
