"""Tiny random checkpoints with vision towers, in their published layouts, and transformers' answers for them."""

import copy
import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from support import drawings, tiny
from support.reference import Reference
from support.torchvision_stand_in import image_processor_class

VOCAB = tiny.VOCAB + 22
HALF = [0.5] * 3
_TOWER = re.compile(r"(model\.)?(vision_model|visual|vision_tower|connector|multi_modal_projector|mm_projector)\.")
_WIDTH = tiny.CONFIG["hidden_size"]
# fmt: off
_QWEN = dict(
    pad="<|image_pad|>", pad_key="image_token_id", written="<|vision_start|><|image_pad|><|vision_end|>",
    tokens=["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    config=dict(vision_config=dict(
        depth=2, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=4, spatial_merge_size=2,
        temporal_patch_size=2, out_hidden_size=_WIDTH, num_position_embeddings=36, deepstack_visual_indexes=[],
    )),
    processor=dict(
        size=dict(shortest_edge=256, longest_edge=6400), patch_size=4, temporal_patch_size=2, merge_size=2,
        image_mean=HALF, image_std=HALF, processor_class="Qwen3VLProcessor",
        image_processor_type="Qwen2VLImageProcessorFast",
    ),
)
# For each family: its special tokens, what its template writes, and what it adds to config.json and beside it.
SEEING = {
    "idefics3": dict(
        pad="<image>", pad_key="image_token_id", written="<image>",
        tokens=["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)],
        config=dict(scale_factor=2, vision_config=dict(
            hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, image_size=24,
            patch_size=4,
        )),
        processor=dict(size=dict(longest_edge=72), max_image_size=dict(longest_edge=24), resample=1),
    ),
    "llama4": dict(
        pad="<|patch|>", pad_key="image_token_index", written="<|image|>",
        tokens=["<|image|>", "<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>"],
        config=dict(vision_config=dict(
            hidden_size=32, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=24,
            patch_size=4, vision_output_dim=40, projector_input_dim=40, projector_output_dim=40, rope_theta=10000,
        )),
        processor=dict(size=dict(height=24, width=24), max_patches=8, image_mean=HALF, image_std=HALF, resample=2),
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "kimi_k25": dict(
        pad="<|media_pad|>", pad_key="image_token_id",
        written="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        tokens=["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|kimi_k25_video_placeholder|>"],
        config=dict(projection_hidden_size=32, vision_config=dict(
            hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=4,
            pos_emb_height=6, pos_emb_width=6,
        )),
        processor=dict(size=dict(max_height=40, max_width=40), max_patches=360, patch_size=4, merge_size=2),
    ),
}
# fmt: on
# Like most published templates, it takes a list of parts only from a user.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<eot>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def build(folder, family, **changes):
    """Write a family's tiny text model, and add a tower with its settings, its tokens and a chat template."""
    tiny.build(folder, family="llama" if family == "idefics3" else family, **{"vocab_size": VOCAB} | changes)
    if family == "idefics3":
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": family, "text_config": text}))
        tiny.edit_tensors(folder, _nest_as_idefics3)
    add_tower(folder, family)
    return folder


def add_tokens(folder, own):
    """Give a tiny model's tokenizer a family's special tokens and template, and return the id of its embeddings."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens([own["pad"], *own["tokens"]], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "{{ " + json.dumps(own["written"]) + " }}")
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids(own["pad"])


def add_tower(folder, family):
    """Add the tensors that transformers saves for a random tower."""
    own = SEEING[family]
    config = json.loads((folder / "config.json").read_text()) | own["config"]
    config[own["pad_key"]] = add_tokens(folder, own)
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(own["processor"]))
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim == 1:
                tensor.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.2)
            else:
                tensor.normal_(0.0, tensor[0].numel() ** -0.5)
    with tempfile.TemporaryDirectory() as whole:
        model.save_pretrained(whole)
        stored = load_file(Path(whole) / "model.safetensors")
        # transformers saves two of Kimi's modules under other names than they are published with.
        published = {
            re.sub(r"^model\.(?=mm_projector)|encoder\.(?=patch_embed)", "", name): stored[name] for name in stored
        }
        tower = {name: tensor.clone() for name, tensor in published.items() if _TOWER.match(name)}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(tower))


def remove_tower(folder):
    def remove(tensors):
        for name in list(filter(_TOWER.match, tensors)):
            del tensors[name]

    tiny.edit_tensors(folder, remove)


def _nest_as_idefics3(tensors):
    tensors.update({re.sub(r"^model\.", "model.text_model.", name): tensors.pop(name) for name in list(tensors)})


def image_processor(family, settings):
    """Return transformers' image processor for a family."""
    return image_processor_class(family)(**copy.deepcopy(settings))


def _processor(folder, config, overrides):
    family = config["model_type"]
    images = image_processor(family, json.loads((folder / "preprocessor_config.json").read_text()) | overrides)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    vision = config["vision_config"]
    if family == "idefics3":
        tile_tokens = (vision["image_size"] // vision["patch_size"] // config["scale_factor"]) ** 2
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=tile_tokens)
    if family == "llama4":
        return transformers.Llama4Processor(images, tokenizer, patch_size=vision["patch_size"])

    class WithoutVideo(getattr(transformers, "Kimi_K25Processor" if family == "kimi_k25" else "Qwen3VLProcessor")):
        """The video processors need torchvision, and no test has a video."""

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    return WithoutVideo(images, tokenizer)


class SeeingReference(Reference):
    """transformers' processor and model. A prompt is a list of messages, whose contents may hold pictures."""

    def __init__(self, folder, **overrides):
        super().__init__(folder, AutoModelForImageTextToText)
        self.processor = _processor(folder, json.loads((folder / "config.json").read_text()), overrides)
        as_json = folder / "chat_template.json"
        self.template = json.loads(as_json.read_text())["chat_template"] if as_json.exists() else None
        self.image_token = self.model.config.image_token_id
        self._image_inputs = {}

    def inputs(self, messages):
        text = self.processor.tokenizer.apply_chat_template(
            drawings.for_template(messages), chat_template=self.template, tokenize=False, add_generation_prompt=True
        )
        pictures = drawings.pictures_in(messages) or None
        return dict(self.processor(images=pictures, text=[text], add_special_tokens=False, return_tensors="pt"))

    def prompt(self, messages):
        return self.inputs(messages)["input_ids"][0].tolist()

    @torch.no_grad()
    def logprobs(self, tokens):
        """Run the prompt with its images. The tokens after it are text, even one that has an embedding's id."""
        inputs = dict(self._image_inputs)
        prompt = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].to(self.model.dtype)
        first = self.model(torch.tensor([prompt]), **inputs, use_cache=True)
        logits = [first.logits[0]]
        if rest := tokens[len(prompt) :]:
            embedded = self.model.get_input_embeddings()(torch.tensor([rest]))
            logits.append(self.model(inputs_embeds=embedded, cache=first.past_key_values).logits[0])
        return torch.cat(logits).log_softmax(-1)

    def errors(self, messages, completion):
        self._image_inputs = self.inputs(messages)
        if hasattr(self.model.base_model, "rope_deltas"):  # Qwen's model keeps them from the last prompt.
            self.model.base_model.rope_deltas = None
        return super().errors(self._image_inputs["input_ids"][0].tolist(), completion)
