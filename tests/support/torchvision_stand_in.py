"""Gets at transformers' image processors, two of which need torchvision.

torchvision has no build for the CPU-only torch that the tests run on. Where it is missing, those two get a stand-in
for the three functions that they call. All their own code runs as it is.
"""

import enum
import functools
import importlib
import importlib.util
import sys
import types

import torch
from PIL import Image
from torch.nn import functional
from transformers import image_processing_backends

_CLASSES = {
    "idefics3": "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
    "qwen3_5": "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
    "qwen3_5_moe": "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
    "llama4": "llama4.image_processing_llama4.Llama4ImageProcessor",
    "kimi_k25": "kimi_k25.image_processing_kimi_k25.Kimi_K25ImageProcessor",
}


class InterpolationMode(enum.Enum):
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


def resize(images, size, interpolation, antialias):
    size = [int(side) for side in size]
    if list(images.shape[-2:]) == size:
        return images
    return functional.interpolate(images, size, mode=interpolation.value, align_corners=False, antialias=antialias)


def pad(images, padding, fill=0, padding_mode="constant"):
    left, top, right, bottom = map(int, padding)
    assert not torch.as_tensor(fill or 0).any()
    return functional.pad(images, (left, right, top, bottom), padding_mode)


def normalize(images, mean, std, inplace=False):
    mean, std = (torch.as_tensor(each, dtype=images.dtype).view(-1, 1, 1) for each in (mean, std))
    return images.sub(mean).div_(std)


@functools.cache
def image_processor_class(family):
    path, name = f"transformers.models.{_CLASSES[family]}".rsplit(".", 1)
    if name.endswith("Pil") or importlib.util.find_spec("torchvision"):
        return getattr(importlib.import_module(path), name)

    this = sys.modules[__name__]
    image_processing_backends.tvF = this
    image_processing_backends.pil_torch_interpolation_mapping = {
        Image.Resampling[mode.name]: mode for mode in InterpolationMode
    }
    packages = "torchvision", "torchvision.transforms", "torchvision.transforms.v2"
    sys.modules.update({package: types.SimpleNamespace(functional=this) for package in packages})
    try:
        module = importlib.import_module(path)
    finally:
        for package in packages:
            del sys.modules[package]
    return getattr(module, name)
