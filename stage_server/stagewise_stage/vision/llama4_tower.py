"""The vision tower of Llama 4, which encodes each tile by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.models.llama4 import configuration_llama4, modeling_llama4

from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import Llama4Geometry
from stagewise_stage.vision import pixels
from stagewise_stage.vision.vision_tower import TILES_AT_ONCE, VisionTower


class Llama4Tower(VisionTower):
    """The adapter for Llama 4."""

    geometry: Llama4Geometry

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__(config, processor)
        whole = configuration_llama4.Llama4Config.from_dict(dict(config), attn_implementation="sdpa")
        self.vision_config = whole.vision_config
        with torch.device("meta"):
            self.vision_model = modeling_llama4.Llama4VisionModel(self.vision_config)
            self.multi_modal_projector = modeling_llama4.Llama4MultiModalProjector(whole)

    def forward(self, image: Image.Image) -> Tensor:
        return self.encode_tiles(
            self.tiles(image), lambda some: self.multi_modal_projector(self.vision_model(some).last_hidden_state)
        )

    def tiles(self, image: Image.Image) -> Tensor:
        """Return the pixel values of an image's tiles. They are worked out in bfloat16, as in transformers."""
        geometry = self.geometry
        side = geometry.tile_side
        size = ImageSize(image.height, image.width)
        grid = geometry.grid(size)
        canvas = ImageSize(grid.rows * side, grid.columns * side)
        tiles = pixels.squares(pixels.scaled(image, geometry.scaled_size(size), "bilinear"), side, canvas)
        if grid.cells > 1:
            tiles = torch.cat([tiles, pixels.scaled(image, ImageSize(side, side), "bilinear")[None]])
        return pixels.normalised(tiles.bfloat16() * geometry.rescale_factor, geometry.image_mean, geometry.image_std)

    def patches_at_once(self, tokens: int) -> int:
        return TILES_AT_ONCE * int(self.vision_model.num_patches)
