"""Picks the implementations for a device."""

import logging
from dataclasses import dataclass

import torch

from stagewise_kernels.attention import AttentionBackend, TorchAttention
from stagewise_kernels.reference import Ops

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    ops: Ops
    backends: tuple[AttentionBackend, ...]  # Best first.
    torch_threads: int  # 1 where something else does the work, so that two pools never compete for the cores.


def select(device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    if device.type == "cpu":
        try:
            from stagewise_kernels.cpu.attention import CpuAttention
            from stagewise_kernels.cpu.ops import CpuOps
        except ImportError:
            _log.warning("Using the slow torch reference: the C kernels were not built. Reinstall with a C compiler.")
        else:
            ops = CpuOps(dtype, threads)
            return Kernels(ops, (CpuAttention(ops), TorchAttention()), torch_threads=1)
    return Kernels(Ops(device, dtype), (TorchAttention(),), torch_threads=threads if device.type == "cpu" else 1)
