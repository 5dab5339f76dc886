"""Pictures as people really save them come out as a viewer shows them, and bad ones are refused."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from stagewise_proto import image_files
from stagewise_proto.image_files import BadImage
from stagewise_proto.limits import MAX_IMAGE_BYTES, MAX_IMAGE_SIDE
from support.drawings import noise, png_chunk, png_header, saved

RED, GREEN, BLUE, GREY, WHITE = (220, 30, 30), (30, 200, 60), (20, 40, 230), (128, 128, 128), (255, 255, 255)
WIDTH, HEIGHT = 64, 32


def quarters(*colours, mode="RGB"):
    """Return a wide picture with these colours in its corners, row by row."""
    image = Image.new(mode, (WIDTH, HEIGHT))
    for index, colour in enumerate(colours):
        left, top = index % 2 * WIDTH // 2, index // 2 * HEIGHT // 2
        image.paste(colour, (left, top, left + WIDTH // 2, top + HEIGHT // 2))
    return image


def png_of_16_bits(levels, colour_type, extra=b""):
    """Write a PNG by hand, since Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    return png_header(WIDTH, HEIGHT, 16, colour_type) + extra + png_chunk(b"IDAT", zlib.compress(rows)) + END


def exif(orientation):
    data = Image.Exif()
    data[ExifTags.Base.Orientation] = orientation
    return data


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


