"""Gives each stage a Qwen3.5 tower that returns zeros, so that its steps can be rehearsed.

transformers' towers for Qwen3.5 and Kimi K2.5 read an image's size back from the device, and a null device answers 0.
"""

import sys

if "stage" in sys.orig_argv:
    import torch

    from stagewise_proto.image_files import ImageSize
    from stagewise_stage.vision.qwen3_5_tower import Qwen35Tower

    def forward(tower, image):
        tokens = tower.geometry.tokens(ImageSize(image.height, image.width))
        return tower.on_device(torch.zeros(tokens, tower.vision_config.out_hidden_size))

    Qwen35Tower.forward = forward
