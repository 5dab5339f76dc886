"""What the router knows about the sender of one request."""

import time
from dataclasses import dataclass, field

from stagewise_router.keys.account import KeyAccount
from stagewise_router.keys.key_file import NamedKey


def unnamed_account() -> KeyAccount:
    """Return an account with no name and no limits, as for the keys of --api-key, or for a server without keys."""
    return KeyAccount(NamedKey(""))


@dataclass(frozen=True)
class Caller:
    """The sender of one request. The defaults are those of a server that asks for no key."""

    account: KeyAccount = field(default_factory=unnamed_account)
    owner: str = ""  # Callers with the same owner see each other's stored responses.
    traceparent: str = ""  # The W3C header, as it was sent.
    arrived_at: float = field(default_factory=time.perf_counter)

    @property
    def key_name(self) -> str:
        """The name of its key in the key file, or else an empty string."""
        return self.account.key.name

    def cache_salt(self, requested_salt: str) -> str:
        """Return the salt under which its request is cached. No requested salt gives that of another key or group."""
        key = self.account.key
        scope = f"group {key.shared_cache}" if key.shared_cache else f"key {key.name}"
        return f"{scope}\n{requested_salt}"
