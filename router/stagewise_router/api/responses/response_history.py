"""Joins the items of a Responses request with the stored ones that it continues or refers to."""

import io
from collections.abc import Sequence
from typing import Final

import pydantic_core
from pydantic import TypeAdapter

from stagewise_router.api.body import Json
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.json_limits import JsonTally
from stagewise_router.api.prompt_checks import context_exceeded
from stagewise_router.api.relay.journals import damaged_journal
from stagewise_router.api.responses.input_items import InputItem, ItemReference
from stagewise_router.api.responses.response_store import ResponseStore, StoredItem, StoredResponse
from stagewise_router.api.responses.responses_body import ResponsesBody

# A conversation may grow about as large as one that is sent whole. Not every item takes room in the prompt.
_MAX_STORED_BYTES = 16 << 20
_MAX_STORED_VALUES = 300_000
_ITEM: Final = TypeAdapter[InputItem](InputItem)


class ResponseHistory:
    """The whole conversation of one request. Make it on the event loop, which alone may use the store."""

    def __init__(
        self,
        store: ResponseStore,
        key: str,
        body: ResponsesBody,
        max_model_len: int,
        brought: Sequence[StoredItem] = (),
    ) -> None:
        """`brought` has the stored items that a resumed request took from the store of its first router."""
        self._store = store
        self._key = key
        self._is_kept = body.store
        references = [item.id for item in body.input if isinstance(item, ItemReference)]
        stored = brought or [
            *(store.history(key, body.previous_response_id) if body.previous_response_id else ()),
            *(store.item(key, item_id) for item_id in references),
        ]
        earlier_count = len(stored) - len(references)
        if earlier_count < 0:
            raise damaged_journal()
        referred = iter(stored[earlier_count:])
        self._entries: list[StoredItem | InputItem] = list(stored[:earlier_count])
        self._entries += (next(referred) if isinstance(item, ItemReference) else item for item in body.input)
        self._to_store: list[StoredItem] = []
        self.stored_bytes = sum(len(item.json) for item in stored)
        if self.stored_bytes > _MAX_STORED_BYTES or sum(item.values for item in stored) > _MAX_STORED_VALUES:
            problem = f"The stored conversation is over {_MAX_STORED_BYTES} bytes or {_MAX_STORED_VALUES} JSON values."
            raise context_exceeded(max_model_len, f"{problem} Start a shorter one.", "input")

    def pack_stored_items(self) -> bytes:
        """Return the items that came from the store, a line for each. With those, any router can resume the request."""
        stored = (entry for entry in self._entries if isinstance(entry, StoredItem))
        return b"\n".join(b"%s %s" % (item.id.encode(), item.json) for item in stored)

    def take_items(self) -> list[InputItem]:
        """Return the items, and keep them only in the form for the store. Call it once, on a thread."""
        entries, self._entries = self._entries, []
        if self._is_kept:
            self._to_store = [each if isinstance(each, StoredItem) else _for_store(each) for each in entries]
        return [_from_store(each) if isinstance(each, StoredItem) else each for each in entries]

    def add_response(self, response: Json) -> None:
        """Store a finished response with the conversation so far, unless its request said not to."""
        if self._is_kept:
            output = [_counted(item["id"], to_json(item)) for item in response["output"]]
            self._store.put(self._key, StoredResponse(response["id"], to_json(response), (*self._to_store, *output)))


def unpack_items(packed: bytes) -> list[StoredItem]:
    """Return the items that `pack_stored_items` packed, having checked each. This is slow, so do it on a thread."""
    items = []
    values = 0
    try:
        for line in io.BytesIO(packed):
            item_id, _, data = line.rstrip(b"\n").partition(b" ")
            items.append(_counted(item_id.decode(), data))
            values += items[-1].values
            if values > _MAX_STORED_VALUES or isinstance(_from_store(items[-1]), ItemReference):
                raise damaged_journal()
    except ValueError as error:
        raise damaged_journal() from error
    return items


def _for_store(item: InputItem) -> StoredItem:
    return _counted("", item.model_dump_json(exclude_unset=True).encode())


def _counted(item_id: str, data: bytes) -> StoredItem:
    tally = JsonTally()
    tally.add(data)
    return StoredItem(item_id, data, tally.items + tally.commas)


def _from_store(stored: StoredItem) -> InputItem:
    return _ITEM.validate_python(pydantic_core.from_json(stored.json))
