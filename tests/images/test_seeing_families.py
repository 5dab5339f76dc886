"""Each family that sees against transformers, in this process: its prompts, its pixels and its logprobs."""

import json
import random

import pytest

from stagewise_proto.image_files import BadImage, ImageSize
from stagewise_proto.image_geometry import geometry_of
from stagewise_router.requests.drafter import Guess
from support import image_ring, in_process, seeing, tiny
from support.drawings import noise, user
from support.reference import token_ids
from support.seeing import SEEING, SeeingReference

CONVERSATIONS = [
    [user(noise(90, 50), "what is the quick brown fox")],
    [
        user("one", noise(20, 61), "two", noise(13, 9), noise(200, 170)),
        {"role": "assistant", "content": "a dog"},
        user(noise(20, 61), "and a lazy one"),
    ],
    [user(noise(90, 50, seed=1), "what is the quick brown fox")],
]
OVERRIDES = {
    "idefics3": [dict(size=dict(longest_edge=48)), dict(do_image_splitting=False)],
    "llama4": [dict(max_patches=4), dict(resize_to_max_canvas=True)],
    "qwen3_5": [dict(max_pixels=1600), dict(min_pixels=1024), dict(size=dict(shortest_edge=256, longest_edge=1600))],
    "kimi_k25": [dict(max_patches=100)],
}
# The image processors' published settings, each with the vision_config that decides a tile's tokens.
PUBLISHED = {
    "SmolVLM": (
        "idefics3",
        dict(size=dict(longest_edge=2048), max_image_size=dict(longest_edge=512)),
        dict(scale_factor=4, vision_config=dict(image_size=512, patch_size=16)),
    ),
    "Idefics3": ("idefics3", {}, dict(vision_config=dict(image_size=364, patch_size=14))),
    "Llama 4": ("llama4", {}, dict(vision_config=dict(image_size=336, patch_size=14))),
    "Llama 4, largest canvas": ("llama4", dict(resize_to_max_canvas=True), dict(vision_config=dict(image_size=336))),
    "Qwen3.5": ("qwen3_5", dict(size=dict(shortest_edge=65536, longest_edge=16777216), patch_size=16), {}),
    "Kimi K2.5": ("kimi_k25", {}, {}),
}


@pytest.fixture(scope="module", params=[family for family in SEEING if family != "qwen3_5_moe"])
def family(request, tmp_path_factory):
    folder = seeing.build(tmp_path_factory.mktemp(request.param), request.param)
    return folder, SeeingReference(folder)


def test_prompts_are_those_of_the_processor(family):
    folder, reference = family
    prompter = image_ring.Prompter(folder)
    generator = random.Random(0)
    sizes = [(1, 1), (24, 24), (25, 24), (72, 72), (150, 1), (2, 300)]
    sizes += [(generator.randint(1, 180), generator.randint(1, 180)) for _ in range(40)]
    pad = prompter.tokenizer.added[prompter.vision.markup.pad]
    for messages in CONVERSATIONS + [[user("a", noise(*size), "\nb")] for size in sizes]:
        tokens, images = prompter.write(messages)
        assert tokens == reference.prompt(messages)
        covered = [run.position + offset for image in images for run in image.runs for offset in range(run.length)]
        assert covered == [position for position, token in enumerate(tokens) if token == pad]


def test_logprobs_across_chunks_and_cuts(family, device):
    folder, reference = family
    layers = in_process.allowed_cuts(folder)[-1]
    for cuts in [0, layers], [0, 1, 3, layers]:
        completions = image_ring.generate(folder, cuts, CONVERSATIONS, device=device)
        for messages, completion in zip(CONVERSATIONS, completions, strict=True):
            reference.check(messages, completion)
    first, _, other_image = (each["choices"][0]["logprobs"]["token_logprobs"][0] for each in completions)
    assert abs(first - other_image) > 0.01  # So the check above does depend on the pixels.


