"""The key file: what it may hold, what is wrong with it, and how the router follows its changes."""

import asyncio
import logging
import random
import traceback
from pathlib import Path

import pytest

from stagewise_proto.errors import StagewiseError
from stagewise_router.keys.key_file import NamedKey, parse_keys
from stagewise_router.keys.keyring import Keyring

PATH = Path("keys.yaml")
SAMPLE = """\
# Who may call the model.
research:
  secrets:
    - hush-old
    - 'hush#new'  # since May
  max_concurrent_requests: 8
  tokens-per-minute: 200_000
  shared_cache: lab
équipe-2: {secrets: 0123}
"""
KEYS = [NamedKey("research", ("hush-old", "hush#new"), 8, 200_000, "lab"), NamedKey("équipe-2", ("0123",))]


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("\n", "  \r\n\r\n").encode(),
        b"---\n" + SAMPLE.rstrip().encode(),
    ],
)
def test_a_file_is_read_however_it_was_saved(content):
    assert parse_keys(content, PATH) == KEYS
    assert "hush" not in repr(KEYS)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "is empty"),
        ("---\n# a: {secrets: hush}\n", "is empty"),
        ("hush\n", "line 1: This is not a key's name"),
        ("- hush\n", "line 1: This is not a key's name"),
        ("hush: alice\n", "line 1: This key has no secrets"),
        ("a:\n  tokens_per_minute: 5\n", "line 1: This key has no secrets"),
        ("a:\n  secret: hush\n", "line 2: A key has no such field. Did you mean `secrets:`?"),
        ("a:\n  secrets: x\n  hush: y\n", "line 3: A key has no such field"),
        ("a:\n  secrets: x\n  secrets: hush\n", "line 3: The key has secrets already"),
        ("a:\n  secrets: []\n", "line 2: The list of secrets is empty"),
        ("a:\n  secrets: ['']\n", "line 2: A secret is missing"),
        ("a:\n  secrets: #hush\n", "line 2: A secret is missing"),
        ("a:\n  secrets: !hush\n", "line 2: A secret is missing"),
        ("a:\n  secrets: &hush\n", "line 2: A secret is missing"),
        ("a:\n  secrets: null\n", "line 2: A secret is missing"),
        ("a:\n  secrets: *hush\n", "line 2: This is not valid YAML"),
        ("a:\n\tsecrets: hush\n", "line 2: This is not valid YAML"),
        ('a:\n  secrets: "hush\\UFFFFFFFF"\n', "This is not valid YAML"),
        ("a: " + "[" * 700, "This is not valid YAML"),
        ("a:\n  secrets: hush,other\n", "line 2: A secret must be printable ASCII"),
        ("a:\n  secrets: \u201chush\u201d\n", "line 2: A secret must be printable ASCII"),
        ("a:\n  secrets: hush\x00\n", "is not plain text"),
        ("a: {secrets: hush}\na: {secrets: x}\n", "line 2: An earlier key has this name"),
        ("a: {secrets: hush}\nb: {secrets: hush}\n", "line 2: This key has a secret of an earlier key"),
        ("hush: {secrets: x}\nb: {secrets: hush}\n", "line 1: This name is also a secret"),
        ('"hush\\n": {secrets: x}\n', "line 1: A name must have"),
        ("a: {secrets: x, shared_cache: ''}\n", "line 1: A name must have"),
        *((f"a:\n  secrets: x\n  tokens_per_minute: {limit}\n", "line 3: A limit must be") for limit in
          ("0", "-1", "1.000", "1,000", "10k", "", "true", "hush", "9" * 400)),
    ],
    ids=lambda value: ascii(value[:40]),
)  # fmt: skip
def test_a_mistake_is_reported_by_its_line_and_never_quoted(content, problem):
    with pytest.raises(StagewiseError) as caught:
        parse_keys(content.encode(), PATH)
    assert problem in str(caught.value)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_damaged_file_gives_keys_or_an_error_that_quotes_nothing():
    generator, refused = random.Random(0), 0
    for _ in range(400):
        content = bytearray(SAMPLE.encode())
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(content))
            content[start : start + generator.randrange(8)] = [generator.choice(b" \n\t:-[]{},'\"*&!|>%@\\\xff")]
        try:
            assert all(key.secrets and all(key.secrets) for key in parse_keys(bytes(content), PATH))
        except StagewiseError as error:
            refused += 1
            assert "hush" not in str(error)
    assert 200 < refused < 400


