"""Tensor operations: a torch reference, and faster implementations tested against it. Internal."""
