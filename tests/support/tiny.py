"""Tiny random Llama checkpoints, made offline by transformers itself."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 330
BOS, EOS, END_OF_TURN = 0, 1, 2
# Short enough for a test prompt to cross.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 120,
    "intermediate_size": 200,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "rope_theta": 50000.0,
    "rope_scaling": LLAMA3_ROPE,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "float32",
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{% if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}: {{ m.content }}<eot>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = "the quick brown fox jumps over a lazy dog while seven stages pass their tokens round one ring of hosts"


def save_tokenizer(folder):
    """Byte-level, so random tokens split characters. Like Llama's, it adds BOS and so does its template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=["<s>", "</s>", "<eot>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def build(folder, seed=0, stored=torch.float32, shard_size="1GB", **changes):
    """No tensor keeps a neutral value, so that dropping or swapping any one shows in the logits."""
    torch.manual_seed(seed)
    config = CONFIG | {"torch_dtype": str(stored).removeprefix("torch.")} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim == 1:
                tensor.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
            else:
                gain = (
                    3.0 if "lm_head" in name or "embed" in name else 0.4 if "down" in name or "o_proj" in name else 1.0
                )
                tensor.normal_(0.0, gain / tensor.shape[1] ** 0.5)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(json.dumps(config))  # In the spelling that authors publish.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN]}))
    save_tokenizer(folder)
    return folder


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
