"""Reads the values of the flags for images, in every form that vLLM has had for them."""

import json
import logging
import re
from collections.abc import Iterable
from typing import Any

from stagewise_proto.errors import StagewiseError, listing

_log = logging.getLogger(__name__)
_IMAGE_KEYS = "image", "images", "image.count"
_SEPARATORS = re.compile(r"""[\s,"']+""")
_HOST = re.compile(r"([\w-]+(\.[\w-]+)*|\[[0-9a-f:]+\])(:\d{1,5})?|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")


def parse_image_limit(text: str) -> int | None:
    """Return the number of images in --limit-mm-per-prompt, or None if it names only other media."""
    remedy = """Write it as in '{"image": 10}' or image=10."""
    if "=" in text:
        pairs = (pair.partition("=") for pair in text.split(","))
        limits: dict[str, Any] = {key.strip(): _json_or_none(value) for key, _, value in pairs}
    else:
        limits = _json_object(text, f"--limit-mm-per-prompt must give a limit for each kind of media. {remedy}")
    if others := [key for key in limits if key not in _IMAGE_KEYS and limits[key] != 0]:
        _log.warning("%s in --limit-mm-per-prompt has no effect: only text and images are served.", listing(others))
    given = [limits[key] for key in _IMAGE_KEYS if key in limits]
    # vLLM also takes an object, which gives a size for its own measurements beside the count.
    counts = [limit["count"] for limit in given if isinstance(limit, dict) and "count" in limit]
    counts += [limit for limit in given if not isinstance(limit, dict)]
    if not all(type(count) is int and count >= 0 for count in counts):
        raise StagewiseError(f"--limit-mm-per-prompt needs a whole number of images, from 0. {remedy}")
    return min(counts, default=None)


def parse_media_domains(entries: Iterable[str]) -> tuple[str, ...]:
    """Return the hosts in --allowed-media-domains. An entry may hold several, with commas or as a JSON list."""
    hosts: list[str] = []
    for entry in entries:
        listed = _json_or_none(entry)
        hosts += filter(None, _SEPARATORS.split(" ".join(map(str, listed)) if isinstance(listed, list) else entry))
    for host in hosts:
        if not _HOST.fullmatch(host.lower()):
            _log.warning(
                "--allowed-media-domains %s matches no URL. Give each host as in images.example.com or "
                "images.example.com:8443, without a scheme, a path or a wildcard.",
                host,
            )
    return tuple(hosts)


def parse_processor_overrides(text: str) -> dict[str, Any]:
    """Return the settings in --mm-processor-kwargs."""
    return _json_object(text, """--mm-processor-kwargs must be a JSON object, such as '{"max_pixels": 1048576}'.""")


def _json_object(text: str, fault: str) -> dict[str, Any]:
    value = {} if text in ("", "None") else _json_or_none(text)  # vLLM takes those two as "not set".
    if not isinstance(value, dict):
        raise StagewiseError(fault)
    return value


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
