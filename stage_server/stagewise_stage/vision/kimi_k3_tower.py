"""The vision tower of Kimi K3. transformers has no class for it, so its modules are written out here.

It is K2.5's MoonViT with RMS norms, no biases, and attention that is wider than the hidden state.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from stagewise_kernels.layout import Rotation
from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import Grid, KimiGeometry
from stagewise_stage.vision import pixels
from stagewise_stage.vision.vision_tower import PatchProjection, VisionTower

_ROPE_THETA = 10000.0
_NORM_EPS = torch.finfo(torch.float32).eps  # Moonshot's code leaves it to torch, which takes this for 16 bits too.
_CHANNELS = 3


class MoonVitConfig(BaseModel):
    """The vision_config of Kimi K3. Of its choices, only the published ones are served."""

    hidden_size: PositiveInt = Field(validation_alias="vt_hidden_size")
    intermediate_size: PositiveInt = Field(validation_alias="vt_intermediate_size")
    vt_num_hidden_layers: PositiveInt
    vt_num_attention_heads: PositiveInt
    qkv_hidden_size: PositiveInt
    patch_size: PositiveInt = 14
    init_pos_emb_height: PositiveInt = 64
    init_pos_emb_width: PositiveInt = 64
    projector_ln_eps: PositiveFloat = 1e-5
    pos_emb_interpolation_mode: Literal["bilinear"] = "bilinear"
    activation_func: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    norm_type: Literal["rmsnorm"] = "rmsnorm"
    mlp_type: Literal["mlp2"] = "mlp2"
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"
    mm_projector_type: Literal["patchmergerv2"] = "patchmergerv2"
    attn_bias: Literal[False] = False
    linear_bias: Literal[False] = False
    patch_embed_proj_bias: Literal[False] = False


class MoonVitBlock(nn.Module):
    """One layer of the tower, in which all patches of an image attend to each other."""

    def __init__(self, config: MoonVitConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self._heads = config.vt_num_attention_heads
        self.norm0 = nn.RMSNorm(hidden, _NORM_EPS)
        self.wqkv = nn.Linear(hidden, 3 * config.qkv_hidden_size, bias=False)
        self.wo = nn.Linear(config.qkv_hidden_size, hidden, bias=False)
        self.norm1 = nn.RMSNorm(hidden, _NORM_EPS)
        self.mlp = nn.ModuleDict({"fc0": nn.Linear(hidden, inner, False), "fc1": nn.Linear(inner, hidden, False)})

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Return the next hidden state of [patches, hidden size]."""
        queries, keys, values = self.wqkv(self.norm0(x)).view(len(x), 3, self._heads, -1).unbind(1)
        queries, keys = (rotation.apply(each).to(x.dtype) for each in (queries, keys))
        queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        x = x + self.wo(attended[0].transpose(0, 1).flatten(1))
        hidden: Tensor = x + self.mlp["fc1"](functional.gelu(self.mlp["fc0"](self.norm1(x)), approximate="tanh"))
        return hidden


class KimiK3Tower(VisionTower):
    """The adapter for Kimi K3."""

    geometry: KimiGeometry

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__(config, processor)
        vision = self.vision_config = MoonVitConfig.model_validate(config["vision_config"])
        hidden, text_hidden = vision.hidden_size, config["text_config"]["hidden_size"]
        merged = hidden * self.geometry.merge_size**2
        with torch.device("meta"):
            self.patch_proj = PatchProjection(nn.Conv2d(_CHANNELS, hidden, vision.patch_size, bias=False))
            self.places = nn.Parameter(torch.empty(vision.init_pos_emb_height, vision.init_pos_emb_width, hidden))
            self.blocks = nn.ModuleList(MoonVitBlock(vision) for _ in range(vision.vt_num_hidden_layers))
            self.final_layernorm = nn.RMSNorm(hidden, _NORM_EPS)
            self.proj = nn.Sequential(
                nn.Linear(merged, merged, False), nn.GELU(), nn.Linear(merged, text_hidden, False)
            )
            self.post_norm = nn.RMSNorm(text_hidden, vision.projector_ln_eps)

    def forward(self, image: Image.Image) -> Tensor:
        height, width = self.geometry.scaled_size(ImageSize(image.height, image.width))
        scaled = image.resize((width, height), Image.Resampling.BICUBIC)
        patches, grid = pixels.kimi_patches(pixels.as_tensor(scaled), self.geometry)
        x = self.patch_proj(self.on_device(patches))
        places = functional.interpolate(self.places.permute(2, 0, 1)[None], tuple(grid), mode="bilinear")
        x = x + places[0].flatten(1).T
        rotation = self._rotation(grid, x.device)
        for block in self.blocks:
            x = block(x, rotation)
        side = self.geometry.merge_size
        squares = self.final_layernorm(x).reshape(grid.rows // side, side, grid.columns // side, side, -1)
        embeddings: Tensor = self.post_norm(self.proj(squares.transpose(1, 2).flatten(2).flatten(0, 1)))
        return embeddings

    def patches_at_once(self, tokens: int) -> int:
        return tokens * self.geometry.merge_size**2

    def stored_name(self, name: str) -> str:
        if name == "places":
            return "vision_tower.patch_embed.pos_emb.weight"
        if name == "patch_proj.weight":
            return "vision_tower.patch_embed.proj.weight"
        return f"mm_projector.{name}" if name.startswith(("proj.", "post_norm.")) else f"vision_tower.encoder.{name}"

    def _rotation(self, grid: Grid, device: torch.device) -> Rotation:
        """Return the RoPE of every patch. Its pairs of channels turn by the patch's column and row, alternately."""
        head_size = self.vision_config.qkv_hidden_size // self.vision_config.vt_num_attention_heads
        frequencies = 1 / _ROPE_THETA ** (torch.arange(0, head_size, 4, device=device) / head_size)
        patches = torch.arange(grid.cells, device=device)
        places = torch.stack([patches % grid.columns, patches // grid.columns], 1)
        angles = (places[:, None] * frequencies[:, None]).flatten(1)
        return Rotation(angles.cos(), angles.sin(), interleaved=True)
