"""The vision tower of Qwen3.5, in which all patches of an image attend to each other."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl
from transformers.models.qwen3_5 import configuration_qwen3_5, modeling_qwen3_5

from stagewise_stage.vision.vision_tower import PatchProjection, VisionTower


class Qwen35Tower(VisionTower):
    """The adapter for Qwen3.5. The models with experts have the same tower as the dense ones."""

    prefix = "model."

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__(config, processor)
        vision = {key: value for key, value in config["vision_config"].items() if key != "model_type"}
        self.vision_config = configuration_qwen3_5.Qwen3_5VisionConfig.from_dict(vision, attn_implementation="sdpa")
        self._processor = image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil(**processor)
        with torch.device("meta"):
            self.visual = modeling_qwen3_5.Qwen3_5VisionModel(self.vision_config)
        self.visual.patch_embed.add_module("proj", PatchProjection(self.visual.patch_embed.proj))

    def forward(self, image: Image.Image) -> Tensor:
        inputs = self._processor([image], return_tensors="pt")
        patches = self.on_device(inputs["pixel_values"])
        embeddings: Tensor = self.visual(patches, grid_thw=inputs["image_grid_thw"].to(patches.device)).pooler_output
        return embeddings

    def patches_at_once(self, tokens: int) -> int:
        return tokens * int(self.vision_config.spatial_merge_size) ** 2
