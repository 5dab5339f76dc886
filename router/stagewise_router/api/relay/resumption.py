"""Starts a reply's journal, and puts a new generation in the state that a journal describes."""

import hashlib
from array import array

from stagewise_proto.v1.journal_pb2 import Journal
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.generation import Generation
from stagewise_router.api.prompt_checks import check_token_ids
from stagewise_router.api.relay.journals import damaged_journal, read_tokens
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.engine.engine import Engine
from stagewise_router.requests.request import FinishReason
from stagewise_router.text.model_text import ModelText

_VOCABULARY_SAMPLES = 64
_DIGEST_BYTES = 8


def first_note(identity: ReplyIdentity, generation: Generation) -> bytes:
    """Return the start of a reply's journal, which has everything that this router has chosen for it."""
    journal = Journal(
        secret=identity.secret,
        created=identity.created,
        seeds=[choice.request.sampling.seed for choice in generation.choices],
        vocabulary=vocabulary_digest(generation.engine, generation.text),
        stored_items=identity.stored_items,
    )
    return journal.SerializeToString()


def resume(generation: Generation, journal: Journal) -> None:
    """Give each choice's request its seed and its tokens so far. Do it on a thread, before any grammar is compiled."""
    requests = [choice.request for choice in generation.choices]
    if len(journal.seeds) != len(requests):
        raise damaged_journal()
    if journal.vocabulary != vocabulary_digest(generation.engine, generation.text):
        raise _mismatch("has another vocabulary")

    vocab_size = generation.engine.pipeline.plan.model.vocab_size
    check_token_ids(journal.token_ids, vocab_size, "journal")
    check_token_ids(journal.alternative_ids, vocab_size, "journal")
    max_model_len = generation.engine.pipeline.max_model_len
    outputs = [array("i") for _ in requests]
    finish_reasons: list[FinishReason | None] = [None] * len(requests)
    for index, token in read_tokens(journal):
        if index >= len(requests) or finish_reasons[index]:
            raise damaged_journal()
        if len(token.alternatives) > requests[index].sampling.top_logprobs:
            raise damaged_journal()
        outputs[index].append(token.id)
        finish_reasons[index] = token.finish_reason

    for request, seed, output, finish_reason in zip(requests, journal.seeds, outputs, finish_reasons, strict=True):
        request.resume(seed, output, finish_reason)
        room = min(request.token_limit, max_model_len) - len(request.tokens)
        needed_room = 0 if finish_reason else 1  # One that is to go on needs room for its next token.
        if room < needed_room:
            raise _mismatch("allows it fewer tokens")
    generation.score_prompts_again()


def vocabulary_digest(engine: Engine, text: ModelText) -> bytes:
    """Return a digest of some tokens from all over the vocabulary. It does not depend on any library's version."""
    size = engine.pipeline.plan.model.vocab_size
    samples = (text.token_bytes(size * part // _VOCABULARY_SAMPLES) for part in range(_VOCABULARY_SAMPLES))
    special = b"%a %d" % (sorted(text.eos_ids), len(text.tokenizer.added))
    return hashlib.sha256(b"\0".join([*samples, special])).digest()[:_DIGEST_BYTES]


def _mismatch(difference: str) -> ApiError:
    message = f"This router {difference} than the one that began the reply. Give replicas the same model and flags."
    return ApiError(message, 409, code="replica_mismatch")
