"""The vision tower of Kimi K2.5 (MoonViT), in which all patches of an image attend to each other.

Checkpoints have Moonshot's names for its settings and tensors, which are translated here into those of transformers.
"""

import re
from collections.abc import Mapping
from typing import Any, Final

import torch
from PIL import Image
from torch import Tensor
from transformers.models.kimi_k25 import configuration_kimi_k25, modeling_kimi_k25

from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import KimiGeometry
from stagewise_stage.vision import pixels
from stagewise_stage.vision.vision_tower import PatchProjection, VisionTower
from stagewise_stage.weights.factory import Weights

# Each pattern in the name of a parameter, with what a checkpoint has in its place. They apply in this order.
_STORED_NAMES: Final = {
    r"^vision_tower\.layers\.": "vision_tower.encoder.blocks.",
    r"^vision_tower\.final_": "vision_tower.encoder.final_",
    r"\.(norm|fc)1\.": r".\g<1>0.",
    r"\.(norm|fc)2\.": r".\g<1>1.",
    r"\.attn\.[qkv]_proj\.": ".wqkv.",
    r"\.attn\.proj\.": ".wo.",
    r"\.position_embeddings$": ".weight",
    r"\.in_proj\.": ".proj.0.",
    r"\.out_proj\.": ".proj.2.",
}
_FUSED_PART = re.compile(r"\.attn\.([qkv])_proj\.")
_FUSED_ORDER = "qkv"


class KimiK25Tower(VisionTower):
    """The adapter for Kimi K2.5."""

    geometry: KimiGeometry

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__(config, processor)
        vision = {re.sub("^(vt|init)_", "", key): value for key, value in config["vision_config"].items()}
        vision.pop("model_type", None)
        vision.pop("_attn_implementation", None)
        sections = {"vision_config": vision, "text_config": {"hidden_size": config["text_config"]["hidden_size"]}}
        whole = configuration_kimi_k25.Kimi_K25Config.from_dict(sections, attn_implementation="sdpa")
        self.vision_config = whole.vision_config
        whole.projection_hidden_size = self.vision_config.hidden_size
        whole.projection_layer_norm_eps = vision.get("projector_ln_eps", config.get("projection_layer_norm_eps", 1e-5))
        with torch.device("meta"):
            self.vision_tower = modeling_kimi_k25.Kimi_K25VisionModel(self.vision_config)
            self.mm_projector = modeling_kimi_k25.Kimi_K25MultimodalProjection(whole)
        self.vision_tower.patch_embed.add_module("proj", PatchProjection(self.vision_tower.patch_embed.proj))

    def forward(self, image: Image.Image) -> Tensor:
        size = ImageSize(image.height, image.width)
        scaled = pixels.scaled(image, self.geometry.scaled_size(size), "bicubic")
        patches, grid = pixels.kimi_patches(scaled, self.geometry)
        patches = self.on_device(patches)
        merged = self.vision_tower(patches, grid_thw=torch.tensor([[1, *grid]], device=patches.device)).pooler_output
        embeddings: Tensor = self.mm_projector(merged).squeeze(1)
        return embeddings

    def patches_at_once(self, tokens: int) -> int:
        return tokens * self.geometry.merge_size**2

    def stored_name(self, name: str) -> str:
        for pattern, replacement in _STORED_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def read_matrix(self, weights: Weights, name: str, outputs: int, inputs: int) -> Tensor:
        if not (part := _FUSED_PART.search(name)):
            return super().read_matrix(weights, name, outputs, inputs)
        return self._part_of(super().read_matrix(weights, name, len(_FUSED_ORDER) * outputs, inputs), part[1])

    def read_tensor(self, weights: Weights, name: str, *shape: int) -> Tensor:
        if not (part := _FUSED_PART.search(name)):
            return super().read_tensor(weights, name, *shape)
        return self._part_of(super().read_tensor(weights, name, len(_FUSED_ORDER) * shape[0]), part[1])

    def _part_of(self, fused: Tensor, part: str) -> Tensor:
        """Return the queries', keys' or values' rows. Moonshot's RoPE pairs neighbours, and the library's halves."""
        rows = fused.chunk(len(_FUSED_ORDER))[_FUSED_ORDER.index(part)]
        if part != "v":
            rows = rows.unflatten(0, (self.vision_config.num_attention_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return rows.clone()
