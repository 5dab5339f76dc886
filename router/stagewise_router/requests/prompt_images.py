"""The images in a prompt, and where their embeddings lie among its tokens."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise_proto.image_geometry import Grid


class ImageRun(NamedTuple):
    """Consecutive tokens of a prompt that stand for consecutive embeddings of one image."""

    position: int
    first_embedding: int
    length: int


@dataclass(frozen=True, eq=False)
class PromptImage:
    """One image at one place in a prompt."""

    file: bytes = field(repr=False)  # As the client sent it. After a lost stage, the embeddings are made of it again.
    digest: bytes  # The SHA-256 hash of the file.
    runs: Sequence[ImageRun]  # In order. A tiled image has one for each tile, with ordinary tokens between them.
    grid: Grid | None = None  # The rows and columns of its embeddings, if RoPE turns them by those.

    @property
    def start(self) -> int:
        """The position of its first embedding."""
        return self.runs[0].position

    @property
    def end(self) -> int:
        """The position after its last embedding."""
        return self.runs[-1].position + self.runs[-1].length

    @property
    def tokens(self) -> int:
        """How many embeddings it has."""
        return self.runs[-1].first_embedding + self.runs[-1].length

    def overlaps(self, start: int, end: int) -> bool:
        """Say whether any of the positions from `start` to `end - 1` lies between its first embedding and its last."""
        return start < self.end and self.start < end

    def runs_within(self, start: int, end: int) -> Iterator[ImageRun]:
        """Yield the parts of its runs that lie at the positions from `start` to `end - 1`."""
        for position, first_embedding, length in self.runs:
            first, stop = max(start, position), min(end, position + length)
            if first < stop:
                yield ImageRun(first, first_embedding + first - position, stop - first)


def rotary_positions(images: Sequence[PromptImage], start: int, end: int) -> "array[int]":
    """Return the time, height and width of each position from `start` to `end - 1`, end to end.

    A token of text has the same number on all three axes. An image's embeddings share one time, and count their rows
    and columns from there. The text after it goes on from the largest of those, and so falls behind its positions.
    """
    axes = array("i")
    position = start
    lag = 0
    for image in images:
        if image.grid is None or image.start >= end:
            continue
        time = image.start - lag
        if position < image.end:
            axes += _on_every_axis(position - lag, time)
            for index in range(max(position, image.start) - image.start, min(end, image.end) - image.start):
                row, column = divmod(index, image.grid.columns)
                axes.extend((time, time + row, time + column))
            position = image.end
        lag += image.tokens - max(image.grid)
    return axes + _on_every_axis(position - lag, end - lag)


def _on_every_axis(start: int, end: int) -> "array[int]":
    return array("i", [axis for number in range(start, end) for axis in (number, number, number)])
