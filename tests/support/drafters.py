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
    changes |= {"indexer_types": ["full", "shared", "full", "full"]} if family == "glm_moe_dsa" else {}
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
        if family == "qwen4_exp":
            return _add_stream_modules(tensors)
        (norm,) = (tensor for name, tensor in tensors.items() if re.search(r"model\.norm\.weight", name))
        width = len(norm)
        for name in embedding_norm, hidden_norm, final_norm:
            tensors[name] = (0 if is_qwen else 1) + 0.2 * torch.randn(width)
        tensors[projection] = torch.randn(width, 2 * width) / width**0.5
        if agreeing:
            tensors[embedding_norm].fill_(0 if is_qwen else 1)
            tensors[projection] = 0.02 * tensors[projection] + 0.3 * torch.eye(width, 2 * width)
            tensors[final_norm] = norm.clone()
        return None

    tiny.edit_tensors(folder, add)
    return folder


def _add_stream_modules(tensors):
    """Add what Qwen4-Exp's prediction layer has beside its ordinary layer."""
    for name, tensor in list(tensors.items()):
        if mixer := re.search(r"model\.(hyper_connection_mixer\..*)", name):
            tensors[f"mtp.{mixer[1]}"] = tensor * (1 + 0.3 * torch.randn_like(tensor))
    width = tensors["lm_head.weight"].shape[1]
    tensors["mtp.pre_fc_norm_embedding.weight"] = 0.2 * torch.randn(width)
    tensors["mtp.pre_fc_norm_hidden.weight"] = 0.2 * torch.randn_like(
        tensors["mtp.hyper_connection_mixer.hc_norm.weight"]
    )
    for name in "embedding", "hidden":
        tensors[f"mtp.fc_{name}.weight"] = torch.randn(width, width) / width**0.5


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
        is_qwen = json.loads((folder / "config.json").read_text())["model_type"].startswith("qwen")
        self._main._keys_to_ignore_on_load_unexpected = [r"^mtp\." if is_qwen else rf"layers\.{LAYERS}\."]
        self._layer = MtpModel.from_pretrained(self._main).eval()
        # GLM-5's layer also returns its selection, which transformers' prediction layer does not expect.
        block = self._layer.layers[0].mtp_block
        block.register_forward_hook(lambda _, __, output: output[0] if isinstance(output, tuple) else output)

        # With several streams, the layer takes them before they are mixed. It goes on from its own in the same way.
        self._unmixed = []
        for module in self._main.get_decoder(), self._layer.layers[0]:
            if mixer := getattr(module, "hyper_connection_mixer", None):
                mixer.register_forward_pre_hook(lambda _, inputs: self._unmixed.append(inputs[0]))

    def _state(self, output):
        return self._unmixed.pop() if self._unmixed else output

    @torch.no_grad()
    def logprobs_of_chain(self, tokens, guesses):
        """Return the logprobs from which each guess should have been picked."""
        hidden = self._state(self._main(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1])
        rows = []
        for count in range(len(guesses)):
            ids = torch.tensor([tokens[1:] + guesses[:count]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            output = self._layer.forward_layer(0, hidden, positions, None, input_ids=ids)
            rows.append(self._layer.shared_head(output)[0, -1].log_softmax(-1))
            hidden = torch.cat([hidden, self._state(output)[:, -1:]], 1)
        return torch.stack(rows)


class DraftModelReference:
    def __init__(self, folder):
        self._reference = reference_for(folder)

    def logprobs_of_chain(self, tokens, guesses):
        return self._reference.logprobs(tokens + guesses[:-1])[len(tokens) - 1 :]
