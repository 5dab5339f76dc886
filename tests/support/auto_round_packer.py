"""Packs matrices as AWQ or GPTQ with auto-round, and reads them back with it.

A process of its own, because importing auto-round patches transformers. Requests and replies are pickled.
"""

import pickle
import sys
from contextlib import redirect_stdout

import torch
from torch.nn import functional


def parameters(weight, bits, group):
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(-1), groups.amax(-1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round()


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def pack(weight, kind, bits=4, group=64, act_order=False):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    group, order = inputs if group < 0 else group, torch.arange(inputs)
    if inputs % group:  # The library cannot read a partial group back, so the group is filled and cut again.
        tensors, stands_for = pack(functional.pad(weight, (0, -inputs % group)), kind, bits, group)
        tensors |= {"qweight": tensors["qweight"][: inputs * bits // 32], "g_idx": tensors["g_idx"][:inputs]}
        return tensors, stands_for[:, :inputs]
    if act_order is not False:  # A seed. GPTQ quantizes the inputs in this order, and then puts them back.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(act_order))
    scales, zeros = parameters(weight[:, order], bits, group)
    if kind == "awq":
        layer = WQLinear_GEMM.from_linear(linear(weight), bits, group, scales=scales.T, zeros=zeros.T, device="cpu")
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), bits, group).T

    def packed(weight, scales, zeros):
        layer = (qlinear_torch_zp if kind == "gptq" else qlinear_torch).QuantLinear(bits, group, inputs, outputs, False)
        layer.device = "cpu"
        layer.pack(linear(weight), scales, zeros, device="cpu")
        return layer

    layer, groups = packed(weight[:, order], scales, zeros), order.argsort() // group
    codes = weight / scales[:, groups] + zeros[:, groups]
    tensors = layer.state_dict() | {"g_idx": groups.int(), "qweight": packed(codes, scales**0, zeros * 0).qweight}
    layer.scales = layer.scales.float()
    return tensors, layer(torch.eye(inputs)).T[:, order.argsort()]


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        weight, options = pickle.load(sys.stdin.buffer)
        with redirect_stdout(sys.stderr):
            reply = pack(weight, **options)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