def look(keyring, times=2):
    async def run():
        for _ in range(times):
            await keyring.look_at_file()

    asyncio.run(run())


def name_of(keyring, secret):
    caller = keyring.identify([secret])
    return caller and caller.key_name


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "keys.yaml"
    path.write_text("a: {secrets: hush-1}")
    return path


def test_a_file_that_is_replaced_by_a_rename_is_followed(path):
    keyring = Keyring(path=path)
    new = path.with_suffix(".new")
    new.write_text("a: {secrets: hush-2}")
    new.replace(path)
    look(keyring)
    assert (name_of(keyring, "hush-1"), name_of(keyring, "hush-2")) == (None, "a")


def test_a_kubernetes_secret_is_followed_through_its_links(tmp_path):
    def publish(version):
        (tmp_path / f"..{version}").mkdir()
        (tmp_path / f"..{version}" / "keys.yaml").write_text(f"a: {{secrets: hush-{version}}}")
        (tmp_path / "..data_tmp").symlink_to(f"..{version}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish(1)
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    keyring = Keyring(path=tmp_path / "keys.yaml")
    publish(2)
    look(keyring)
    assert (name_of(keyring, "hush-1"), name_of(keyring, "hush-2")) == (None, "a")


@pytest.mark.parametrize("content", ["", "a: {secrets: [hush-2", None])
def test_a_broken_file_leaves_the_keys_as_they_were_and_is_logged_once(path, caplog, content):
    keyring = Keyring(path=path)
    path.unlink()
    if content is not None:
        path.write_text(content)
    look(keyring, times=5)
    assert [name_of(keyring, secret) for secret in ("hush-1", "hush-2", "")] == ["a", None, None]
    (error,) = (record.getMessage() for record in caplog.records if record.levelno == logging.ERROR)
    assert "stay as they were" in error
    assert "hush" not in error
    assert next(keyring.collect()).samples[0].value == 0
    path.write_text("a: {secrets: hush-1}")
    look(keyring)
    assert next(keyring.collect()).samples[0].value == 1


def test_half_of_a_file_that_is_being_written_is_not_taken(path):
    keyring = Keyring(path=path)
    path.write_text("a:\n  secrets: hu")
    look(keyring, times=1)
    assert (name_of(keyring, "hu"), name_of(keyring, "hush-1")) == (None, "a")


def test_a_file_without_keys_shuts_everyone_out(path):
    keyring = Keyring(path=path)
    path.write_text("{}")
    look(keyring)
    assert [keyring.identify(offered) for offered in ([], [""], ["hush-1"])] == [None] * 3
    assert Keyring(path=path).identify([]) is None


def test_a_key_that_is_removed_and_put_back_keeps_its_use(path):
    keyring = Keyring(path=path)
    account = keyring.identify(["hush-1"]).account
    for content in "{}", "a: {secrets: hush-2}":
        path.write_text(content)
        look(keyring)
    assert keyring.identify(["hush-2"]).account is account


def test_no_requested_salt_reaches_the_cache_of_another_key(path):
    path.write_text("a: {secrets: s1}\nb: {secrets: s2, shared_cache: a}\nc: {secrets: s3, shared_cache: a}")
    keyring = Keyring(["f1", "f2"], path)
    a, b, c, flag, other_flag = (keyring.identify([secret]) for secret in ("s1", "s2", "s3", "f1", "f2"))
    assert (b.cache_salt("x"), flag.cache_salt("x")) == (c.cache_salt("x"), other_flag.cache_salt("x"))
    requested = ["", "a", "a\n", *(caller.cache_salt("") for caller in (a, b, flag))]
    assert len({caller.cache_salt(salt) for caller in (a, b, flag) for salt in requested}) == 3 * len(requested)
