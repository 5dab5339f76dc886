"""The vision tower of Idefics3 and SmolVLM: SigLIP on each tile, and a projector that merges neighbouring patches."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.models.idefics3 import configuration_idefics3, image_processing_pil_idefics3, modeling_idefics3

from stagewise_proto.image_geometry import Idefics3Geometry
from stagewise_stage.vision.vision_tower import TILES_AT_ONCE, TRIAL_SIZE, VisionTower


class Idefics3Tower(VisionTower):
    """The adapter for Idefics3."""

    prefix = "model."
    geometry: Idefics3Geometry

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__(config, processor)
        whole = configuration_idefics3.Idefics3Config.from_dict(dict(config), attn_implementation="sdpa")
        self.vision_config = whole.vision_config
        self._processor = image_processing_pil_idefics3.Idefics3ImageProcessorPil(**processor)
        with torch.device("meta"):
            self.vision_model = modeling_idefics3.Idefics3VisionTransformer(self.vision_config)
            self.connector = modeling_idefics3.Idefics3Connector(whole)

    def forward(self, image: Image.Image) -> Tensor:
        return self._encode(image)

    def trial(self) -> tuple[Tensor, int]:
        """Encode a single tile, since any image would be scaled up to several."""
        return self._encode(Image.new("RGB", TRIAL_SIZE), do_image_splitting=False), self.geometry.tile_tokens

    def patches_at_once(self, tokens: int) -> int:
        return TILES_AT_ONCE * int(self.vision_config.image_size // self.vision_config.patch_size) ** 2

    def _encode(self, image: Image.Image, **options: Any) -> Tensor:
        (tiles,) = self._processor([image], return_tensors="pt", **options)["pixel_values"]
        return self.encode_tiles(tiles, lambda some: self.connector(self.vision_model(some).last_hidden_state))
