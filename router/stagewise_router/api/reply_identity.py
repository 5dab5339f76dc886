"""Names one reply, and everything in it that needs an id."""

import hashlib
import secrets
import time

from stagewise_proto.v1.journal_pb2 import Journal

SECRET_BYTES = 16
_ID_BYTES = 12  # In hexadecimal, this is as long as OpenAI's ids of calls.


class ReplyIdentity:
    """The ids and the time of one reply. A router that resumes the reply from its `journal` gets the same ones."""

    def __init__(self, request_id: str, journal: Journal | None = None) -> None:
        self.journal = journal  # Only a request from a gateway has one. It is empty unless the reply is resumed.
        journal = journal or Journal()
        self.request_id = request_id
        self.secret = journal.secret or secrets.token_bytes(SECRET_BYTES)
        self.created = journal.created or int(time.time())
        self.stored_items = journal.stored_items  # What a Responses request continues, as `ResponseHistory` packs it.
        self._ids_made = 0

    def new_id(self, prefix: str) -> str:
        """Return an id that nobody can guess, such as `call_` and 24 digits."""
        self._ids_made += 1
        digest = hashlib.sha256(b"%d %s" % (self._ids_made, self.secret)).digest()
        return f"{prefix}_{digest[:_ID_BYTES].hex()}"
