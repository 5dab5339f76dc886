"""Tiny drafters, and transformers' answer to what they should guess."""

import json
import re
import shutil

import torch
from transformers.modeling_layers import MtpModel

from support import tiny
from support.reference import reference_for

_QWEN_NAMES = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
_DEEPSEEK_NAMES = "enorm", "hnorm", "eh_proj", "shared_head.norm"
LAYERS = 4  # In a hybrid, the last of these has attention.


def blurred_copy(folder, copy, blur=0.03):
    """Return a draft model that often agrees with this one, but not always."""

    def add_noise(tensors):
        for tensor in tensors.values():
            if tensor.is_floating_point():
                tensor.mul_(1 + blur * torch.randn_like(tensor))

    torch.manual_seed(1)
    tiny.edit_tensors(shutil.copytree(folder, copy), add_noise)
    return copy


def with_prediction_layer(folder, family, agreeing=False, **changes):
    """Build a checkpoint with a prediction layer, stored as its family stores it.

    A random layer hardly ever guesses right. With `agreeing`, all layers change the hidden state only a little, so that
    the next token mostly follows from the last, which is one that the prediction layer sees too.
    """
    tiny.build(folder, family=family, num_hidden_layers=LAYERS, num_nextn_predict_layers=1, **changes)
    is_qwen = family.startswith("qwen")
    layer = "mtp.layers.0." if is_qwen else f"model.layers.{LAYERS}."
    names = _QWEN_NAMES if is_qwen else [layer + name for name in _DEEPSEEK_NAMES]
    embedding_norm, hidden_norm, projection, final_norm = (f"{name}.weight" for name in names)

    def add(tensors):
        if agreeing:
            for name in filter(re.compile(r"(o|out|down)_proj").search, tensors):
                tensors[name] *= 0.03
        for name, tensor in list(tensors.items()):
            if last_layer := re.match(rf".*layers\.{LAYERS - 1}\.", name):
                tensors[layer + name[last_layer.end() :]] = tensor * (1 + 0.3 * torch.randn_like(tensor))
        (norm,) = (tensor for name, tensor in tensors.items() if re.search(r"model\.norm\.weight", name))
        width = len(norm)
        for name in embedding_norm, hidden_norm, final_norm:
            tensors[name] = (0 if is_qwen else 1) + 0.2 * torch.randn(width)
        tensors[projection] = torch.randn(width, 2 * width) / width**0.5
        if agreeing:
            tensors[embedding_norm].fill_(0 if is_qwen else 1)
            tensors[projection] = 0.02 * tensors[projection] + 0.3 * torch.eye(width, 2 * width)
            tensors[final_norm] = norm.clone()

    tiny.edit_tensors(folder, add)
    return folder


class PredictionReference:
    """transformers' own prediction layer, loaded from the checkpoint by its own rules."""

    def __init__(self, folder):
        self._main = reference_for(folder).model
        config = self._main.config.get_text_config()
        config.num_mtp_layers = 1
        if getattr(config, "layer_types", None):
            config.mtp_layer_types = config.layer_types[-1:]
        if getattr(config, "mlp_layer_types", None):
            config.mtp_mlp_layer_types = ["sparse"]
        if getattr(config, "indexer_types", None):
            config.indexer_types = ["full", *config.indexer_types[1:]]
        is_qwen = json.loads((folder / "config.json").read_text())["model_type"].startswith("qwen")
        self._main._keys_to_ignore_on_load_unexpected = [r"^mtp\." if is_qwen else rf"layers\.{LAYERS}\."]
        self._layer = MtpModel.from_pretrained(self._main).eval()

    @torch.no_grad()
    def logprobs_of_chain(self, tokens, guesses):
        """Return the logprobs from which each guess should have been picked."""
        hidden = self._main(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
        rows = []
        for count in range(len(guesses)):
            ids = torch.tensor([tokens[1:] + guesses[:count]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            last = self._layer.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            rows.append(self._layer.shared_head(last)[0, 0].log_softmax(-1))
            hidden = torch.cat([hidden, last], 1)
        return torch.stack(rows)


class DraftModelReference:
    def __init__(self, folder):
        self._reference = reference_for(folder)

    def logprobs_of_chain(self, tokens, guesses):
        return self._reference.logprobs(tokens + guesses[:-1])[len(tokens) - 1 :]
