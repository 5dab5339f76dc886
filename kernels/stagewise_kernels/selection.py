"""Picks the implementations for a device."""

import subprocess
from dataclasses import dataclass, field

import torch

from stagewise_kernels.attention import AttentionBackend, TorchAttention
from stagewise_kernels.recurrent import Recurrence
from stagewise_kernels.reference import Ops

_INTERPRETED_PROCESSORS = 4  # Enough for decodes to be split, as on a GPU.


@dataclass
class Kernels:
    ops: Ops
    torch_threads: int  # 1 where something else does the work, so that two pools never compete for the cores.
    backends: list[AttentionBackend] = field(default_factory=list)  # Best first.
    recurrence: Recurrence = field(default_factory=Recurrence)
    absent: dict[str, str] = field(default_factory=dict)  # Why each other backend is not among them.
    slow_because: str | None = None  # Why `ops` is the reference, if it is.


def select(device: torch.device, dtype: torch.dtype, threads: int, backend: str = "") -> Kernels:
    """Asking a CPU for the `triton` backend runs the whole GPU path in Triton's interpreter."""
    on_gpu = device.type == "cuda"
    kernels = Kernels(Ops(device, dtype), 1 if on_gpu else threads)
    if on_gpu:
        kernels.absent["cpu"] = "it needs --device cpu"
        properties = torch.cuda.get_device_properties(device)
        if properties.major >= 8:
            from stagewise_kernels.cuda.flash import flash_attention

            _add_triton(kernels, properties.multi_processor_count)
            kernels.backends.append(flash_attention())
        else:
            kernels.absent |= dict.fromkeys(("triton", "flash_attn"), "this GPU is older than compute capability 8.0")
    else:
        kernels.absent["flash_attn"] = "it needs a CUDA device"
        if backend == "triton":
            _add_triton(kernels, _INTERPRETED_PROCESSORS)
        else:
            _add_c(kernels, threads)
    kernels.backends.append(TorchAttention())
    if type(kernels.ops) is Ops:
        kernels.slow_because = kernels.absent.get("triton" if on_gpu else "cpu")
    return kernels


def _add_triton(kernels: Kernels, processors: int) -> None:
    try:
        import triton
    except ImportError:
        kernels.absent["triton"] = "Triton is not installed"
        return
    if kernels.ops.device.type == "cpu" and not triton.knobs.runtime.interpret:
        kernels.absent["triton"] = "it needs a CUDA device, or TRITON_INTERPRET=1"
        return
    if kernels.ops.device.type == "cuda":
        try:
            triton.runtime.driver.active.get_current_target()  # The first use compiles Triton's C helpers.
        except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
            kernels.absent["triton"] = f"Triton cannot start ({str(error)[:200]}). Install gcc and Python's headers"
            return
    from stagewise_kernels.cuda.attention import TritonAttention
    from stagewise_kernels.cuda.ops import TritonOps
    from stagewise_kernels.cuda.recurrent import FlaRecurrence

    kernels.ops = TritonOps(kernels.ops.device, kernels.ops.dtype, processors)
    kernels.backends.append(TritonAttention(processors))
    kernels.recurrence = FlaRecurrence()


def _add_c(kernels: Kernels, threads: int) -> None:
    try:
        from stagewise_kernels.cpu.attention import CpuAttention
        from stagewise_kernels.cpu.ops import CpuOps
    except ImportError:
        kernels.absent["cpu"] = "the C kernels were not built. Reinstall with a C compiler"
        return
    kernels.ops, kernels.torch_threads = CpuOps(kernels.ops.dtype, threads), 1
    kernels.backends.append(CpuAttention(kernels.ops))
