"""Bounds that routers and stages both enforce."""

MAX_TOP_LOGPROBS = 20
MIN_PAGE_SIZE = 16


def working_bytes(accelerator: bool) -> int:
    """What a stage needs beside weights and cache. For a GPU it is a guess, until the stage has measured."""
    return (1536 if accelerator else 256) << 20
