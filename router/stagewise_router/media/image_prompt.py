"""Writes the prompt of a conversation that has images."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagewise_proto.image_files import ImageSize
from stagewise_router.media.image_markup import EmbeddingRows
from stagewise_router.media.model_vision import ModelVision
from stagewise_router.requests.prompt_images import ImageRun, PromptImage
from stagewise_router.text.chat.conversation import ChatFormatError, Conversation, PromptPart, Renderer

# The roles whose messages go to the template as lists of parts, in each attempt at rendering. A template knows best
# where a user's image goes, but many would print a tool's as JSON. A last attempt serves those that take only strings.
_ROLES_WITH_PARTS = ("user", "tool"), ("user",)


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

    In the text of its message, an image is a *mark*: a random word, which no client can write. So it stays in its place
    however the messages are joined or reordered.
    """

    def __init__(self, vision: ModelVision, renderer: Renderer, added_tokens: Mapping[str, int]) -> None:
        self._geometry = vision.geometry
        self._markup = vision.markup
        self._renderer = renderer
        self._pad_id = added_tokens[vision.markup.pad]

    def write(
        self, chat: Conversation, images: Mapping[str, CheckedImage], check_text: Callable[[str], None]
    ) -> ImagePrompt:
        """Return the prompt, given each mark's image. `check_text` may refuse its text before that is tokenized."""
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

    def _render(self, chat: Conversation, images: Mapping[str, CheckedImage]) -> list[PromptPart | CheckedImage]:
        """Return the rendered prompt, with each image in its place."""
        for roles in _ROLES_WITH_PARTS if self._markup.placeholder else ():
            with contextlib.suppress(ChatFormatError):
                return self._render_with(chat, images, roles)
        return self._render_with(chat, images, roles_with_parts=())

    def _render_with(
        self, chat: Conversation, images: Mapping[str, CheckedImage], roles_with_parts: Collection[str]
    ) -> list[PromptPart | CheckedImage]:
        """Render once. Messages of these roles go to the template as lists of parts, and the rest keep their marks."""
        markup = self._markup
        as_parts: list[str] = []  # The marks of the images for which the template is to write its placeholder.

        def finish_message(message: dict[str, Any]) -> dict[str, Any]:
            pieces = _split(message["content"], images) if message["role"] in roles_with_parts else []
            if not any(piece in images for piece in pieces):
                return message
            as_parts.extend(piece for piece in pieces if piece in images)
            parts = [{"type": "image"} if piece in images else {"type": "text", "text": piece} for piece in pieces]
            return message | {"content": parts}

        rendered = list(self._renderer.render(replace(chat, finish_message=finish_message)))
        for text in rendered:
            if isinstance(text, str) and as_parts and text.count(markup.placeholder) > len(as_parts):
                raise ChatFormatError("A client's text has the placeholder too, so the images cannot be found by it.")
        # With no image left to the template, its placeholder can only be a client's text, and stays that.
        marks = {*images, markup.placeholder} if as_parts else set(images)
        pieces = [piece for part in rendered for piece in (_split(part, marks) if isinstance(part, str) else [part])]
        expected = [markup.placeholder if mark in as_parts else mark for mark in images]
        if Counter(piece for piece in pieces if piece in marks) != Counter(expected):
            raise ChatFormatError(
                "The model's chat template leaves out or repeats a message that has an image. "
                "Move the image into a user's message."
            )

        parts: list[PromptPart | CheckedImage] = []
        for piece in pieces:
            if piece not in marks:
                parts.append(piece)
            elif piece == markup.placeholder:
                parts.append(images[as_parts.pop(0)])
            else:
                parts += markup.before, images[str(piece)], markup.after
        return parts


def _split(text: str, marks: Collection[str]) -> list[str]:
    """Cut a text so that each of these marks is a piece of its own. No piece is empty."""
    pieces = [text]
    for mark in marks:  # A regular expression would hold the GIL for all of a long text, and compile anew each time.
        if mark in text:
            pieces = [each for piece in pieces for each in _around(piece, mark)]
    return [piece for piece in pieces if piece]


def _around(text: str, mark: str) -> Iterator[str]:
    first, *others = text.split(mark)
    yield first
    for other in others:
        yield from (mark, other)
