"""What each family's adapter provides, and how its modules get their weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from stagewise_proto.errors import StagewiseError
from stagewise_proto.image_files import ImageSize
from stagewise_proto.image_geometry import geometry_of
from stagewise_stage.weights.factory import Weights

# Tiles do not see each other, so they go through a tower a few at a time. That bounds the memory.
TILES_AT_ONCE = 4
TRIAL_SIZE = ImageSize(64, 64)  # That of the image which tests a new tower.
# At its peak, a layer holds this many vectors of the tower's width for each patch, beside two of its MLP's width. Some
# are in float32 even in a 16-bit tower, and count twice.
_LIVE_VECTORS = 16


class PatchProjection(nn.Module):
    """Takes the place of a convolution whose every input is just one patch, and so is a single matrix product.

    Without cuDNN, a GPU would run that convolution once for each patch.
    """

    def __init__(self, convolution: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        """Return [patches, outputs]."""
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class VisionTower(nn.Module, ABC):
    """A family's image processor, vision tower and projector. Calling it turns an image into [tokens, hidden size].

    A subclass makes its modules on the meta device, where they take no memory, and `load` gives them their weights.
    """

    prefix: ClassVar[str] = ""  # What precedes the name of one of its parameters in a checkpoint.

    vision_config: Any  # The subclass sets this to the library's config of the tower.

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any]) -> None:
        super().__init__()
        self.geometry = geometry_of(config, processor)

    @abstractmethod
    def forward(self, image: Image.Image) -> Tensor:
        """Return the embeddings of an RGB image, in the order of their tokens."""

    @abstractmethod
    def patches_at_once(self, tokens: int) -> int:
        """Return how many patches go through the tower together, for an image of so many embeddings."""

    def trial(self) -> tuple[Tensor, int]:
        """Encode a small image. Return its embeddings, and how many of them the router would expect."""
        return self(Image.new("RGB", TRIAL_SIZE)), self.geometry.tokens(TRIAL_SIZE)

    def working_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """Estimate the memory that an image of so many embeddings takes on its way through the tower."""
        patch_values = _LIVE_VECTORS * self.vision_config.hidden_size + 2 * self.vision_config.intermediate_size
        return int(self.patches_at_once(tokens) * patch_values * dtype.itemsize)

    def stored_tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Read every parameter, and return it under its own name. A quantized matrix is expanded."""
        is_stored = any(weights.has(self.stored_name(name)) for name, _ in self.named_parameters())
        if not is_stored and not weights.storage.imitate:
            raise StagewiseError("The checkpoint has no weights for its vision tower. Use a complete copy of it.")
        matrices = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, nn.Linear)}
        tensors = {}
        for name, parameter in self.named_parameters():
            if name in matrices:
                tensors[name] = self.read_matrix(weights, name, *parameter.shape)
            else:
                tensors[name] = self.read_tensor(weights, name, *parameter.shape)
        return tensors

    def stored_name(self, name: str) -> str:
        """Return the name that a checkpoint has for a parameter."""
        return self.prefix + name

    def read_matrix(self, weights: Weights, name: str, outputs: int, inputs: int) -> Tensor:
        """Read the weight of a linear layer."""
        return weights.dense(self.stored_name(name).removesuffix(".weight"), outputs, inputs)

    def read_tensor(self, weights: Weights, name: str, *shape: int) -> Tensor:
        """Read any other parameter."""
        return weights.tensor(self.stored_name(name), *shape)

    def load(self, weights: Weights) -> None:
        """Give the modules their weights, and the tensors that follow from the config, such as RoPE's frequencies."""
        self.load_state_dict(self.stored_tensors(weights), assign=True)
        for module in self.modules():
            if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
                for name, buffer in type(module)(self.vision_config).named_buffers(recurse=False):
                    setattr(module, name, buffer.to(weights.ops.device))
        self.eval().requires_grad_(False)

    def on_device(self, pixels: Tensor) -> Tensor:
        """Return pixel values with the device and the dtype of the weights."""
        return pixels.to(next(self.parameters()))

    def encode_tiles(self, tiles: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Encode [tiles, channels, height, width] a few at a time, and return their embeddings end to end."""
        return torch.cat([encode(self.on_device(some)).flatten(0, 1) for some in tiles.split(TILES_AT_ONCE)])
