"""Knows whose each secret is, and follows the key file as it changes."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.registry import Collector

from stagewise_proto.errors import StagewiseError
from stagewise_router.keys.account import KeyAccount
from stagewise_router.keys.caller import Caller, unnamed_account
from stagewise_router.keys.key_file import NamedKey, parse_keys, read_key_bytes
from stagewise_router.telemetry.metric_families import family

_log = logging.getLogger(__name__)

# Reading the file by its name sees every kind of change: an edit, a rename, or a swap of a link anywhere in its path.
_POLL_SECONDS = 0.5


@dataclass(slots=True)
class _FileSecret:
    """One secret of the key file."""

    account: KeyAccount
    position: int  # In its key's list, from 1. This names it in the metrics.
    last_used: float  # A Unix time, or 0.


def _digest(secret: str) -> bytes:
    """Return what a secret is looked up by, so that the time of a look-up reveals nothing about any secret."""
    return hashlib.sha256(secret.encode()).digest()


class Keyring(Collector):
    """The keys of --api-key and of --api-keys-file. A file that is wrong at the start raises an error."""

    def __init__(self, flag_secrets: Sequence[str] = (), path: Path | None = None) -> None:
        self.asks_for_key = bool(flag_secrets) or path is not None  # No change to the file can alter this.
        self._path = path
        self._flag_digests = set(map(_digest, flag_secrets))
        self._unnamed = unnamed_account()
        self._accounts: dict[str, KeyAccount] = {}  # Removed keys stay, so that one that returns has its old use.
        self._keys: dict[str, NamedKey] = {}
        self._secrets: dict[bytes, _FileSecret] = {}
        self._file_is_good = True
        # What the latest look at the file found, and what was last acted on: its content, or why it is unreadable.
        self._seen: bytes | str = b""
        self._handled: bytes | str = b""
        if path:
            self._seen = self._handled = read_key_bytes(path)
            self._apply(parse_keys(self._seen, path))

    def identify(self, offered: Sequence[str], traceparent: str = "") -> Caller | None:
        """Return the caller who has sent one of these secrets, or None if the caller may not come in."""
        if not self.asks_for_key:
            return Caller(self._unnamed, "", traceparent)
        for digest in map(_digest, offered):
            if secret := self._secrets.get(digest):
                secret.last_used = time.time()
                return Caller(secret.account, f"key {secret.account.key.name}", traceparent)
            if digest in self._flag_digests:  # These share everything but their stored responses.
                return Caller(self._unnamed, f"flag {digest.hex()}", traceparent)
        return None

    async def watch(self) -> None:
        """Follow the key file, if there is one, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.look_at_file()

    async def look_at_file(self) -> None:
        """Take the file's keys if it has changed, or log why not.

        A change counts only when two looks in a row agree, because half of a file that is being written may be valid.
        """
        if self._path is None:
            return
        previous = self._seen
        try:
            self._seen = await asyncio.to_thread(read_key_bytes, self._path)
        except StagewiseError as error:
            self._seen = str(error)
        if self._seen != previous or self._seen == self._handled:
            return
        self._handled = self._seen
        try:
            if isinstance(self._seen, str):
                raise StagewiseError(self._seen)
            self._apply(await asyncio.to_thread(parse_keys, self._seen, self._path))
        except StagewiseError as error:
            self._file_is_good = False
            _log.error("The API keys stay as they were. %s", error)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the named keys."""
        if self._path is None:
            return
        meaning = "1 unless the key file has been changed in a way that could not be applied."
        yield family("stagewise_key_file_ok", meaning, [], [(self._file_is_good,)])
        accounts = self._accounts.items()
        open_requests = [(name, account.open_requests) for name, account in accounts]
        yield family("stagewise_key_open_requests", "A key's requests that run or wait.", ["key"], open_requests)
        outcomes = [(name, *row) for name, account in accounts for row in account.outcomes.items()]
        yield family("stagewise_key_requests_total", "A key's requests that ended.", ["key", "outcome"], outcomes)
        refusals = [(name, *row) for name, account in accounts for row in account.refusals.items()]
        yield family("stagewise_key_refusals_total", "A key's requests that got a 429.", ["key", "reason"], refusals)
        tokens = [(name, *row) for name, account in accounts for row in account.tokens.items()]
        yield family("stagewise_key_tokens_total", "Tokens charged to a key.", ["key", "kind"], tokens)
        uses = [(each.account.key.name, each.position, each.last_used) for each in self._secrets.values()]
        meaning = "When the secret at this position in a key's list was last used, or 0."
        yield family("stagewise_key_last_used_timestamp_seconds", meaning, ["key", "position"], uses)

    def _apply(self, keys: Sequence[NamedKey]) -> None:
        secrets = {}
        for key in keys:
            account = self._accounts.setdefault(key.name, KeyAccount(key))
            account.update(key, time.perf_counter())
            for position, digest in enumerate(map(_digest, key.secrets), start=1):
                known = self._secrets.get(digest)
                secrets[digest] = _FileSecret(account, position, known.last_used if known else 0.0)
        by_name = {key.name: key for key in keys}
        _log.info("Read the API keys in %s: %s.", self._path, _describe_changes(self._keys, by_name))
        self._keys = by_name
        self._secrets = secrets
        self._file_is_good = True


def _describe_changes(old: dict[str, NamedKey], new: dict[str, NamedKey]) -> str:
    changes = {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in changes.items() if names) or "none is new"
