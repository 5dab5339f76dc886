"""Reads the YAML file of --api-keys-file.

In a file that is wrong, a secret may stand anywhere. So an error gives a line's number, and never any of its text.
"""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import yaml

from stagewise_proto.errors import StagewiseError

_FIELDS: Final = "secrets", "max_concurrent_requests", "tokens_per_minute", "shared_cache"
_NAME: Final = re.compile(r"[\w.@+-]{1,64}")  # Safe in a log line, a metric's label and a cache salt.
_SECRET: Final = re.compile(r"[!-+\--~]+")  # Printable ASCII, but for the space and the comma.
_LIMIT: Final = re.compile(r"[1-9](_?[0-9]){0,14}")
_NULL_TAG: Final = "tag:yaml.org,2002:null"
_EXAMPLE: Final = "Give each key's name and a colon, and under that an indented line `secrets: [SECRET]`."


@dataclass(frozen=True)
class NamedKey:
    """One entry of the file. A limit of None is no limit."""

    name: str
    secrets: tuple[str, ...] = field(default=(), repr=False)
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    shared_cache: str | None = None  # Keys that have the same name here share cached prefixes.


class _Mistake(Exception):
    """Something is wrong at one place in the file."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_key_bytes(path: Path) -> bytes:
    """Return the content of the file that is at this path now."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise StagewiseError(
            f"Cannot read --api-keys-file {path}: {error.strerror}. Check the file's name and permissions."
        ) from error


def parse_keys(content: bytes, path: Path) -> list[NamedKey]:
    """Return the keys in a file's content, or raise an error that says where it is wrong.

    Values are taken as they are written. YAML's own typing would turn the secret 0123 into the number 83, and would
    keep only the last of two keys with one name.
    """
    source = f"--api-keys-file {path}"
    root = _compose(content, source)
    if root is None or root.tag == _NULL_TAG:
        raise StagewiseError(f"{source} is empty. {_EXAMPLE} To have no keys, write {{}}.")
    try:
        return _keys(root)
    except _Mistake as mistake:
        raise StagewiseError(f"{source}, {mistake}") from None


def _compose(content: bytes, source: str) -> yaml.Node | None:
    """Parse YAML into its nodes. The library's errors quote the file, so none of them is passed on."""
    try:
        root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except yaml.reader.ReaderError:
        raise StagewiseError(f"{source} is not plain text in UTF-8. Save it in that encoding.") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise StagewiseError(
            f"{place}: This is not valid YAML. Look there and on the line before for a tab, a no-break space, wrong "
            "indentation, or a missing colon, bracket or quote. Put a secret with punctuation in single quotes."
        ) from None
    return root


def _keys(root: yaml.Node) -> list[NamedKey]:
    if not isinstance(root, yaml.MappingNode):
        raise _Mistake(root, f"This is not a key's name. {_EXAMPLE}")
    keys: dict[str, NamedKey] = {}
    secrets: set[str] = set()
    for name_node, body in root.value:
        key = _key(name_node, body)
        if key.name in keys:
            raise _Mistake(name_node, "An earlier key has this name. Rename one, or list both secrets under one name.")
        if not secrets.isdisjoint(key.secrets):
            raise _Mistake(name_node, "This key has a secret of an earlier key. Give each key its own.")
        keys[key.name] = key
        secrets.update(key.secrets)
    for name_node, _ in root.value:
        if name_node.value in secrets:
            raise _Mistake(name_node, "This name is also a secret, and names appear in logs. Change one of them.")
    return list(keys.values())


def _key(name_node: yaml.Node, body: yaml.Node) -> NamedKey:
    name = _name(name_node)
    fields = _fields(body) if isinstance(body, yaml.MappingNode) else {}
    if "secrets" not in fields:
        raise _Mistake(name_node, f"This key has no secrets. {_EXAMPLE}")
    return NamedKey(
        name,
        _secrets(fields["secrets"]),
        _limit(fields.get("max_concurrent_requests")),
        _limit(fields.get("tokens_per_minute")),
        _name(fields["shared_cache"]) if "shared_cache" in fields else None,
    )


def _fields(body: yaml.MappingNode) -> dict[str, yaml.Node]:
    fields = {}
    for field_node, value in body.value:
        name = _text(field_node).replace("-", "_")
        if name not in _FIELDS:
            similar = difflib.get_close_matches(name.lower(), _FIELDS, n=1)
            remedy = f"Did you mean `{similar[0]}:`?" if similar else f"The fields are {', '.join(_FIELDS)}."
            raise _Mistake(field_node, f"A key has no such field. {remedy}")
        if name in fields:
            raise _Mistake(field_node, f"The key has {name} already. Give it once.")
        fields[name] = value
    return fields


def _secrets(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not items:
        raise _Mistake(node, "The list of secrets is empty. Add a secret, or remove the whole key.")
    for item in items:
        if not _text(item):
            raise _Mistake(item, "A secret is missing. If it has punctuation, put it in single quotes.")
        if not _SECRET.fullmatch(item.value):
            raise _Mistake(item, "A secret must be printable ASCII, with no space or comma. Write several as [a, b].")
    return tuple(dict.fromkeys(item.value for item in items))


def _name(node: yaml.Node) -> str:
    if not _NAME.fullmatch(_text(node)):
        raise _Mistake(node, "A name must have 1 to 64 letters, digits or any of _.@+- and no spaces. Correct it.")
    return _text(node)


def _limit(node: yaml.Node | None) -> int | None:
    if node is None:
        return None
    if not _LIMIT.fullmatch(_text(node)):
        raise _Mistake(node, "A limit must be a whole number from 1 up, such as 50000. For no limit, remove the line.")
    return int(node.value)


def _text(node: yaml.Node) -> str:
    """Return a plain value as it is written. A list, a mapping or a null gives an empty string."""
    return str(node.value) if isinstance(node, yaml.ScalarNode) and node.tag != _NULL_TAG else ""
