"""The flags for images, in each form that a vLLM deployment may have them."""

import pytest
import typer

from stagewise._arguments.preparation import prepare
from stagewise._flags import image_flags
from stagewise.cli import _app
from stagewise_proto.errors import StagewiseError


@pytest.mark.parametrize(
    ("text", "limit", "notice"),
    [
        ('{"image": 10}', 10, ""),
        ('{"images": 10}', 10, ""),
        ("image=4,video=0", 4, ""),
        ('{"image": {"count": 2, "width": 512}, "video": 1}', 2, "video in --limit-mm-per-prompt has no effect"),
        ('{"image": {"width": 512}, "audio": 0}', None, ""),
        ("None", None, ""),
    ],
)
def test_a_limit_in_any_form(text, limit, notice, caplog):
    assert image_flags.parse_image_limit(text) == limit
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize("text", ["10", "{image: 10}", '{"image": -1}', '{"image": true}', "image=many", "image=1.5"])
def test_a_bad_limit_is_refused(text):
    with pytest.raises(StagewiseError, match=r"--limit-mm-per-prompt.*Write it as in"):
        image_flags.parse_image_limit(text)


def test_hosts_in_any_form(caplog):
    entries = ["a.test", "b.test:8443,10.0.0.5", '["c.test", "[::1]:80"]']
    assert image_flags.parse_media_domains(entries) == ("a.test", "b.test:8443", "10.0.0.5", "c.test", "[::1]:80")
    assert not caplog.text
    image_flags.parse_media_domains(["*.a.test", "https://b.test/"])
    assert caplog.text.count("matches no URL") == 2


def test_the_flags_on_a_command_line():
    line = "serve m --allowed-media-domains a.test b.test --mm-processor-kwargs.max_pixels 9 --language-model-only"
    assert prepare(line.split(), typer.main.get_command(_app).commands, {}, pytest.fail) == [
        "serve",
        "--allowed-media-domains=a.test",
        "--allowed-media-domains=b.test",
        "--language-model-only",
        '--mm-processor-kwargs={"max_pixels": 9}',
        "--",
        "m",
    ]
