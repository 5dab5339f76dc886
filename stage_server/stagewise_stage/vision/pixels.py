"""Scales and pads pixels, for the families for which transformers has no image processor without torchvision."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import Grid, KimiGeometry

_WHITE = 255


def as_tensor(image: Image.Image) -> Tensor:
    """Return an image as uint8 [channels, height, width]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def scaled(image: Image.Image, size: ImageSize, mode: str) -> Tensor:
    """Return an image at another size, as uint8 [channels, height, width]. torchvision makes this same call."""
    pixels = as_tensor(image)
    if (image.height, image.width) == size:
        return pixels
    return functional.interpolate(pixels[None], tuple(size), mode=mode, antialias=True)[0]


def squares(pixels: Tensor, side: int, canvas: ImageSize) -> Tensor:
    """Put pixels in the top left of a black canvas, and cut that row by row into [squares, channels, side, side]."""
    channels, height, width = pixels.shape
    padded = functional.pad(pixels, (0, canvas.width - width, 0, canvas.height - height))
    cut = padded.reshape(channels, canvas.height // side, side, canvas.width // side, side)
    return cut.permute(1, 3, 0, 2, 4).flatten(0, 1)


def normalised(pixels: Tensor, mean: tuple[float, ...], spread: tuple[float, ...]) -> Tensor:
    """Shift and scale each channel of [..., channels, height, width], in the dtype that it has."""
    return (pixels - pixels.new_tensor(mean)[:, None, None]) / pixels.new_tensor(spread)[:, None, None]


def kimi_patches(pixels: Tensor, geometry: KimiGeometry) -> tuple[Tensor, Grid]:
    """Pad a scaled image to whole embeddings. Return the values of its patches, and their rows and columns."""
    side, merged = geometry.patch_size, geometry.merge_size
    grid = Grid(*(ceil_div(length, side * merged) * merged for length in pixels.shape[1:]))
    patches = squares(pixels, side, ImageSize(grid.rows * side, grid.columns * side)).float() / _WHITE
    return normalised(patches, geometry.image_mean, geometry.image_std), grid
