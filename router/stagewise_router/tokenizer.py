"""The model's tokenizer, chat template and end-of-sequence tokens."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2
from transformers import AutoTokenizer

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class ChatFormatError(Exception):
    """The messages cannot be put in the model's chat format."""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, source: pb.ModelSource) -> None:
        """`source` is a folder."""
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
            if not self._backend.get_vocab_size(with_added_tokens=False):
                raise ValueError("its vocabulary is empty")
        except Exception as error:  # Each tokenizer format fails in its own way.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise StagewiseError(
                f"Cannot load the tokenizer of {source.name} ({cause}). Check tokenizer.json and tokenizer_config.json."
            ) from error
        decoder = self._backend.decoder
        self._alphabet = _byte_alphabet() if decoder and "ByteLevel" in repr(decoder) else None
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self._added = set(self._backend.get_added_tokens_decoder())

        # The end of a turn is often not the tokenizer's own EOS.
        config = files.read_config(source)
        configs = config, config.get("text_config") or {}, files.read_json(source, "generation_config.json") or {}
        listed = [self._tokenizer.eos_token_id, *(each.get("eos_token_id") for each in configs)]
        ids = (each for entry in listed for each in (entry if isinstance(entry, list) else [entry]))
        self.eos_ids = frozenset(each for each in ids if isinstance(each, int))

    def fewest_tokens(self, characters: int) -> int:
        """A bound that costs nothing, unlike tokenizing megabytes only to refuse them."""
        return characters // self._longest_token

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def encode_chat(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        template = self._tokenizer.chat_template
        if not template:
            raise ChatFormatError("This model has no chat template. Use /v1/completions.")
        if "developer" not in str(template):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ChatFormatError(f"The model's chat template refused these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)  # The template has written BOS if the model wants one.

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be only part of a character."""
        piece: str = self._backend.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._alphabet and all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()