END = png_chunk(b"IEND", b"")
COLOURS = RED, GREEN, BLUE, GREY
PLAIN = quarters(*COLOURS)
GREYS = [(level,) * 3 for level in (0, 64, 128, 200)]
GREY_LEVELS = np.asarray(quarters(*GREYS).convert("L"), np.uint16) * 257
HOLED = quarters((*RED, 255), (0, 0, 0, 0), (0, 0, 0, 128), (*BLUE, 255), mode="RGBA")
ON_WHITE = RED, WHITE, (127, 127, 127), BLUE
PALETTE = PLAIN.quantize(4)
OTHER_FRAME = dict(save_all=True, append_images=[Image.new("RGB", PLAIN.size, "black")])
ON_ITS_SIDE = PLAIN.transpose(Image.Transpose.ROTATE_90)  # As a phone that is held upright stores it.
# Each file, with the colours that a viewer shows in its corners.
VARIANTS = {
    "JPEG": (saved(PLAIN, "JPEG", quality=95), COLOURS),
    "progressive JPEG": (saved(PLAIN, "JPEG", quality=95, progressive=True), COLOURS),
    "JPEG with an EXIF rotation": (saved(ON_ITS_SIDE, "JPEG", quality=95, exif=exif(6)), COLOURS),
    "JPEG with broken EXIF": (saved(PLAIN, "JPEG", quality=95, exif=b"Exif\0\0nonsense"), COLOURS),
    "JPEG with a video appended": (saved(PLAIN, "JPEG", quality=95) + random.Random(0).randbytes(9999), COLOURS),
    "JPEG of two pictures": (saved(PLAIN, "MPO", quality=95, **OTHER_FRAME), COLOURS),
    "greyscale JPEG": (saved(quarters(*GREYS).convert("L"), "JPEG", quality=95), GREYS),
    "CMYK JPEG": (saved(PLAIN.convert("CMYK"), "JPEG", quality=95), COLOURS),
    "CMYK JPEG with an RGB profile": (
        saved(PLAIN.convert("CMYK"), "JPEG", quality=95, icc_profile=profile_with_red_and_blue_swapped()),
        COLOURS,
    ),
    "PNG with a colour profile": (
        saved(quarters(*(colour[::-1] for colour in COLOURS)), icc_profile=profile_with_red_and_blue_swapped()),
        COLOURS,
    ),
    "PNG with a broken profile": (saved(PLAIN, icc_profile=b"nonsense" * 20), COLOURS),
    "PNG with an EXIF rotation": (saved(ON_ITS_SIDE, exif=exif(6)), COLOURS),
    "PNG with transparency": (saved(HOLED), ON_WHITE),
    "PNG with a transparent colour": (saved(PLAIN, transparency=GREEN), (RED, WHITE, BLUE, GREY)),
    "PNG with a transparent palette entry": (
        saved(PALETTE, transparency=PALETTE.getpixel((0, 0))),
        (WHITE, GREEN, BLUE, GREY),
    ),
    "greyscale PNG with transparency": (
        saved(quarters((0, 255), (0, 0), (0, 128), (64, 255), mode="LA")),
        (GREYS[0], WHITE, (127, 127, 127), GREYS[1]),
    ),
    "black and white PNG": (saved(quarters(0, 1, 1, 0, mode="1")), (GREYS[0], WHITE, WHITE, GREYS[0])),
    "16-bit greyscale PNG": (png_of_16_bits(GREY_LEVELS, 0), GREYS),
    "16-bit greyscale PNG with a transparent level": (
        png_of_16_bits(GREY_LEVELS, 0, png_chunk(b"tRNS", struct.pack(">H", 64 * 257))),
        (GREYS[0], WHITE, *GREYS[2:]),
    ),
    "16-bit colour PNG": (png_of_16_bits(np.asarray(PLAIN, np.uint16) * 257, 2), COLOURS),
    "16-bit PNG with transparency": (png_of_16_bits(np.asarray(HOLED, np.uint16) * 257, 6), ON_WHITE),
    "animated PNG": (saved(PLAIN, **OTHER_FRAME), COLOURS),
    "WebP": (saved(PLAIN, "WEBP", quality=95), COLOURS),
    "WebP with transparency": (saved(HOLED, "WEBP", lossless=True), ON_WHITE),
    "WebP with an EXIF rotation": (saved(ON_ITS_SIDE, "WEBP", lossless=True, exif=exif(6)), COLOURS),
    "animated WebP": (saved(PLAIN, "WEBP", lossless=True, **OTHER_FRAME), COLOURS),
    "animated GIF": (saved(PLAIN, "GIF", **OTHER_FRAME), COLOURS),
    "GIF with transparency": (saved(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))), (WHITE, *COLOURS[1:])),
    "BMP": (saved(PLAIN, "BMP"), COLOURS),
    "AVIF with a rotation": (saved(ON_ITS_SIDE, "AVIF", quality=95, exif=exif(6)), COLOURS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_is_read_as_a_viewer_shows_it(name):
    file, colours = VARIANTS[name]
    image = image_files.decode(file)
    assert (image.mode, image.size) == ("RGB", (WIDTH, HEIGHT))
    assert image_files.checked_size(file) == (HEIGHT, WIDTH)
    corners = [image.getpixel((x, y)) for y in (4, HEIGHT - 5) for x in (4, WIDTH - 5)]
    lossy = any(kind in name for kind in ("JPEG", "AVIF")) or name == "WebP"
    assert np.abs(np.subtract(corners, colours)).max() <= (4 if lossy else 1)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_undone_as_by_pillow(orientation):
    file = saved(noise(30, 20), "JPEG", exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert np.array_equal(image_files.decode(file), expected)
    assert image_files.checked_size(file) == expected.size[::-1]


def with_many_scans():
    file = saved(PLAIN, "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    return file[:-2] + last_scan * 100 + file[-2:]


def with_many_scans_of_one_channel():
    """Return a JPEG that is not progressive. Such a file may have a scan for each channel, and may repeat them."""
    file = saved(PLAIN, "JPEG")
    empty_scan = bytes.fromhex("ffda 0008 01 0100 003f00")
    return file[: file.index(b"\xff\xda")] + empty_scan * 101 + file[-2:]


def run_length_bmp():
    rows = bytes([1, 1, 0, 0]) * HEIGHT  # One pixel, and then the end of the row.
    header = struct.pack("<IiiHHIIiiII", 40, WIDTH, HEIGHT, 1, 8, 1, len(rows), 0, 0, 2, 0)
    return b"BM" + struct.pack("<IHHI", 0, 0, 0, 62) + header + bytes([0, 0, 255, 0, 255, 0, 0, 0]) + rows


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a JPEG, PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a JPEG, PNG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "not a JPEG, PNG"),
        (saved(PLAIN, "EPS"), "not a JPEG, PNG"),
        (png_header(8193, 8192) + png_chunk(b"IDAT", b""), "8,193 x 8,192 pixels. The limit is 67,108,864"),
        (png_header(11000, 11000) + png_chunk(b"IDAT", b""), "pixels. The limit is 67,108,864"),
        (png_header(100000, 100000) + png_chunk(b"IDAT", b""), "too many pixels"),
        (png_header(1, 40000) + png_chunk(b"IDAT", b""), "32,768 on a side"),
        (with_many_scans(), "more than 100 scans"),
        (with_many_scans_of_one_channel(), "more than 100 scans"),
        (run_length_bmp(), "compressed BMP"),
        (saved(PLAIN, "JPEG")[:20].ljust(1 << 20, b"\0"), "mostly filler"),
        (png_header(WIDTH, HEIGHT) + png_chunk(b"abCd", b"") * 200_000, "mostly filler"),
        (saved(PLAIN).ljust(MAX_IMAGE_BYTES + 1), "over the limit of 20,971,520"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_header_is_refused_before_any_pixel_is_decoded(file, message, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    for read in image_files.stored_size, image_files.checked_size, image_files.decode:
        with pytest.raises(BadImage, match=message):
            read(file)


def test_the_guards_on_decoding_time_let_real_files_pass():
    motion_photo = saved(PLAIN, "JPEG") + random.Random(0).randbytes(MAX_IMAGE_BYTES - 9999)
    assert image_files.checked_size(motion_photo) == (HEIGHT, WIDTH)

    deflate = zlib.compressobj()
    rows = [deflate.compress(bytes(4)) + deflate.flush(zlib.Z_SYNC_FLUSH) for _ in range(MAX_IMAGE_SIDE)]
    chunks = b"".join(png_chunk(b"IDAT", data) for data in [*rows, deflate.flush()])
    assert image_files.checked_size(png_header(1, MAX_IMAGE_SIDE) + chunks + END) == (MAX_IMAGE_SIDE, 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = saved(noise(200, 200), kind)
    with pytest.raises(BadImage):
        image_files.checked_size(file[: len(file) // 2])


@pytest.mark.filterwarnings("ignore")
def test_whatever_passes_the_routers_check_decodes_to_that_size_on_the_stage():
    generator = random.Random(0)
    passed = refused = 0
    for file, _ in VARIANTS.values():
        for _ in range(25):
            damaged = bytearray(file)
            for _ in range(generator.randint(1, 3)):
                damaged[generator.randrange(len(damaged))] = generator.randrange(256)
            try:
                height, width = image_files.stored_size(bytes(damaged))
                if height * width > 1 << 22:  # It would only take long.
                    continue
                height, width = image_files.checked_size(bytes(damaged))
            except BadImage:
                refused += 1
            else:
                passed += 1
                assert image_files.decode(bytes(damaged)).size == (width, height)
    assert min(passed, refused) > 100
