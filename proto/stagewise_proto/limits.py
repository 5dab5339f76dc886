"""Limits and sizes on which routers and stages must agree."""

from stagewise_proto.arithmetic import ceil_div

# The most alternatives whose logprobs are reported for one token, as in OpenAI's API.
MAX_TOP_LOGPROBS = 20
# The fewest tokens in a page of the cache.
MIN_PAGE_SIZE = 16
# The most draft tokens in one step. Each is one more row of logits to sample from.
MAX_DRAFT_TOKENS = 32
# A step with more requests has no drafts, since it uses the hardware well enough without them.
MAX_DRAFTING_REQUESTS = 8
# With int8 activations, each block of this many values shares one bfloat16 scale.
INT8_BLOCK = 32
_INT8_SCALE_BYTES = 2
# The axes of a position in a model that turns an image's tokens by their place in it: time, height and width.
POSITION_AXES = 3
# The largest image: its file, its pixels, and its longer side. The photos of a 64-megapixel camera are within these.
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_IMAGE_SIDE = 32768

# Room for the largest step's activations and logits. A GPU also needs its libraries' workspaces and CUDA graphs.
_GPU_WORKING_BYTES = 1536 << 20
_CPU_WORKING_BYTES = 256 << 20


def int8_row_bytes(width: int) -> int:
    """Return the bytes that a row of `width` activations takes as int8, with its padding and scales."""
    return ceil_div(width, INT8_BLOCK) * (INT8_BLOCK + _INT8_SCALE_BYTES)


def working_bytes(accelerator: bool) -> int:
    """Return the memory that a stage needs beside weights and cache. A GPU stage later measures its own figure."""
    return _GPU_WORKING_BYTES if accelerator else _CPU_WORKING_BYTES
