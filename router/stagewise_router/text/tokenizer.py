"""Converts between text and token ids, with the model's own vocabulary."""

import re
from collections.abc import Collection
from typing import Any

import tokenizers

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.text import folder_tokenizer, sentencepiece_vocabulary
from stagewise_router.text.bpe import byte_alphabet

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # How SentencePiece writes a token that is one raw byte.


class Tokenizer:
    """The tokenizer of a model in a local folder, with its special tokens."""

    def __init__(self, source: pb.ModelSource) -> None:
        loaded = folder_tokenizer.load(source)
        self._backend = loaded.backend
        decoder = self._backend.decoder
        self._alphabet = byte_alphabet() if decoder and "ByteLevel" in repr(decoder) else None
        added = self._backend.get_added_tokens_decoder()
        self._added_ids = set(added)
        self._special_ids = {i for i, token in added.items() if token.special}
        # The same tokenizer without its added tokens, for `encode_plain`.
        self._plain = tokenizers.Tokenizer(self._backend.model)
        self._plain.normalizer = self._backend.normalizer
        self._plain.pre_tokenizer = self._backend.pre_tokenizer

        self.added: dict[str, int] = {token.content: i for i, token in added.items()}  # Special or not.
        self.named_tokens: dict[str, Any] = loaded.named_tokens  # Such as bos_token.
        self.eos_id: int | None = self.added.get(self.named_tokens.get("eos_token", ""))
        self.source = source
        bos_id = self.added.get(self.named_tokens.get("bos_token", ""))
        self._added_bos_id = bos_id if self._backend.encode("").ids[:1] == [bos_id] else None

    def ordinary_tokens(self) -> dict[str, int]:
        """Return the id of every token that is not an added one."""
        vocabulary: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        return {piece: i for piece, i in vocabulary.items() if i not in self._added_ids}

    def as_json(self) -> str:
        """Return the tokenizer in the format of tokenizer.json."""
        text: str = self._backend.to_str()
        return text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the token ids of `text`. `add_special_tokens` adds those that the model expects, such as BOS.

        A text that itself starts with BOS does not get a second one.
        """
        # The backend's batch methods release the GIL, and its `encode` does not.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and ids[1:2] == [self._added_bos_id]:
            del ids[0]
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Return the token ids of `text`, treating the name of a special token in it as ordinary text."""
        ids: list[int] = self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool = True, keep: Collection[int] = ()) -> str:
        """Return the text of `ids`. The special tokens in `keep` are never skipped."""
        if skip_special_tokens:
            ids = [each for each in ids if each not in self._special_ids or each in keep]
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def piece(self, token_id: int) -> str:
        """Return a token as the vocabulary lists it, or an empty string for an id that it lacks."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that one token stands for, which may be only part of a character."""
        piece = self.piece(token_id)
        if token_id in self._added_ids:
            return piece.encode()
        if self._alphabet and all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace(sentencepiece_vocabulary.SPACE, " ").encode()
