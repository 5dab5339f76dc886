"""Kernels for NVIDIA GPUs. The Triton ones also run on a CPU, slowly, with TRITON_INTERPRET=1."""
