"""The one error that reaches an operator as a message instead of a traceback."""

from collections.abc import Collection


class StagewiseError(Exception):
    """Its text names the cause and the remedy."""


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def listing(items: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(sorted(items)[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
