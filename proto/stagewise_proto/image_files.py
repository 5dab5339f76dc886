"""Reads an image's file as a viewer shows it. The router does so to check it, and the first stage to encode it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from stagewise_proto.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

# Pillow reads many more, some by starting other programs. A file's own bytes decide which of these it is.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"
# What undoes each EXIF orientation. Pillow's `exif_transpose` also rewrites the EXIF data, and fails on some cameras'.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = Image.Transpose.TRANSPOSE, Image.Transpose.ROTATE_270, Image.Transpose.TRANSVERSE, Image.Transpose.ROTATE_90
# A JPEG's scan takes ten bytes and passes over all pixels, so a small file could take hours. Encoders write about ten.
_MOST_JPEG_SCANS = 100
# A scan's marker, and the high byte of its header's length. With both, a video at the file's end seldom looks like one.
_JPEG_SCAN_START = b"\xff\xda\x00"
_RUN_LENGTH_BMP = 1, 2  # Pillow decodes these kinds of compression pixel by pixel, in Python.
# Enough for the tallest PNG, even with a chunk for each row.
_MOST_READS = 8 * MAX_IMAGE_SIDE
_TOO_LARGE = f"The limit is {MAX_IMAGE_PIXELS:,} pixels, and {MAX_IMAGE_SIDE:,} on a side. Scale it down."


class BadImage(Exception):
    """An image cannot be used. The text gives the cause and the remedy, in sentences that call the image "it"."""


class ImageSize(NamedTuple):
    """The size of an image, in pixels."""

    height: int
    width: int


class _FileOfFewPieces(io.BytesIO):
    """Refuses a file that Pillow reads in very many pieces, such as a JPEG that is blank after its first bytes.

    Pillow steps through those in Python, which would take seconds and slow down every other thread.
    """

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise BadImage("Its file is damaged (it is mostly filler). Save it again.")
        return super().read(size)


def stored_size(file: bytes) -> ImageSize:
    """Return the size in a file's header, before any rotation. Raise if it is over the limits. Nothing is decoded."""
    with _opened(file) as image:
        return ImageSize(image.height, image.width)


def checked_size(file: bytes) -> ImageSize:
    """Return the size that `decode` gives a file. Its pixels are read and dropped, since only that reveals damage."""
    with _opened(file) as image:
        image.load()
        if _turn_of(image) in _SIDEWAYS:
            return ImageSize(image.width, image.height)
        return ImageSize(image.height, image.width)


def decode(file: bytes) -> Image.Image:
    """Return a file's first frame: upright, in 8-bit sRGB, and on white wherever it is transparent."""
    with _opened(file) as image:
        image.load()
        turn = _turn_of(image)
        shown = _on_white(_in_8_bits(image), image.info.get("icc_profile"))
        return shown if turn is None else shown.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    """Read and check a file's header. Whatever goes wrong with the file in the block is raised as a BadImage."""
    if len(file) > MAX_IMAGE_BYTES:
        raise BadImage(f"It has {len(file):,} bytes, over the limit of {MAX_IMAGE_BYTES:,}. Compress it further.")
    try:
        with Image.open(_FileOfFewPieces(file), formats=_FORMATS) as image:
            _check_cost(image, file)
            yield image
    except (BadImage, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImage(f"It has too many pixels. {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise BadImage("It is not a JPEG, PNG, WebP, GIF, BMP or AVIF file. Convert it to one of those.") from error
    except Exception as error:  # Pillow's parsers raise many kinds.
        raise BadImage(f"Its file is damaged ({error}). Save it again.") from error


def _check_cost(image: Image.Image, file: bytes) -> None:
    """Refuse an image that would take too much memory or time to decode."""
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
        raise BadImage(f"It has {image.width:,} x {image.height:,} pixels. {_TOO_LARGE}")
    if image.format in ("JPEG", "MPO") and file.count(_JPEG_SCAN_START) > _MOST_JPEG_SCANS:
        raise BadImage(f"It is a JPEG of more than {_MOST_JPEG_SCANS} scans. Save it again.")
    if image.format == "BMP" and image.info["compression"] in _RUN_LENGTH_BMP:
        raise BadImage("It is a compressed BMP. Convert it to PNG.")


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Return what makes an image upright. Like a viewer, this ignores EXIF data that cannot be read."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey down, which Pillow's own conversion would clip to white. It reads 16-bit colour as 8 bits."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:  # One level stands for the transparent pixels.
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _on_white(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return an image in sRGB, with white behind its transparent parts."""
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    with_alpha = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(_in_srgb(with_alpha, profile), mask=with_alpha.getchannel("A"))
    return white


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an image to RGB through its colour profile. One that is broken or of another kind is ignored."""
    if profile:
        opaque = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        try:
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(own).startswith("sRGB"):
                return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), opaque.mode, "RGB").apply(opaque)
        except (ImageCms.PyCMSError, OSError):
            pass
    return image.convert("RGB")
