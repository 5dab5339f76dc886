"""Kernels in C. Importing `ops` or `attention` raises ImportError if the extension was not built."""
