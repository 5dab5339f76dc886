"""Gets and checks the images of requests, on threads of its own, so that no other request waits for that."""

import asyncio
import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from stagewise_proto import image_files
from stagewise_proto.image_files import BadImage, ImageSize
from stagewise_proto.image_geometry import ImageGeometry
from stagewise_router.media import url_reader
from stagewise_router.media.image_prompt import CheckedImage
from stagewise_router.settings import RouterSettings

MAX_REQUEST_BYTES = 64 << 20  # For the files of one request together.
MAX_READING_BYTES = 256 << 20  # For the files of all requests that are being read.
ALL_DOWNLOADS_SECONDS = 30  # For all of one request's downloads.
_DOWNLOADS_AT_ONCE = 4  # For each request.
_THREADS = 2  # The largest image takes 256 MiB while it is checked, so this also bounds the memory.
_REMEMBERED_FILES = 4096  # A conversation sends its earlier images again with every turn.
_Result = TypeVar("_Result")


class TooManyImageBytes(Exception):
    """Other requests' images take all the memory that images may have."""


class ImageReader:
    """Turns the URLs of a request's images into files that are known to be sound."""

    def __init__(self, settings: RouterSettings, geometry: ImageGeometry) -> None:
        self._limit = settings.images_per_prompt
        self._geometry = geometry
        self._fetcher = url_reader.UrlFetcher(settings.allowed_media_domains)
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._reading_bytes = 0
        # The sizes of the files that were checked lately, by cache salt and digest, least recently used first.
        self._sizes = OrderedDict[tuple[bytes, bytes], ImageSize]()

    async def read(
        self, urls: Sequence[str], cache_salt: str, check_tokens: Callable[[int], None]
    ) -> list[CheckedImage]:
        """Return a request's images, or raise a BadImage that names the one at fault.

        The cheap checks of all images come before any is decoded. One of them is `check_tokens`, which is told about
        how many tokens the images have together, and may raise.
        """
        if len(urls) > self._limit:
            raise BadImage(
                f"The request has {len(urls)} images, over the limit of {self._limit}. "
                "Send fewer, or start the server with a higher --limit-mm-per-prompt."
            )
        for index, url in enumerate(urls):
            if not url_reader.is_data_url(url):
                with _naming(index):
                    self._fetcher.check(url)

        with self._byte_counter() as count_bytes:
            files = await self._files(urls, count_bytes)
            tokens = 0
            for index, file in enumerate(files):
                with _naming(index):
                    tokens += self._tokens(await self._on_thread(image_files.stored_size, file))
            check_tokens(tokens)
            salt = await self._on_thread(_digest_of, cache_salt.encode())
            return [await self._checked(index, file, salt) for index, file in enumerate(files)]

    async def _files(self, urls: Sequence[str], count_bytes: Callable[[int], None]) -> list[bytes]:
        files: dict[int, bytes] = {}
        for index, url in enumerate(urls):
            if url_reader.is_data_url(url):
                with _naming(index):
                    files[index] = await self._on_thread(url_reader.read_data_url, url)
                    count_bytes(len(files[index]))
        remote = (index for index in range(len(urls)) if not url_reader.is_data_url(urls[index]))

        async def download_some() -> None:
            for index in remote:
                with _naming(index):
                    files[index] = await self._fetcher.fetch(urls[index], count_bytes)

        try:
            async with asyncio.timeout(ALL_DOWNLOADS_SECONDS), asyncio.TaskGroup() as downloads:
                for _ in range(min(_DOWNLOADS_AT_ONCE, len(urls) - len(files))):
                    downloads.create_task(download_some())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            raise BadImage(
                f"The images did not all arrive within {ALL_DOWNLOADS_SECONDS} s. Send them as data URLs."
            ) from None
        return [files[index] for index in range(len(urls))]

    async def _checked(self, index: int, file: bytes, salt: bytes) -> CheckedImage:
        digest = await self._on_thread(_digest_of, file)
        with _naming(index):
            size = self._sizes.pop((salt, digest), None) or await self._on_thread(image_files.checked_size, file)
            self._tokens(size)
        self._sizes[salt, digest] = size
        if len(self._sizes) > _REMEMBERED_FILES:
            self._sizes.popitem(last=False)
        return CheckedImage(file, digest, size)

    def _tokens(self, size: ImageSize) -> int:
        tokens = self._geometry.tokens(size)
        if tokens > self._geometry.most_tokens:  # The first stage would never have room for it.
            raise BadImage(f"It has {tokens} tokens, over the model's {self._geometry.most_tokens}. Scale it down.")
        return tokens

    @contextmanager
    def _byte_counter(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts a request's bytes against both limits, until the block ends."""
        own_bytes = 0

        def count_bytes(size: int) -> None:
            nonlocal own_bytes
            if own_bytes + size > MAX_REQUEST_BYTES:
                raise BadImage(f"It takes the request's images over {MAX_REQUEST_BYTES:,} bytes. Send smaller ones.")
            if self._reading_bytes + size > MAX_READING_BYTES:
                raise TooManyImageBytes("Too many images of other requests are being read. Try again shortly.")
            own_bytes += size
            self._reading_bytes += size

        try:
            yield count_bytes
        finally:
            self._reading_bytes -= own_bytes

    async def _on_thread(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Run one piece of work. A request has one such piece at a time, so requests take turns image by image."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, functools.partial(work, *arguments))


@contextmanager
def _naming(index: int) -> Iterator[None]:
    """Say in the block's errors which of the request's images they are about."""
    try:
        yield
    except BadImage as error:
        raise BadImage(f"Image {index + 1} of the request cannot be used. {error}") from error


def _digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
