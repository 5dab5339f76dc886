"""Spells out an image in each family's prompt: its embeddings, and the tokens around and between them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Final, NamedTuple

from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import Grid
from stagewise_router.text.chat.conversation import PromptPart, SpecialToken


class EmbeddingRows(NamedTuple):
    """So many tokens that stand for the image's next embeddings."""

    length: int


MarkupPart = PromptPart | EmbeddingRows  # In a family with a chat template, a text may name special tokens.


class ImageMarkup(ABC):
    """How one family writes an image."""

    pad: ClassVar[str]  # The token whose id an embedding has in the prompt.
    placeholder: ClassVar[str] = ""  # What its chat template, if any, writes for an image. `spell` replaces it.
    # What the template writes around that.
    before: ClassVar[str] = ""
    after: ClassVar[str] = ""
    has_position_axes: ClassVar[bool] = False  # Whether RoPE turns an embedding by its row and column.

    @abstractmethod
    def spell(self, size: ImageSize, grid: Grid, tokens: int) -> Iterator[MarkupPart]:
        """Yield what stands for an image of this size and grid, which has so many embeddings in all."""


class PlainMarkup(ImageMarkup):
    """Writes an image as nothing but its embeddings."""

    def spell(self, size: ImageSize, grid: Grid, tokens: int) -> Iterator[MarkupPart]:
        yield EmbeddingRows(tokens)


class QwenMarkup(PlainMarkup):
    """The markup of Qwen3.5."""

    pad = placeholder = "<|image_pad|>"
    before = "<|vision_start|>"
    after = "<|vision_end|>"
    has_position_axes = True


class KimiK25Markup(PlainMarkup):
    """The markup of Kimi K2.5."""

    pad = placeholder = "<|media_pad|>"
    before = "<|media_begin|>image<|media_content|>"
    after = "<|media_end|>\n"


class KimiK3Markup(ImageMarkup):
    """Tells the model an image's size before it was scaled."""

    pad = "<|media_pad|>"

    def spell(self, size: ImageSize, grid: Grid, tokens: int) -> Iterator[MarkupPart]:
        yield from (SpecialToken("<|media_begin|>"), f"image {size.width}x{size.height}")
        yield from (SpecialToken("<|media_content|>"), EmbeddingRows(tokens), SpecialToken("<|media_end|>"))


class Idefics3Markup(ImageMarkup):
    """Names each tile by its row and column, and ends with the tile of the whole image."""

    pad = placeholder = "<image>"
    _FENCE = "<fake_token_around_image>"

    def spell(self, size: ImageSize, grid: Grid, tokens: int) -> Iterator[MarkupPart]:
        tile = _one_tile(grid, tokens)
        if grid.cells > 1:
            for row in range(1, grid.rows + 1):
                for column in range(1, grid.columns + 1):
                    yield from (f"{self._FENCE}<row_{row}_col_{column}>", tile)
                yield "\n"
            yield "\n"
        yield from (f"{self._FENCE}<global-img>", tile, self._FENCE)


class Llama4Markup(ImageMarkup):
    """Separates the tiles and their rows, and ends with the tile of the whole image."""

    pad = "<|patch|>"
    placeholder = "<|image|>"

    def spell(self, size: ImageSize, grid: Grid, tokens: int) -> Iterator[MarkupPart]:
        tile = _one_tile(grid, tokens)
        yield "<|image_start|>"
        if grid.cells > 1:
            row: Sequence[MarkupPart] = [tile, "<|tile_x_separator|>"] * (grid.columns - 1)
            yield from [*row, tile, "<|tile_y_separator|>"] * grid.rows
        yield from ("<|image|>", tile, "<|image_end|>")


def _one_tile(grid: Grid, tokens: int) -> EmbeddingRows:
    return EmbeddingRows(tokens // (grid.cells + 1) if grid.cells > 1 else tokens)


MARKUPS: Final[Mapping[str, type[ImageMarkup]]] = {
    "idefics3": Idefics3Markup,
    "kimi_k25": KimiK25Markup,
    "kimi_k3": KimiK3Markup,
    "llama4": Llama4Markup,
    "qwen3_5": QwenMarkup,
    "qwen3_5_moe": QwenMarkup,
}
