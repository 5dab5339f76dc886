"""Reads the YAML file of --config, whose keys are the names of flags."""

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import yaml

from stagewise._arguments import vllm_table
from stagewise._arguments.given import Arity, GivenFlag
from stagewise._arguments.spellings import CommandFlags, KnownFlag
from stagewise_proto.credentials import check_secret
from stagewise_proto.errors import StagewiseError

_NULL_TAG: Final = "tag:yaml.org,2002:null"
# Leaving one of these empty would leave a server unguarded. YAML does so for a secret that begins with #.
_GUARDS: Final = "--api-key", "--token"
# YAML takes a secret that begins with *, & or ! for the name of one of these, and its errors quote that name.
_QUOTED_NAME: Final = re.compile(r"""(alias|anchor|tag handle) ['"].*['"]""")
# The flags whose one value is a list with commas.
_COMMA_LISTS: Final = "--split", "--allowed-origins"


def read(path: str, known: CommandFlags, others: Sequence[CommandFlags]) -> list[GivenFlag]:
    """Return the flags that the file sets. Keys that only the commands in `others` take are passed over.

    Values are taken as they are written, and each flag then parses its own. YAML's own typing would turn the key 0123
    into the number 83, and would keep only the last of two equal keys.
    """
    flags: list[GivenFlag] = []
    for key, value in _entries(path):
        spelling = "--" + str(key.value).removeprefix("--")
        try:
            if flag := known.find(spelling):
                flags += map(flag.given, _values(flag, value))
            elif not any(other.find(spelling) for other in others):
                raise StagewiseError(_explain_unknown(spelling, known))
        except StagewiseError as error:
            raise StagewiseError(f"{path}, line {key.start_mark.line + 1}: {error}") from error
    return flags


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StagewiseError(f"Cannot read --config {path}: {error.strerror}. Check the file's name.") from error
    except yaml.MarkedYAMLError as error:  # Its full text quotes the line, which may hold a secret.
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        problem = ", ".join(_QUOTED_NAME.sub(r"\1", part) for part in (error.context, error.problem) if part)
        raise StagewiseError(
            f"{place}: This is not valid YAML ({problem}). "
            "Look there and on the line before for a tab, a no-break space, or a missing colon or quote."
        ) from error
    except yaml.YAMLError as error:
        raise StagewiseError(f"--config {path} is not text in UTF-8. Save it in that encoding.") from error
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StagewiseError(f"--config {path} must have a flag and its value on each line, such as `port: 8000`.")
    return list(root.value)


def _values(flag: KnownFlag, node: yaml.Node) -> list[str]:
    """Return the values that one entry gives its flag, as they would be typed on the command line."""
    if flag.name == "--config":
        raise StagewiseError("One config file cannot name another. Give --config once for each.")
    if node.tag == _NULL_TAG or not node.value:
        if flag.name in _GUARDS:
            raise StagewiseError(f"{flag.name} is empty. Give it a secret in quotes, or remove the line.")
        if flag.name == "--api-keys-file":
            raise StagewiseError("--api-keys-file is empty. Give it a file's name, or remove the line.")
        return []
    if isinstance(node, yaml.ScalarNode):
        if flag.name in _GUARDS:
            check_secret(node.value, flag.name)
        return [node.value]
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        if flag.arity in (Arity.REPEATABLE, Arity.LIST):
            return [value for item in node.value for value in _values(flag, item)]
        if flag.name in _COMMA_LISTS:
            return [",".join(item.value for item in node.value)]
    if flag.name in vllm_table.RULES or flag.name in vllm_table.JSON_FLAGS:
        return [_as_json(flag, node)]
    raise StagewiseError(f"{flag.name} takes a plain value. If that has brackets or a colon, put it in quotes.")


def _as_json(flag: KnownFlag, node: yaml.Node) -> str:
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise StagewiseError(f"{flag.name} takes only what JSON can hold. Correct its value.") from error


def _explain_unknown(spelling: str, known: CommandFlags) -> str:
    similar = difflib.get_close_matches(spelling.lower(), known.arities, n=1)
    remedy = f"Did you mean `{similar[0].removeprefix('--')}:`?" if similar else "Remove it."
    return f"{spelling.removeprefix('--')!r} is not a flag of this command. {remedy}"
