"""Kimi K3 with images against mlx-vlm's tower and processor, and mlx-lm's layers. transformers has no class for it."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_vlm.models import kimi_k3
from mlx_vlm.models.kimi_k3.kimi_k3 import KimiK3MultiModalProjector
from mlx_vlm.models.kimi_k3.processing_kimi_k3 import KimiK3ImageProcessor, KimiK3Processor
from transformers import PreTrainedTokenizerFast

from support import drawings, seeing, tiny
from support.image_chat import check_cold_warm_concurrent_and_preempted
from support.reference import MlxReference

# fmt: off
VISION = dict(
    vt_hidden_size=32, vt_intermediate_size=48, vt_num_hidden_layers=2, vt_num_attention_heads=2, qkv_hidden_size=48,
    mm_hidden_size=32, patch_size=4, init_pos_emb_height=6, init_pos_emb_width=6, merge_kernel_size=[2, 2],
)
TOKENS = [
    "<|media_pad|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>",
    "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>",
]
# fmt: on
PROCESSOR = dict(in_patch_limit=360, patch_size=4, patch_limit_on_one_side=40)


class Tower(nn.Module):
    """mlx-vlm's modules, with random weights."""

    def __init__(self):
        super().__init__()
        vision = kimi_k3.VisionConfig(**VISION)
        text = type("Text", (), {"hidden_size": tiny.CONFIG["hidden_size"]})
        self.vision_tower = kimi_k3.VisionModel(vision)
        self.mm_projector = KimiK3MultiModalProjector(kimi_k3.ModelConfig(text_config=text, vision_config=vision))
        mx.random.seed(0)
        self.apply(lambda x: 1 + 0.2 * mx.random.normal(x.shape) if x.ndim == 1 else 0.2 * mx.random.normal(x.shape))
        # Moonshot's code leaves this to torch's RMSNorm, which takes float32's epsilon. mlx-vlm takes bfloat16's.
        assert torch.nn.functional.rms_norm(torch.full([8], 0.01).bfloat16(), [8]).min() > 0.99
        for module in self.vision_tower.modules():
            if isinstance(module, nn.RMSNorm):
                module.eps = torch.finfo(torch.float32).eps

    def as_published(self):
        tensors = {name: torch.from_numpy(np.array(value)) for name, value in tree_flatten(self.parameters())}
        convolution = "vision_tower.patch_embed.proj.weight"
        return tensors | {convolution: tensors[convolution].permute(0, 3, 1, 2).contiguous()}

    def __call__(self, inputs):
        patches = inputs["pixel_values"].transpose(0, 2, 3, 1)
        return self.mm_projector(self.vision_tower(patches, grid_thws=inputs["grid_thws"]))


class K3Reference(MlxReference):
    def __init__(self, folder, tower):
        super().__init__(folder)
        self._tower = tower
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.image_token = tokenizer.convert_tokens_to_ids("<|media_pad|>")
        self._processor = KimiK3Processor(KimiK3ImageProcessor(**PROCESSOR), tokenizer)
        (self._table,) = (each for each in self.model.modules() if isinstance(each, nn.Embedding))
        self._words = self._table.weight

    def prompt(self, messages):
        prompts = []
        for picture in drawings.pictures_in(messages):
            tokens = len(self._processor.image_processor([picture])["pixel_values"]) // 4
            prompts.append(self._processor.make_image_prompt(*picture.size, tokens))
        return self._processor.apply_chat_template(
            drawings.for_template(messages), tokenize=True, image_prompts=prompts
        )

    def errors(self, messages, completion):
        """Append the images' embeddings to the model's table, and give each of their tokens its own row of that."""
        prompt, pictures = np.array(self.prompt(messages)), drawings.pictures_in(messages)
        if pictures:
            embeddings = self._tower(self._processor.image_processor(pictures))
            self._table.weight = mx.concatenate([self._words, embeddings])
            prompt[prompt == self.image_token] = len(self._words) + np.arange(len(embeddings))
        return super().errors(prompt.tolist(), completion)


def test_three_stages_cold_warm_concurrent_and_preempted(tmp_path, stages):
    folder = tiny.build(tmp_path, family="kimi_k3", vocab_size=seeing.VOCAB)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    tower = Tower()
    reference = K3Reference(folder, tower)

    tiny.edit_tensors(folder, lambda tensors: tensors.update(tower.as_published()))
    tiny.edit_config(folder, vision_config=VISION)
    settings = {"media_proc_cfg": PROCESSOR | {"merge_kernel_size": 2}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    check_cold_warm_concurrent_and_preempted(folder, reference, stages[:3])
