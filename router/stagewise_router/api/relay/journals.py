"""Writes batches of tokens as journals, and reads them back."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from google.protobuf.message import DecodeError

from stagewise_proto.v1.journal_pb2 import Journal
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.relay.relay_frames import JOURNAL_HEADER, MAX_JOURNAL_BYTES
from stagewise_router.api.reply_identity import SECRET_BYTES
from stagewise_router.engine.streams import Batch
from stagewise_router.engine.wire import Token
from stagewise_router.requests.request import FinishReason, Request

_FINISH_REASONS: Final[tuple[FinishReason | None, ...]] = None, "stop", "length"  # In the order of their numbers.
_MOST_QUIET_BATCHES = 100_000  # A stream has at most one a second.
_MOST_BATCH_TOKENS = 1024  # Well over what a `TokenStream` gives at once.
_MOST_ALTERNATIVES = 1024
_MOST_MILLISECONDS = 1 << 31  # That is 24 days, and leaves as long again before the field overflows.


def damaged_journal() -> ApiError:
    """Return the error for a journal that no router can have written for this request."""
    return ApiError(f"The journal does not fit the request. Only a gateway should send {JOURNAL_HEADER}.")


def journal_length(headers: Mapping[str, str]) -> int | None:
    """Return how many bytes of journal come before a request's body, or None if it is not from a gateway."""
    given = headers.get(JOURNAL_HEADER)
    if given is None:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", given) or int(given) > MAX_JOURNAL_BYTES:
        raise damaged_journal()
    return int(given)


def parse_journal(data: bytes) -> Journal:
    """Parse a journal, and check that its lists agree with each other. This can be slow, so do it on a thread."""
    try:
        journal = Journal.FromString(data)
    except DecodeError as error:
        raise damaged_journal() from error
    tokens = len(journal.token_ids)
    per_token = journal.choices, journal.logprobs, journal.finish_reasons, journal.alternative_counts
    last_milliseconds = journal.batch_milliseconds[-1] if journal.batch_milliseconds else 0
    is_sound = (
        len(journal.secret) == SECRET_BYTES
        and last_milliseconds <= _MOST_MILLISECONDS
        and all(len(column) == tokens for column in per_token)
        and len(journal.batch_sizes) == len(journal.batch_milliseconds) <= tokens + _MOST_QUIET_BATCHES
        and _total(journal.batch_sizes, _MOST_BATCH_TOKENS) == tokens
        and _total(journal.alternative_counts, _MOST_ALTERNATIVES) == len(journal.alternative_ids)
        and len(journal.alternative_ids) == len(journal.alternative_logprobs)
        and all(number < len(_FINISH_REASONS) for number in journal.finish_reasons)
    )
    if not is_sound:
        raise damaged_journal()
    # A reply keeps its journal. A parsed message holds on to all that was in its bytes, so this makes a clean copy.
    journal.DiscardUnknownFields()
    return Journal.FromString(journal.SerializeToString())


def _total(counts: Sequence[int], most: int) -> int:
    total = 0
    for count in counts:  # Unlike `sum`, a loop lets the event loop's thread in between.
        if count > most:
            raise damaged_journal()
        total += count
    return total


def write_batch(batch: Batch, milliseconds: int, choice_of: Mapping[Request, int]) -> bytes:
    """Return the part of a journal that records one batch."""
    journal = Journal(batch_sizes=[len(batch)], batch_milliseconds=[milliseconds])
    for request, token in batch:
        journal.choices.append(choice_of[request])
        journal.token_ids.append(token.id)
        journal.logprobs.append(token.logprob)
        journal.finish_reasons.append(_FINISH_REASONS.index(token.finish_reason))
        journal.alternative_counts.append(len(token.alternatives))
        for token_id, logprob in token.alternatives:
            journal.alternative_ids.append(token_id)
            journal.alternative_logprobs.append(logprob)
    return journal.SerializeToString()


def read_tokens(journal: Journal) -> Iterator[tuple[int, Token]]:
    """Yield each of a journal's tokens, after the index of its choice."""
    alternatives = zip(journal.alternative_ids, journal.alternative_logprobs, strict=True)
    columns = journal.choices, journal.token_ids, journal.logprobs, journal.alternative_counts, journal.finish_reasons
    for choice, token_id, logprob, count, reason in zip(*columns, strict=True):
        yield choice, Token(token_id, logprob, list(itertools.islice(alternatives, count)), _FINISH_REASONS[reason])


def read_batches(journal: Journal, requests: Sequence[Request]) -> Iterator[tuple[Batch, int]]:
    """Yield each of a journal's batches, with its time in milliseconds. `requests` has one entry for each choice."""
    tokens = read_tokens(journal)
    for size, milliseconds in zip(journal.batch_sizes, journal.batch_milliseconds, strict=True):
        yield [(requests[choice], token) for choice, token in itertools.islice(tokens, size)], milliseconds