def test_pictures_so_small_or_thin_that_a_side_could_pass_for_the_channels(family):
    folder, reference = family
    sizes = (1, 1), (3, 3), (3, 70), (70, 3), (1, 150), (150, 1)
    messages = [user(*(noise(*size) for size in sizes), "what")]
    (completion,) = image_ring.generate(folder, [0, in_process.allowed_cuts(folder)[-1]], [messages])
    reference.check(messages, completion)


def test_each_setting_of_mm_processor_kwargs(family):
    folder, plain = family
    messages = [user(noise(200, 170), noise(13, 9), "what")]
    for overrides in OVERRIDES[plain.model.config.model_type]:
        reference = SeeingReference(folder, **overrides)
        assert len(reference.prompt(messages)) != len(plain.prompt(messages))
        cuts = [0, in_process.allowed_cuts(folder)[-1]]
        (completion,) = image_ring.generate(folder, cuts, [messages], max_tokens=1, overrides=overrides)
        reference.check(messages, completion)


def test_drafts_after_an_image_change_nothing(family):
    folder, reference = family
    cuts = [0, 2, in_process.allowed_cuts(folder)[-1]]
    (plain,) = image_ring.generate(folder, cuts, CONVERSATIONS[:1], max_tokens=20)
    text = reference.prompt(CONVERSATIONS[0]) + token_ids(plain)

    class SometimesWrong:
        asked = 0

        def guess(self, tokens, count):
            self.asked += 1
            right = list(enumerate(text))[len(tokens) :][:count]
            return [Guess(token if position % 5 else 3, 0.9) for position, token in right]

    drafter = SometimesWrong()
    (drafted,) = image_ring.generate(folder, cuts, CONVERSATIONS[:1], max_tokens=20, drafter=drafter)
    assert 0 < drafter.asked < 15  # Each step asks once, so several tokens came with a step.
    assert token_ids(drafted) == token_ids(plain)
    reference.check(CONVERSATIONS[0], drafted)


def test_kimi_reads_the_settings_under_moonshots_names(tmp_path):
    folder = seeing.build(tmp_path, "kimi_k25")
    reference = SeeingReference(folder)
    vision = dict(vt_hidden_size=32, vt_intermediate_size=48, vt_num_hidden_layers=2, vt_num_attention_heads=2)
    vision |= dict(patch_size=4, init_pos_emb_height=6, init_pos_emb_width=6, init_pos_emb_time=4, mm_hidden_size=32)
    vision |= dict(_attn_implementation="flash_attention_2", merge_kernel_size=[2, 2], projector_ln_eps=1e-5)
    tiny.edit_config(folder, vision_config=vision, projection_hidden_size=None, image_token_id=None)
    settings = dict(in_patch_limit=360, patch_size=4, merge_kernel_size=2, patch_limit_on_one_side=40)
    settings |= dict(fixed_output_tokens=None, image_mean=seeing.HALF, image_std=seeing.HALF)
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    (completion,) = image_ring.generate(folder, [0, in_process.allowed_cuts(folder)[-1]], CONVERSATIONS[1:2])
    reference.check(CONVERSATIONS[1], completion)


@pytest.mark.parametrize("name", PUBLISHED)
def test_token_counts_at_published_settings(name):
    family, settings, config = PUBLISHED[name]
    geometry = geometry_of(config | {"model_type": family}, settings)
    processor = seeing.image_processor(family, settings)
    generator = random.Random(name)
    sizes = [(480, 640), (1080, 1920), (4032, 3024), (336, 336), (337, 672), (8192, 8192), (1, 1), (40, 7999)]
    sizes += [(round(2 ** generator.uniform(3, 13)), round(2 ** generator.uniform(3, 13))) for _ in range(1500)]
    for size in map(ImageSize._make, sizes):
        try:
            expected = processor.get_number_of_image_patches(*size, {})
        except ValueError:
            with pytest.raises(BadImage, match="200 times"):
                geometry.tokens(size)
            continue
        if family == "idefics3":
            assert geometry.grid(size) == expected[1:]
        elif family == "llama4":
            assert geometry.tokens(size) == expected * 144
        else:
            assert geometry.tokens(size) == expected // 4
        assert geometry.tokens(size) <= geometry.most_tokens
