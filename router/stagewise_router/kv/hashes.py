"""Computes the hash under which the prefix cache finds each page."""

import hashlib
from collections.abc import Sequence

from stagewise_router.requests.request import Request

_POSITION_BYTES = 4


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class PrefixHasher:
    """Hashes each full page of a request, from the page's tokens and images and the hash of the page before.

    The chain starts from the request's salt and from every stage's fingerprint. So a stage that has restarted, or has
    changed its layers, is never credited with a page that it does not hold.
    """

    def __init__(self, fingerprints: Sequence[bytes], page_size: int) -> None:
        self._root = _sha256(b"".join(map(_sha256, fingerprints)))
        self.page_size = page_size

    def hash_prompt(self, request: Request) -> None:
        """Hash the full pages of a request's prompt, unless that was done already, perhaps for one of its siblings.

        This touches only the request, so another thread may call it before the scheduler has the request.
        """
        shared = request.shared
        if shared.hash_root != self._root:
            shared.hashes = []
            self._hash_pages(request, shared.hashes, request.prompt_tokens)
            shared.hash_root = self._root

    def extend(self, request: Request) -> None:
        """Add to `request.kv.hashes` those of the pages that have filled up since the last call."""
        hashes = request.kv.hashes
        if not hashes:
            self.hash_prompt(request)
            hashes += request.shared.hashes
        self._hash_pages(request, hashes, len(request.tokens))

    def _hash_pages(self, request: Request, hashes: list[bytes], tokens: int) -> None:
        """Continue the chain `hashes` over the full pages among the request's first `tokens` tokens."""
        size = self.page_size
        for page in range(len(hashes), tokens // size):
            previous = hashes[-1] if hashes else _sha256(self._root + request.cache_salt.encode())
            start, end = page * size, (page + 1) * size
            content = request.tokens[start:end].tobytes()
            for image in request.images:  # All images have the same token ids, so only this tells them apart.
                if image.overlaps(start, end):
                    content += image.digest + image.start.to_bytes(_POSITION_BYTES, "little")
            hashes.append(_sha256(previous + content))
