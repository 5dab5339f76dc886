"""Joins the items of a Responses request with the stored ones that it continues or refers to."""

from typing import Final

import pydantic_core
from pydantic import TypeAdapter

from stagewise_router.api.body import Json
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.prompt_checks import context_exceeded
from stagewise_router.api.responses.input_items import InputItem, ItemReference
from stagewise_router.api.responses.response_store import ResponseStore, StoredItem, StoredResponse
from stagewise_router.api.responses.responses_body import ResponsesBody

# A conversation may grow about as large as one that is sent whole. Not every item takes room in the prompt.
_MAX_STORED_BYTES = 16 << 20
_MAX_ITEMS = 40_000
_ITEM: Final = TypeAdapter[InputItem](InputItem)


class ResponseHistory:
    """The whole conversation of one request. Make it on the event loop, which alone may use the store."""

    def __init__(self, store: ResponseStore, key: str, body: ResponsesBody, max_model_len: int) -> None:
        self._store = store
        self._key = key
        self._is_kept = body.store
        self._entries: list[StoredItem | InputItem] = []
        if body.previous_response_id:
            self._entries += store.history(key, body.previous_response_id)
        self._entries += (store.item(key, item.id) if isinstance(item, ItemReference) else item for item in body.input)
        self._to_store: list[StoredItem] = []
        self.stored_bytes = sum(len(entry.json) for entry in self._entries if isinstance(entry, StoredItem))
        if self.stored_bytes > _MAX_STORED_BYTES or len(self._entries) > _MAX_ITEMS:
            problem = f"The conversation is over the limit of {_MAX_ITEMS} items or {_MAX_STORED_BYTES} stored bytes."
            raise context_exceeded(max_model_len, f"{problem} Start a shorter one.", "input")

    def take_items(self) -> list[InputItem]:
        """Return the items, and keep them only in the form for the store. Call it once, on a thread."""
        entries, self._entries = self._entries, []
        if self._is_kept:
            self._to_store = [each if isinstance(each, StoredItem) else _for_store(each) for each in entries]
        return [_from_store(each) if isinstance(each, StoredItem) else each for each in entries]

    def add_response(self, response: Json) -> None:
        """Store a finished response with the conversation so far, unless its request said not to."""
        if self._is_kept:
            output = [StoredItem(item["id"], to_json(item)) for item in response["output"]]
            self._store.put(self._key, StoredResponse(response["id"], to_json(response), (*self._to_store, *output)))


def _for_store(item: InputItem) -> StoredItem:
    return StoredItem("", item.model_dump_json(exclude_unset=True).encode())


def _from_store(stored: StoredItem) -> InputItem:
    return _ITEM.validate_python(pydantic_core.from_json(stored.json))
