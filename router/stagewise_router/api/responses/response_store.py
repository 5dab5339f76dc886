"""Keeps finished responses in memory, apart for each API key, within one budget of bytes."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stagewise_router.api.api_errors import ApiError

_BUDGET_BYTES = 128 << 20
_OVERHEAD_BYTES = 256  # About what Python and the indexes need for each response and each item, beside its JSON.
_MAX_ID_CHARACTERS = 100  # An error quotes this much of an id.


class StoredItem(NamedTuple):
    """One item of a conversation, as JSON. Only an item that the router made has an id."""

    id: str
    json: bytes
    values: int  # About how many values the JSON has, which decides the work of reading it again.


@dataclass(frozen=True)
class StoredResponse:
    """A response, with its whole conversation. So it can be continued even when the earlier responses are gone."""

    id: str
    json: bytes
    items: tuple[StoredItem, ...]  # Those of earlier responses, then its input, then its output.

    @cached_property
    def size(self) -> int:
        """The bytes that it is charged for. Responses of one conversation share items, and each pays in full."""
        return len(self.json) + _OVERHEAD_BYTES + sum(len(item.json) + _OVERHEAD_BYTES for item in self.items)


@dataclass
class _Shelf:
    """The responses of one API key."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)  # Least recently used first.
    items: dict[str, StoredItem] = field(default_factory=dict)  # Those that have an id, by that id.
    item_uses: Counter[str] = field(default_factory=Counter)  # How often each of those occurs in the responses.
    size: int = 0

    def add(self, response: StoredResponse) -> None:
        if response.id in self.responses:  # A gateway has resumed it here, having missed its end.
            self.remove(response.id)
        self.responses[response.id] = response
        for item in response.items:
            if item.id:
                self.items[item.id] = item
                self.item_uses[item.id] += 1
        self.size += response.size

    def remove(self, response_id: str) -> None:
        response = self.responses.pop(response_id)
        for item in response.items:
            if item.id:
                self.item_uses[item.id] -= 1
                if not self.item_uses[item.id]:
                    del self.items[item.id], self.item_uses[item.id]
        self.size -= response.size


class ResponseStore:
    """Holds responses for later requests. When it is full, the key with the most loses its least recently used."""

    def __init__(self, budget_bytes: int = _BUDGET_BYTES) -> None:
        self._budget_bytes = budget_bytes
        self._shelves: dict[str, _Shelf] = {}

    def put(self, key: str, response: StoredResponse) -> None:
        """Store a response for the holder of an API key."""
        self._shelf(key).add(response)
        while sum(shelf.size for shelf in self._shelves.values()) > self._budget_bytes:
            fullest = max(self._shelves.values(), key=lambda shelf: shelf.size)
            fullest.remove(next(iter(fullest.responses)))

    def get(self, key: str, response_id: str) -> StoredResponse:
        """Return a response, or raise a 404."""
        responses = self._shelf(key).responses
        if response_id not in responses:
            raise ApiError(_not_stored("response", response_id), 404)
        responses.move_to_end(response_id)
        return responses[response_id]

    def history(self, key: str, previous_response_id: str) -> tuple[StoredItem, ...]:
        """Return the conversation that a request continues, or raise the 400 by which clients know to resend it."""
        if previous_response_id not in self._shelf(key).responses:
            message = _not_stored("response", previous_response_id)
            raise ApiError(message, param="previous_response_id", code="previous_response_not_found")
        return self.get(key, previous_response_id).items

    def item(self, key: str, item_id: str) -> StoredItem:
        """Return an item of any of the key's responses, or raise a 404."""
        items = self._shelf(key).items
        if item_id not in items:
            raise ApiError(_not_stored("item", item_id), 404, "input")
        return items[item_id]

    def delete(self, key: str, response_id: str) -> None:
        """Forget a response, or raise a 404. Later responses of its conversation keep their copies of its items."""
        self._shelf(key).remove(self.get(key, response_id).id)

    def _shelf(self, key: str) -> _Shelf:
        return self._shelves.setdefault(key, _Shelf())


def _not_stored(kind: str, wanted_id: str) -> str:
    return (
        f"The {kind} {wanted_id[:_MAX_ID_CHARACTERS]!r} was not found. The router keeps only recent responses that had "
        "store set, for the API key that made them, until it restarts. Send the whole conversation in input."
    )
