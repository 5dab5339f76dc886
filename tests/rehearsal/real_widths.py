"""A model of every family at its published widths, with just enough layers to have one of each kind."""

from gpu_models import AWQ, LLAMA_8B
from support.real_configs import MLA, MODELS

FP8_BLOCKS = dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))
FP8_ROWS = dict(quantization_config=dict(quant_method="fp8"))
GPTQ_INT8 = dict(quantization_config=dict(quant_method="gptq", bits=8, group_size=128), torch_dtype="float16")
MXFP4 = dict(quantization_config=dict(quant_method="mxfp4"))


def published(name):
    """Return the config of a model of `MODELS`."""
    config, *_ = MODELS[name]
    return config


def shortened(name, layers, **changes):
    """Return the config of a model of `MODELS`, with fewer layers and any other changes."""
    config = published(name)
    changes |= dict(num_hidden_layers=layers, max_position_embeddings=131072)
    if "text_config" in config:
        return config | dict(text_config=config["text_config"] | changes, torch_dtype="bfloat16")
    return config | changes | dict(torch_dtype="bfloat16")


# fmt: off
_SHORT = dict(num_hidden_layers=2, max_position_embeddings=32768, torch_dtype="bfloat16")
_K3_RECURRENCE = published("Kimi-K3")["text_config"]["linear_attn_config"]
_QWEN3_5 = _SHORT | dict(
    vocab_size=248320, head_dim=256, full_attention_interval=2, linear_conv_kernel_dim=4, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_num_key_heads=16,
)
_INDEXER = dict(index_n_heads=32, index_head_dim=128, index_topk=2048)
_GLM5 = _SHORT | MLA | _INDEXER | dict(
    vocab_size=154880, intermediate_size=12288, num_attention_heads=64, v_head_dim=256, moe_intermediate_size=2048,
    num_experts_per_tok=8, n_shared_experts=1, n_group=1, topk_group=1, routed_scaling_factor=2.5,
)
CONFIGS = {
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.1-8B, 2 layers": LLAMA_8B | _SHORT,
    "Llama-3.3-70B AWQ": shortened("Llama-3.3-70B", 8) | AWQ,
    "Mistral-7B": LLAMA_8B | _SHORT | dict(model_type="mistral", vocab_size=32000, sliding_window=4096),
    "Qwen2.5-7B GPTQ": _SHORT | GPTQ_INT8 | dict(
        model_type="qwen2", vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_attention_heads=28,
        num_key_value_heads=4,
    ),
    "Qwen3-8B": _SHORT | dict(
        model_type="qwen3", vocab_size=151936, hidden_size=4096, intermediate_size=12288, num_attention_heads=32,
        num_key_value_heads=8, head_dim=128,
    ),
    "Qwen3-30B-A3B": _SHORT | dict(
        model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "Qwen3-Next-80B-A3B": _SHORT | dict(
        model_type="qwen3_next", vocab_size=151936, hidden_size=2048, intermediate_size=5120, num_attention_heads=16,
        num_key_value_heads=2, head_dim=256, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512,
        shared_expert_intermediate_size=512, full_attention_interval=2, linear_conv_kernel_dim=4,
        linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32,
    ),
    "Qwen3.5-27B": dict(model_type="qwen3_5", text_config=_QWEN3_5 | dict(
        hidden_size=5120, intermediate_size=17408, num_attention_heads=24, num_key_value_heads=4,
        linear_num_value_heads=48,
    )),
    "Qwen3.5-35B-A3B": dict(model_type="qwen3_5_moe", text_config=_QWEN3_5 | dict(
        hidden_size=2048, num_attention_heads=16, num_key_value_heads=2, linear_num_value_heads=32, num_experts=256,
        num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    )),
    "SmolVLM-256M": dict(model_type="idefics3", scale_factor=4, text_config=_SHORT | dict(
        model_type="llama", vocab_size=49280, hidden_size=576, intermediate_size=1536, num_attention_heads=9,
        num_key_value_heads=3,
    )),
    "GLM-4.5-Air": _SHORT | dict(
        model_type="glm4_moe", vocab_size=151552, hidden_size=4096, intermediate_size=10944, num_attention_heads=96,
        num_key_value_heads=8, head_dim=128, attention_bias=True, first_k_dense_replace=1, moe_intermediate_size=1408,
        n_routed_experts=128, num_experts_per_tok=8, n_shared_experts=1, n_group=1, topk_group=1,
        routed_scaling_factor=1.0,
    ),
    "MiniMax-M2.5 FP8": _SHORT | FP8_BLOCKS | dict(
        model_type="minimax_m2", vocab_size=200064, hidden_size=3072, intermediate_size=1536, num_attention_heads=48,
        num_key_value_heads=8, rotary_dim=64, num_local_experts=256, num_experts_per_tok=8, num_hidden_layers=1,
    ),
    "SmolLM3-3B": _SHORT | dict(
        model_type="smollm3", vocab_size=128256, hidden_size=2048, intermediate_size=11008, num_attention_heads=16,
        num_key_value_heads=4, no_rope_layer_interval=2,
    ),
    "Granite-3.1-1B-A400M": _SHORT | dict(
        model_type="granitemoe", vocab_size=49155, hidden_size=1024, intermediate_size=512, num_attention_heads=16,
        num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=8, tie_word_embeddings=True,
        embedding_multiplier=12.0, attention_multiplier=0.015625, residual_multiplier=0.22, logits_scaling=6.0,
    ),
    "DeepSeek-V3.1 FP8": shortened("DeepSeek-V3.1", 2, first_k_dense_replace=1) | FP8_BLOCKS,
    "DeepSeek-V3.2 FP8": shortened("DeepSeek-V3.1", 1) | FP8_BLOCKS | _INDEXER | dict(
        model_type="deepseek_v32", index_n_heads=64,
    ),
    "GLM-5.2": _GLM5 | dict(
        model_type="glm_moe_dsa", hidden_size=6144, q_lora_rank=2048, qk_nope_head_dim=192, n_routed_experts=256,
        indexer_types=["full", "shared"],
    ),
    "GLM-5.3-Flash": dict(model_type="glm5_next", text_config=_GLM5 | dict(
        hidden_size=4096, qk_nope_head_dim=256, qk_rope_head_dim=0, n_routed_experts=288, index_kpool=4,
        linear_attn_config=dict(kda_layers=[0], num_heads=64, head_dim=128),
    )),
    "DeepSeek-V4-Flash": _SHORT | _INDEXER | FP8_BLOCKS | dict(
        model_type="deepseek_v4", vocab_size=129280, hidden_size=4096, num_attention_heads=64, head_dim=512,
        q_lora_rank=1024, o_groups=8, o_lora_rank=1024, index_n_heads=64, index_topk=512, compress_ratios=[4, 128],
        n_routed_experts=256, num_experts_per_tok=6, moe_intermediate_size=2048, num_hash_layers=1, expert_dtype="fp4",
    ),
    "Qwen3.8-Flash-Next": dict(model_type="qwen4_exp", text_config=_QWEN3_5 | dict(
        hidden_size=2560, num_attention_heads=24, num_key_value_heads=2, linear_num_value_heads=48, num_experts=512,
        num_experts_per_tok=10, moe_intermediate_size=640, shared_expert_intermediate_size=640, indexer_n_heads=4,
        indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4, ple_layer_ids=[1], split_ngram_parts=128,
        partial_rotary_factor=0.25, eos_token_id=248044,
    )),
    "gpt-oss-120b": shortened("gpt-oss-120b", 2) | MXFP4,
    "Kimi-Linear-48B-A3B": _SHORT | MLA | dict(
        model_type="kimi_linear", vocab_size=163840, hidden_size=2304, intermediate_size=9216, num_attention_heads=32,
        q_lora_rank=None, mla_use_nope=True, moe_intermediate_size=1024, first_k_dense_replace=1, num_experts=256,
        num_experts_per_token=8, num_shared_experts=1, num_expert_group=1, topk_group=1, routed_scaling_factor=2.446,
        linear_attn_config=dict(kda_layers=[1], num_heads=32, head_dim=128, short_conv_kernel_size=4),
    ),
    "Kimi-K3": shortened("Kimi-K3", 4, linear_attn_config=_K3_RECURRENCE | dict(kda_layers=[1, 2, 4])) | MXFP4,
    "Llama-4-Maverick FP8": shortened("Llama-4-Maverick", 2, no_rope_layer_interval=2) | FP8_ROWS,
    "Llama-4-Scout": shortened(
        "Llama-4-Maverick", 2, no_rope_layer_interval=2, num_local_experts=16, interleave_moe_layer_step=1,
        use_qk_norm=True,
    )["text_config"] | dict(torch_dtype="bfloat16"),
}
# For some models that see: the vision_config with one layer, and the image processor's settings.
TOWERS = {
    "SmolVLM-256M": (
        dict(hidden_size=768, num_attention_heads=12, num_hidden_layers=1, image_size=512, patch_size=16),
        dict(size=dict(longest_edge=2048), max_image_size=dict(longest_edge=512)),
    ),
    "Llama-4-Maverick FP8": (
        dict(hidden_size=1408, num_hidden_layers=1, image_size=336, vision_output_dim=4096),
        dict(size=dict(height=336, width=336), max_patches=16),
    ),
    "Qwen3.5-27B": (
        dict(depth=1, out_hidden_size=5120),
        dict(size=dict(shortest_edge=65536, longest_edge=16777216), patch_size=16),
    ),
    "Kimi-K3": (
        dict(
            vt_num_hidden_layers=1, vt_hidden_size=1024, vt_intermediate_size=4096, vt_num_attention_heads=12,
            qkv_hidden_size=1536,
        ),
        dict(media_proc_cfg=dict(in_patch_limit=65536)),
    ),
}
# Two ranks get unequal shares of this model's KV heads, experts and vocabulary.
UNEVEN = CONFIGS["Qwen3-30B-A3B"] | dict(
    num_hidden_layers=3, num_attention_heads=24, num_key_value_heads=3, num_experts=15, vocab_size=4160,
)
# fmt: on
