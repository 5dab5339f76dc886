"""Works out how each family scales and cuts an image, and so how many embeddings the image gives.

The router needs that number to write a prompt, and has no torch with which to ask the family's image processor. The
arithmetic here rounds exactly as those processors do. Their settings come from preprocessor_config.json.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Final, Literal, NamedTuple, Self

import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.errors import StagewiseError
from stagewise_proto.image_files import BadImage, ImageSize

_IDEFICS_LONGEST_SIDE = 4096
_QWEN_MOST_ASPECT_RATIO = 200


class Grid(NamedTuple):
    """The rows and columns of an image's tiles, or in a family without tiles, those of its embeddings."""

    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns


def _setting(*spellings: str, default: Any) -> Any:
    """Declare a setting that a file may have under any of these names. A dot leads into a nested object."""
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*name.split(".")) for name in spellings)))


class ImageGeometry(BaseModel, ABC):
    """The settings of a family's image processor that decide an image's embeddings."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)
    adjustable: ClassVar[frozenset[str]]  # The settings with which an operator may trade detail for speed.

    do_resize: Literal[True] = True

    @abstractmethod
    def grid(self, size: ImageSize) -> Grid:
        """Return the grid of an image of this size. Raise a BadImage if the family cannot take it."""

    def tokens(self, size: ImageSize) -> int:
        """Return how many embeddings an image of this size gives."""
        return self.grid(size).cells

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """A number of embeddings that no image exceeds."""


class TiledGeometry(ImageGeometry):
    """Cuts an image into square tiles. If there are several, one more tile shows the whole image."""

    tile_tokens: PositiveInt  # This follows from config.json.

    def tokens(self, size: ImageSize) -> int:
        return self._tokens_of(self.grid(size).cells)

    def _tokens_of(self, tiles: int) -> int:
        return self.tile_tokens * (tiles + 1 if tiles > 1 else 1)


class Idefics3Geometry(TiledGeometry):
    """Scales an image's longer side to a fixed length, and then stretches both sides to whole tiles."""

    adjustable = frozenset(["size", "do_image_splitting"])

    longest_edge: PositiveInt = _setting("size.longest_edge", default=1456)
    tile_side: PositiveInt = _setting("max_image_size.longest_edge", default=364)
    do_image_splitting: bool = True

    def grid(self, size: ImageSize) -> Grid:
        if not self.do_image_splitting:
            return Grid(1, 1)
        height, width = _with_longer_side(size, self.longest_edge)
        if size.width >= size.height:
            height += height % 2
        else:
            width += width % 2
        scaled = ImageSize(max(height, 1), max(width, 1))
        if max(scaled) > _IDEFICS_LONGEST_SIDE:
            scaled = ImageSize(*(max(side, 1) for side in _with_longer_side(scaled, _IDEFICS_LONGEST_SIDE)))
        height, width = _with_longer_side(scaled, ceil_div(max(scaled), self.tile_side) * self.tile_side)
        return Grid(max(1, ceil_div(height, self.tile_side)), max(1, ceil_div(width, self.tile_side)))

    @property
    def most_tokens(self) -> int:
        # A tall image's width is rounded up to an even number, which may make it the longer side.
        even_edge = self.longest_edge + self.longest_edge % 2
        return self._tokens_of(ceil_div(min(even_edge, _IDEFICS_LONGEST_SIDE), self.tile_side) ** 2)


def _with_longer_side(size: ImageSize, length: int) -> ImageSize:
    """Scale a size so that its longer side has this length. The other side is rounded down."""
    aspect_ratio = size.width / size.height
    if size.width >= size.height:
        return ImageSize(int(length / aspect_ratio), length)
    return ImageSize(length, int(length * aspect_ratio))


