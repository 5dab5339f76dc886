"""Packs reasoning into the opaque fields that clients send back unread, so that the router need not store it.

OpenAI and Anthropic encrypt those fields to hide their models' reasoning. Ours is no secret, and is only encoded.
"""

import base64

_PREFIX = "stagewise."


def seal(text: str) -> str:
    """Return the opaque form of a text."""
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unseal(sealed: str) -> str:
    """Return the text that `seal` packed. A value that is damaged, or is from another server, has none."""
    if not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
