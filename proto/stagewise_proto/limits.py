"""Bounds that routers and stages both enforce."""

MAX_TOP_LOGPROBS = 20
MIN_PAGE_SIZE = 16