class Llama4Geometry(TiledGeometry):
    """Puts an image in the corner of the canvas of tiles that suits it best."""

    adjustable = frozenset(["max_patches", "resize_to_max_canvas"])

    tile_side: PositiveInt = _setting("size.height", default=336)
    max_patches: PositiveInt = 16  # Despite its name, this counts tiles.
    resize_to_max_canvas: bool = False
    image_mean: tuple[float, float, float] = 0.5, 0.5, 0.5
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = 0.5, 0.5, 0.5
    rescale_factor: PositiveFloat = 1 / 255
    resample: Literal[2] = 2  # Pillow's number for bilinear.
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    def grid(self, size: ImageSize) -> Grid:
        """Choose the canvas that is the tightest fit. If none holds the image, choose one that shrinks it least."""
        most = self.max_patches
        grids = [Grid(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
        scales = {
            grid: min(grid.rows * self.tile_side / size.height, grid.columns * self.tile_side / size.width)
            for grid in grids
        }
        large_enough = [scale for scale in scales.values() if scale >= 1]
        best = min(large_enough) if large_enough and not self.resize_to_max_canvas else max(scales.values())
        return min((grid for grid in grids if scales[grid] == best), key=lambda grid: grid.cells)

    def scaled_size(self, size: ImageSize) -> ImageSize:
        """Return an image's size on its canvas. It keeps its shape, and by default grows to one tile at most."""
        height, width = (count * self.tile_side for count in self.grid(size))
        if not self.resize_to_max_canvas:
            height, width = min(max(size.height, self.tile_side), height), min(max(size.width, self.tile_side), width)
        height_scale, width_scale = height / size.height, width / size.width
        if width_scale < height_scale:
            height = min(math.floor(size.height * width_scale), height)
        else:
            width = min(math.floor(size.width * height_scale), width)
        return ImageSize(max(height, 1), max(width, 1))

    @property
    def most_tokens(self) -> int:
        return self._tokens_of(self.max_patches)


class QwenGeometry(ImageGeometry):
    """Keeps an image's size, rounded to whole embeddings, unless its area is outside two bounds."""

    adjustable = frozenset(["min_pixels", "max_pixels", "size"])

    min_pixels: PositiveInt = _setting("min_pixels", "size.shortest_edge", default=56 * 56)
    max_pixels: PositiveInt = _setting("max_pixels", "size.longest_edge", default=28 * 28 * 1280)
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2

    def grid(self, size: ImageSize) -> Grid:
        if max(size) / min(size) > _QWEN_MOST_ASPECT_RATIO:
            raise BadImage(f"One side is over {_QWEN_MOST_ASPECT_RATIO} times the other. Crop or pad it.")
        side = self.patch_size * self.merge_size
        grid = Grid(round(size.height / side), round(size.width / side))
        area = size.height * size.width
        if grid.cells * side**2 > self.max_pixels:
            shrinkage = math.sqrt(area / self.max_pixels)
            return Grid(*(max(1, math.floor(length / shrinkage / side)) for length in size))
        if grid.cells * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            return Grid(*(math.ceil(length * growth / side) for length in size))
        return grid

    @property
    def most_tokens(self) -> int:
        cells = ceil_div(max(self.min_pixels, self.max_pixels), (self.patch_size * self.merge_size) ** 2)
        # Rounding a thin image's sides up may add a row and a column.
        return cells + 2 * math.ceil(math.sqrt(cells * _QWEN_MOST_ASPECT_RATIO)) + 1


class KimiGeometry(ImageGeometry):
    """Shrinks an image that has too many patches, and pads it to whole embeddings.

    Each setting has transformers' name, and then Moonshot's.
    """

    adjustable = frozenset(["max_patches"])

    max_patches: PositiveInt = _setting("max_patches", "media_proc_cfg.in_patch_limit", default=16384)
    side_patches: PositiveInt = _setting("size.max_height", "media_proc_cfg.patch_limit_on_one_side", default=512)
    patch_size: PositiveInt = _setting("patch_size", "media_proc_cfg.patch_size", default=14)
    merge_size: PositiveInt = _setting("merge_size", "media_proc_cfg.merge_kernel_size", default=2)
    image_mean: tuple[float, float, float] = _setting("image_mean", "media_proc_cfg.image_mean", default=(0.5,) * 3)
    image_std: tuple[float, float, float] = _setting("image_std", "media_proc_cfg.image_std", default=(0.5,) * 3)
    fixed_output_tokens: None = _setting("media_proc_cfg.fixed_output_tokens", default=None)
    resample: Literal[3] = 3  # Pillow's number for bicubic.
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @model_validator(mode="after")
    def _check_spread(self) -> Self:
        if min(self.image_std) <= 0:
            raise ValueError("image_std must be positive")
        return self

    def scaled_size(self, size: ImageSize) -> ImageSize:
        """Return an image's size before it is padded."""
        patches = max(1, size.height // self.patch_size) * max(1, size.width // self.patch_size)
        longest = self.side_patches * self.patch_size
        scale = min(1.0, math.sqrt(self.max_patches / patches), longest / size.height, longest / size.width)
        return ImageSize(*(min(max(1, int(length * scale)), longest) for length in size))

    def grid(self, size: ImageSize) -> Grid:
        return Grid(*(ceil_div(length, self.patch_size * self.merge_size) for length in self.scaled_size(size)))

    @property
    def most_tokens(self) -> int:
        # The limit counts whole patches. The rest of a patch and the padding may add two rows and two columns.
        return ceil_div(self.max_patches, self.merge_size**2) + 4 * (ceil_div(self.side_patches, self.merge_size) + 1)


class KimiK3Geometry(KimiGeometry):
    """Kimi K2.5's geometry, with a higher limit."""

    max_patches: PositiveInt = _setting("max_patches", "media_proc_cfg.in_patch_limit", default=65536)


GEOMETRIES: Final[Mapping[str, type[ImageGeometry]]] = {
    "idefics3": Idefics3Geometry,
    "kimi_k25": KimiGeometry,
    "kimi_k3": KimiK3Geometry,
    "llama4": Llama4Geometry,
    "qwen3_5": QwenGeometry,
    "qwen3_5_moe": QwenGeometry,
}


def geometry_of(config: Mapping[str, Any], processor: Mapping[str, Any]) -> ImageGeometry:
    """Return the geometry of a model of one of those types, from its config.json and its processor's settings."""
    settings = {name: value for name, value in processor.items() if value is not None}
    kind = GEOMETRIES[config["model_type"]]
    try:
        if issubclass(kind, TiledGeometry):
            settings["tile_tokens"] = _tile_tokens(config)
        return kind.model_validate(settings)
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise StagewiseError(f"The settings of its image processor cannot be served ({faults}).") from error
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise StagewiseError(f"The vision_config in its config.json is incomplete ({error!r}).") from error


def _tile_tokens(config: Mapping[str, Any]) -> int:
    """Return a tile's embeddings, each of which stands for a square of patches. The defaults are transformers'."""
    vision = config["vision_config"]
    if config["model_type"] == "llama4":
        patches = vision.get("image_size", 448) // vision.get("patch_size", 14)
        return int(patches * vision.get("pixel_shuffle_ratio", 0.5)) ** 2
    patches = vision.get("image_size", 224) // vision.get("patch_size", 32)
    return int(patches // config.get("scale_factor", 2)) ** 2
