"""Pictures that the tests draw, and the parts of a request that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    """Draw coloured blobs with a fine grain, so that any error in scaling or cutting changes the pixels."""
    generator = np.random.default_rng([width, height, seed])
    blobs = Image.fromarray(generator.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.blend(blobs, Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)), 0.3)


def shape(kind, colour, size=(512, 384)):
    """Draw one large shape on white."""
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    if kind == "circle":
        draw.circle((x, y), radius, colour)
    elif kind == "square":
        draw.rectangle((x - radius, y - radius, x + radius, y + radius), colour)
    else:
        draw.regular_polygon((x, y, radius * 1.2), 3, fill=colour)
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height, bits=8, colour_type=2):
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))


def data_url(file, media_type="image/png"):
    """Return the URL of a file's bytes, or of a picture saved as PNG."""
    file = saved(file) if isinstance(file, Image.Image) else file
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def user(*contents):
    """Return a user's message whose content is a list of texts and pictures."""
    return {"role": "user", "content": list(contents)}


def pictures_in(messages):
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for parts in lists for part in parts if isinstance(part, Image.Image)]


def with_parts(messages, image_part):
    """Turn the texts and pictures in messages into parts. `image_part` makes that of a picture."""

    def part(content):
        return {"type": "text", "text": content} if isinstance(content, str) else image_part(content)

    return [
        message | {"content": list(map(part, message["content"]))} if isinstance(message["content"], list) else message
        for message in messages
    ]


def for_template(messages):
    return with_parts(messages, lambda _: {"type": "image"})


def for_chat_completions(messages):
    return with_parts(messages, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}})
