"""Writes the prompt of a conversation that has images."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagewise_proto.image_files import ImageSize
from stagewise_router.media.image_markup import EmbeddingRows
from stagewise_router.media.model_vision import ModelVision
from stagewise_router.requests.prompt_images import ImageRun, PromptImage
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, PromptPart, Renderer

# The roles whose images are written into the text of their messages, in each attempt at rendering. Templates know
# best where a user's image goes, but many would print a tool's as JSON, and some take no list of parts at all.
_INLINED_ROLES = (), ("tool",), ("tool", "user", "system", "developer", "assistant")


@dataclass(frozen=True)
class CheckedImage:
    """An image that can be decoded, and that the model can take."""

    file: bytes = field(repr=False)
    digest: bytes
    size: ImageSize


class ImagePrompt(NamedTuple):
    """A prompt's token ids, with the place of each of its images."""

    tokens: list[int]
    images: list[PromptImage]


class ImagePromptWriter:
    """Renders a conversation, and spells out each image where the chat template has left its placeholder.

    A message's content may be a list of parts. Each is {"type": "text", "text": ...}, or {"type": "image"} for the
    next of the images.
    """

    def __init__(self, vision: ModelVision, renderer: Renderer, added_tokens: Mapping[str, int]) -> None:
        self._geometry = vision.geometry
        self._markup = vision.markup
        self._renderer = renderer
        self._pad_id = added_tokens[vision.markup.pad]

    def write(
        self, chat: Conversation, images: Sequence[CheckedImage], check_text: Callable[[str], None]
    ) -> ImagePrompt:
        """Return the prompt. `check_text` sees its text before that is tokenized, and may refuse it."""
        parts = self._render(chat, images)
        check_text("".join(part for part in parts if isinstance(part, str)))

        prompt = ImagePrompt([], [])
        pending: list[PromptPart] = []  # The text since the last embedding. It is tokenized as one.
        for part in parts:
            if not isinstance(part, CheckedImage):
                pending.append(part)
                continue
            grid = self._geometry.grid(part.size)
            runs: list[ImageRun] = []
            for piece in self._markup.spell(part.size, grid, self._geometry.tokens(part.size)):
                if isinstance(piece, EmbeddingRows):
                    prompt.tokens.extend(self._renderer.encode(pending))
                    pending = []
                    runs.append(ImageRun(len(prompt.tokens), sum(run.length for run in runs), piece.length))
                    prompt.tokens.extend([self._pad_id] * piece.length)
                else:
                    pending.append(piece)
            rotary_grid = grid if self._markup.has_position_axes else None
            prompt.images.append(PromptImage(part.file, part.digest, runs, rotary_grid))
        prompt.tokens.extend(self._renderer.encode(pending))
        return prompt

    def _render(self, chat: Conversation, images: Sequence[CheckedImage]) -> list[PromptPart | CheckedImage]:
        """Return the rendered prompt, with each image in its place."""
        *first_attempts, last_attempt = _INLINED_ROLES
        for inlined_roles in first_attempts if self._markup.placeholder else ():
            try:
                return self._render_with(chat, images, inlined_roles)
            except ChatFormatError:
                continue
        return self._render_with(chat, images, last_attempt)

    def _render_with(
        self, chat: Conversation, images: Sequence[CheckedImage], inlined_roles: Sequence[str]
    ) -> list[PromptPart | CheckedImage]:
        """Render once. An image in the text of a message is marked by a random name, which no client can write."""
        markup = self._markup
        remaining = iter(images)
        by_name: dict[str, CheckedImage] = {}
        listed: list[CheckedImage] = []  # Those that the template gets as parts.

        def inlined(part: Mapping[str, Any]) -> str:
            if part["type"] == "text":
                return str(part["text"])
            name = secrets.token_hex(16)
            by_name[name] = next(remaining)
            return markup.before + name + markup.after

        messages = []
        for message in chat.messages:
            content = message["content"]
            if isinstance(content, list) and message["role"] in inlined_roles:
                content = "".join(map(inlined, content))
            elif isinstance(content, list):
                listed += [next(remaining) for part in content if part["type"] == "image"]
            messages.append(message | {"content": content})

        rendered = list(self._renderer.render(replace(chat, messages=messages)))
        # With no image left to the template, its placeholder can only be a client's text, and stays that.
        marks = [*by_name, markup.placeholder] if listed else list(by_name)
        pattern = re.compile(f"({'|'.join(map(re.escape, marks))})")
        parts = list(_split(rendered, pattern))
        found = [part for part in parts if part in marks]
        if sorted(found) != sorted([*by_name, *[markup.placeholder] * len(listed)]):
            raise ChatFormatError(
                "The model's chat template leaves out or repeats a message that has an image. "
                "Move the image into a user's message."
            )
        in_order = iter(listed)
        return [(by_name.get(str(part)) or next(in_order)) if part in marks else part for part in parts]


def _split(parts: Sequence[PromptPart], marks: re.Pattern[str]) -> Iterator[PromptPart]:
    """Cut the texts among a prompt's parts, so that each mark is a part of its own."""
    for part in parts:
        if isinstance(part, str):
            yield from filter(None, marks.split(part))
        else:
            yield part
