"""Writes the prompt that asks a model of code for the text between a prefix and a suffix."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

# These end the middle in some families, though their configs list only the token that ends a chat's turn.
_END_MARKERS: Final = "<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<fim_pad>", "<file_sep>"


@dataclass(frozen=True)
class FillInFormat:
    """The special tokens that one family puts before the prefix, before the suffix, and before the middle."""

    before_prefix: str
    before_suffix: str
    before_middle: str | None  # A family without it puts the suffix first, so that the middle continues the prefix.

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens of a prompt."""
        return tuple(each for each in (self.before_prefix, self.before_suffix, self.before_middle) if each)

    @property
    def stop_markers(self) -> tuple[str, ...]:
        """The special tokens that end the middle, beside the model's usual ones."""
        return self.markers + _END_MARKERS

    def prompt(self, prefix: str, suffix: str) -> str:
        """Return the text of the prompt, in which special tokens appear by name."""
        if self.before_middle is None:
            return f"{self.before_suffix}{suffix}{self.before_prefix}{prefix}"
        return f"{self.before_prefix}{prefix}{self.before_suffix}{suffix}{self.before_middle}"


_FORMATS: Final = (
    FillInFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma and Granite 4.
    FillInFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3.
    FillInFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM.
    FillInFormat(
        "<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"
    ),  # DeepSeek.
    FillInFormat("[PREFIX]", "[SUFFIX]", None),  # Mistral.
)


def find_format(added_tokens: Collection[str]) -> FillInFormat | None:
    """Return the format whose markers are all among a tokenizer's added tokens, if there is one."""
    return next((each for each in _FORMATS if all(marker in added_tokens for marker in each.markers)), None)
