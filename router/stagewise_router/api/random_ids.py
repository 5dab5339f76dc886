"""Makes the ids of calls, responses and their items."""

import secrets

_ID_BYTES = 12  # In hexadecimal, this is as long as OpenAI's ids of calls.


def new_id(prefix: str) -> str:
    """Return an id that nobody can guess, such as `call_` and 24 digits."""
    return f"{prefix}_{secrets.token_hex(_ID_BYTES)}"
