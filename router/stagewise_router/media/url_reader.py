"""Gets an image's file from its URL: a data URL, or an http(s) URL of a host that the operator allows.

Nothing else is ever read, so a client cannot reach the router's files, or the other servers of its network.
"""

import asyncio
import base64
import binascii
import re
from collections.abc import Callable, Collection
from urllib.parse import unquote_to_bytes

import httpx

from stagewise_proto import VERSION
from stagewise_proto.image_files import BadImage
from stagewise_proto.limits import MAX_IMAGE_BYTES

FETCH_SECONDS = 10  # For one image, from its first connection to its last byte.
_MOST_REDIRECTS = 5
_LONGEST_URL = 8192
_DATA_URL_HEAD = re.compile(r"\s{0,256}data:([^,]{0,256}),", re.IGNORECASE)
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A call into C holds the GIL, so base64 is decoded in slices. Their length is a multiple of 4.
_BASE64_SLICE = 1 << 18
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_SEND_AS_DATA = "Send it as a data URL, as in data:image/png;base64,..."
_TOO_LONG = f"It has more than the limit of {MAX_IMAGE_BYTES:,} bytes. Compress it further, or scale it down."


def is_data_url(url: str) -> bool:
    return _DATA_URL_HEAD.match(url) is not None


def read_data_url(url: str) -> bytes:
    """Return the bytes in a data URL, whatever media type it claims. Call it on a thread.

    Its base64 may be wrapped into lines, lack its padding, use the alphabet for URLs, or have percent escapes.
    """
    head = _DATA_URL_HEAD.match(url)
    if head is None or not head[1].strip().lower().endswith("base64"):
        raise BadImage(f"Its data URL is not in base64. {_SEND_AS_DATA}")
    file = bytearray()
    rest = b""  # What could not be decoded by itself at the end of the last slice.
    try:
        start = head.end()
        while start < len(url):
            end = start + _BASE64_SLICE
            if (escape := url.find("%", end - 2, end)) > 0:  # Keep an escape's three characters together.
                end = escape
            text = rest + unquote_to_bytes(url[start:end]).translate(_TO_STANDARD_BASE64, b" \t\r\n=")
            whole = len(text) - len(text) % 4
            file += base64.b64decode(text[:whole], validate=True)
            rest, start = text[whole:], end
            if len(file) > MAX_IMAGE_BYTES:
                raise BadImage(_TOO_LONG)
        file += base64.b64decode(rest.ljust(4, b"=") if rest else b"", validate=True)
    except (binascii.Error, UnicodeError) as error:
        raise BadImage(f"Its data URL has invalid base64 ({error}). Encode the file again.") from error
    return bytes(file)


class UrlFetcher:
    """Downloads images from the allowed hosts. An entry is a name or an address, and may add a port."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = {entry.lower() for entry in allowed}
        # Loading the certificates takes tens of milliseconds, so it is done once, and only if they can be needed.
        self._certificates = httpx.create_ssl_context() if allowed else True

    def check(self, url: str) -> httpx.URL:
        """Return a URL as it will be dialled, or raise if it may not be."""
        try:
            parsed = httpx.URL(url[: _LONGEST_URL + 1])
            host = parsed.host
        except (httpx.InvalidURL, UnicodeError) as error:
            raise BadImage(f"Its URL is not valid. {_SEND_AS_DATA}") from error
        if parsed.scheme not in _DEFAULT_PORTS or not host or len(url) > _LONGEST_URL:
            raise BadImage(f"Its URL is neither a data URL nor http(s), and local files are not read. {_SEND_AS_DATA}")
        port = parsed.port or _DEFAULT_PORTS[parsed.scheme]
        names = {host, parsed.raw_host.decode(), f"[{host}]"}
        if self._allowed.isdisjoint(names | {f"{name}:{port}" for name in names if ":" not in name or "[" in name}):
            raise BadImage(f"Its host {host!r} is not among the server's --allowed-media-domains. {_SEND_AS_DATA}")
        return parsed

    async def fetch(self, url: str, count_bytes: Callable[[int], None]) -> bytes:
        """Download a file. `count_bytes` is told of each piece as it arrives, and may raise."""
        target = self.check(url)
        # A compressed body could grow without bound, so none is asked for and none is expanded.
        headers = {"user-agent": f"stagewise/{VERSION}", "accept": "image/*", "accept-encoding": "identity"}
        try:
            # Each download has a client of its own, so that no cookie passes from one request to another.
            async with (
                asyncio.timeout(FETCH_SECONDS),
                httpx.AsyncClient(verify=self._certificates, headers=headers, timeout=None) as client,
            ):
                for _ in range(_MOST_REDIRECTS + 1):
                    async with client.stream("GET", target) as response:
                        if response.next_request is None:
                            return await _read_file(response, count_bytes)
                        target = self._check_redirect(response.next_request.url)
        except TimeoutError as error:
            raise BadImage(f"It did not arrive from {target.host} within {FETCH_SECONDS} s. {_SEND_AS_DATA}") from error
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError, ExceptionGroup) as error:
            cause = str(error) or type(error).__name__
            raise BadImage(f"It could not be fetched from {target.host} ({cause}). Check its URL.") from error
        raise BadImage(f"Its URL redirects more than {_MOST_REDIRECTS} times. Give the final one.")

    def _check_redirect(self, url: httpx.URL) -> httpx.URL:
        try:
            return self.check(str(url))
        except BadImage as error:
            raise BadImage(f"It redirects to another URL. {error}") from error


async def _read_file(response: httpx.Response, count_bytes: Callable[[int], None]) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise BadImage(f"Its server answered with status {response.status_code}. Check its URL.")
    announced = response.headers.get("content-length", "")
    if announced.isdecimal() and int(announced) > MAX_IMAGE_BYTES:
        raise BadImage(_TOO_LONG)
    file = bytearray()
    async for piece in response.aiter_raw():
        file += piece
        if len(file) > MAX_IMAGE_BYTES:
            raise BadImage(_TOO_LONG)
        count_bytes(len(piece))
    return bytes(file)
