"""Data URLs as clients write them, and the guards on downloads. Every server here is the test's own."""

import asyncio
import base64
import random
from urllib.parse import quote

import pytest

from stagewise_proto import image_files
from stagewise_proto.image_files import BadImage
from stagewise_proto.image_geometry import QwenGeometry
from stagewise_router.media import image_reader, url_reader
from stagewise_router.media.image_reader import ImageReader, TooManyImageBytes
from stagewise_router.settings import RouterSettings
from support.drawings import data_url, noise, png_chunk, png_header, saved
from support.image_host import ImageHost

FILE = saved(noise(60, 40))
LONG = random.Random(0).randbytes(700_001)  # Its base64 spans several slices, and needs padding.


@pytest.fixture
def host():
    with ImageHost(FILE) as server:
        yield server


@pytest.fixture
def other_host():
    with ImageHost(FILE) as server:
        yield server


def new_reader(*allowed, **settings):
    return ImageReader(RouterSettings("model", allowed_media_domains=allowed, **settings), QwenGeometry())


def read(reader, *urls, salt="", check_tokens=lambda tokens: None):
    return asyncio.run(reader.read(urls, salt, check_tokens))


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{base64.b64encode(LONG).decode()}",
        f" DATA:application/octet-stream;charset=utf-8;BASE64,{base64.b64encode(LONG).decode()}\n",
        f"data:;base64,{base64.encodebytes(LONG).decode()}",
        f"data:image/jpg;base64,{base64.urlsafe_b64encode(LONG).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(base64.b64encode(LONG), safe='')}",
        "data:image/png;base64," + "".join(f"%{byte:02X}" for byte in base64.b64encode(LONG)),
    ],
    ids=["plain", "upper case", "wrapped", "for URLs", "escaped", "all escaped"],
)
def test_a_data_url_in_any_spelling(url):
    assert url_reader.read_data_url(url) == LONG


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/svg+xml,<svg/>", "not in base64"),
        ("data:image/png;base64,b'iVBORw0KGgo='", "invalid base64"),
        ("data:image/png;base64,AAAAA", "invalid base64"),
        ("data:image/png;base64,\ud800", "invalid base64"),
        ("data:image/png;base64,", "not a JPEG"),
        (base64.b64encode(FILE).decode(), "neither a data URL nor http"),
        ("", "neither a data URL nor http"),
        ("http://", "neither a data URL nor http"),
        ("http://\x00/", "not valid"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_url_is_named_by_its_number(url, message):
    with pytest.raises(BadImage, match=f"Image 2 of the request cannot be used.*{message}"):
        read(new_reader(), data_url(FILE), url)


def test_a_local_file_is_never_read(tmp_path, host):
    path = tmp_path / "picture.png"
    path.write_bytes(FILE)
    reader = new_reader(host.address, "localhost", "")
    for url in path.as_uri(), str(path), f"file://localhost{path}", f"{host.url}/redirect/file://localhost{path}":
        with pytest.raises(BadImage, match="local files are not read"):
            read(reader, url)


def test_only_allowed_hosts_are_dialled(host, other_host):
    for reader, url in [
        (new_reader(), host.url),
        (new_reader(other_host.address), host.url),
        (new_reader("localhost"), host.url),
        (new_reader("27.0.0.1", "127.0.0"), host.url),
        (new_reader(other_host.address), f"http://{other_host.address}@{host.address}"),
    ]:
        with pytest.raises(BadImage, match="not among the server's --allowed-media-domains"):
            read(reader, f"{url}/picture")
    assert host.requests == other_host.requests == []
    for entry in "127.0.0.1", host.address:
        (image,) = read(new_reader(entry), f"{host.url}/picture")
        assert (image.file, image.size) == (FILE, (40, 60))


def test_each_redirect_is_checked(host, other_host):
    url = f"{host.url}/redirect/{other_host.url}/picture"
    with pytest.raises(BadImage, match=r"redirects to another URL.*not among"):
        read(new_reader(host.address), url)
    assert other_host.requests == []
    assert read(new_reader(host.address, other_host.address), url)[0].file == FILE
    assert read(new_reader(host.address), f"{host.url}/redirect//picture")[0].file == FILE


def test_downloads_keep_their_order_and_share_no_cookies(host):
    reader, other = new_reader(host.address), saved(noise(30, 30))
    urls = [f"{host.url}/picture", data_url(other)] * 6
    assert [image.file for image in read(reader, *urls)] == [FILE, other] * 6
    assert [headers["cookie"] for _, headers in host.requests] == [None] * 6


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "status 404"),
        ("loop", "redirects more than 5 times"),
        ("announced", "more than the limit of 20,971,520 bytes"),
        ("endless", "more than the limit of 20,971,520 bytes"),
        ("short", "could not be fetched"),
        ("compressed", "not a JPEG"),
        ("redirect/http://127.0.0.1:port/", "could not be fetched"),
    ],
)
def test_a_download_is_bounded(host, path, message):
    with pytest.raises(BadImage, match=message):
        read(new_reader(host.address), f"{host.url}/picture", f"{host.url}/{path}")


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(url_reader, "FETCH_SECONDS", "did not arrive"), (image_reader, "ALL_DOWNLOADS_SECONDS", "did not all arrive")],
)
def test_a_trickle_runs_out_of_time(host, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 0.2)
    with pytest.raises(BadImage, match=message):
        read(new_reader(host.address), f"{host.url}/trickle")


def test_bytes_are_limited_for_one_request_and_for_all(monkeypatch):
    reader = new_reader()
    monkeypatch.setattr(image_reader, "MAX_REQUEST_BYTES", 2 * len(FILE))
    monkeypatch.setattr(image_reader, "MAX_READING_BYTES", 3 * len(FILE))
    with pytest.raises(BadImage, match=r"Image 3.*takes the request's images over"):
        read(reader, *[data_url(FILE)] * 3)

    async def together():
        reads = (reader.read([data_url(FILE)] * 2, "", lambda tokens: None) for _ in range(2))
        return await asyncio.gather(*reads, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(together())} == {list, TooManyImageBytes}
    assert len(read(reader, *[data_url(FILE)] * 2)) == 2


def test_nothing_is_decoded_until_every_cheap_check_has_passed(host, monkeypatch):
    decoded, checked_size = [], image_files.checked_size
    monkeypatch.setattr(image_files, "checked_size", lambda file: decoded.append(file) or checked_size(file))
    reader, good = new_reader(host.address, image_limit=2), data_url(FILE)

    def refuse(tokens):
        raise OverflowError(tokens)

    with pytest.raises(BadImage, match="has 3 images, over the limit of 2"):
        read(reader, good, good, f"{host.url}/picture")
    with pytest.raises(BadImage, match="9,000 x 9,000 pixels"):
        read(reader, good, data_url(png_header(9000, 9000) + png_chunk(b"IDAT", b"")))
    with pytest.raises(OverflowError, match=r"^12$"):
        read(reader, good, good, check_tokens=refuse)
    assert decoded == host.requests == []

    for salt in "", "", "another tenant":  # A conversation's earlier images are not decoded again.
        read(reader, good, good, salt=salt)
    assert decoded == [FILE, FILE]
