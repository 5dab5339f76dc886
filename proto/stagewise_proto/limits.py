"""Bounds that routers and stages both enforce."""

MAX_TOP_LOGPROBS = 20
MIN_PAGE_SIZE = 16
MAX_DRAFT_TOKENS = 32  # In a step. Each is one more draw.
INT8_BLOCK = 32  # Activations that share a scale.


def int8_row_bytes(width: int) -> int:
    return -(-width // INT8_BLOCK) * (INT8_BLOCK + 2)


def working_bytes(accelerator: bool) -> int:
    """What a stage needs beside weights and cache. For a GPU it is a guess, until the stage has measured."""
    return (1536 if accelerator else 256) << 20
