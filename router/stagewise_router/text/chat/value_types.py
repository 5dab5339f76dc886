"""Works out from a tool's schema how to read an argument that is written between tags, without JSON's quotes."""

import re
from typing import Any, Final, NamedTuple

from stagewise_router.text.schema_rewrites import ENFORCED_FORMATS
from stagewise_router.text.schema_walk import Schema, referenced

_TYPE_NAMES: Final = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_ALL_TYPES: Final = frozenset([*_TYPE_NAMES.values(), "null"])
# Replies are parsed on the event loop. So a schema's unions and references are followed only until their keywords,
# members, listed values and the characters of their patterns add up to this.
_MAX_SIZE = 4096
_SIZED_KEYWORDS: Final = "$ref", "anyOf", "oneOf", "type", "enum", "pattern"
_NOTES: Final = frozenset(["title", "description", "default", "examples", "deprecated", "$defs", "definitions"])
# Escapes and classes of characters, in which a sign does not have its usual meaning.
_LITERAL_SIGNS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\[\\])*\]", re.DOTALL)
_ANCHOR_OR_BACK_REFERENCE = re.compile(r"\\[bBAzZ1-9]")


class ValueType(NamedTuple):
    """What one argument may be."""

    types: frozenset[str]  # The names of the JSON types that it may have.
    # The kinds of string that it may be, if a grammar can enforce them all as bare text. Otherwise this is empty, and a
    # grammar makes the model write the value as JSON, with quotes around a string.
    bare_strings: tuple[Schema, ...]

    def allows(self, value: Any) -> bool:
        """Say whether a value has one of the types."""
        name = _type_name(value)
        return name in self.types or (name == "integer" and "number" in self.types)


def value_type(schema: Any, root: Schema) -> ValueType:
    """Return the type of an argument whose schema is `schema`, a part of `root`."""
    options = alternatives(schema, root)
    if options is None:
        return ValueType(_ALL_TYPES, ())
    types_of_each = [_types_of(option) for option in options]
    types = frozenset[str]().union(*types_of_each)
    strings = tuple(option for option, own in zip(options, types_of_each, strict=True) if "string" in own)
    # Bare text could be mistaken for a value of another type, whose constraints it might then break.
    is_unambiguous = types <= {"string", "null"} or any(option.keys() <= _NOTES for option in options)
    return ValueType(types, strings if is_unambiguous and all(map(_can_be_bare, strings)) else ())


def argument_type(key: str, root: Schema) -> ValueType:
    """Return the type of the argument `key` of a tool whose schema is `root`."""
    schemas = []
    for option in alternatives(root, root) or ():
        properties = option.get("properties")
        if isinstance(properties, dict) and key in properties:
            schemas.append(properties[key])
        elif isinstance(option.get("additionalProperties"), dict):
            schemas.append(option["additionalProperties"])
    return value_type({"anyOf": schemas or [{}]}, root)


def alternatives(schema: Any, root: Schema) -> list[Schema] | None:
    """Return the members of a schema's unions, with references followed, or None if it is too intricate for that."""
    found = []
    pending: list[tuple[Any, Schema]] = [(schema, {})]  # Each part, with the keywords of the unions around it.
    size = 0
    while pending:
        part, outer = pending.pop()
        if part is False:
            continue
        part = {} if part is True else part
        if not isinstance(part, dict):
            return None
        size += _size_of(part) + _size_of(outer)
        if size > _MAX_SIZE:
            return None
        repeated = (part.keys() & outer.keys()) - _NOTES
        if repeated - {"type"} or (repeated and part["type"] != outer["type"]):  # One would override the other.
            return None
        part = outer | part
        keyword = next((each for each in ("$ref", "anyOf", "oneOf", "allOf") if each in part), None)
        if keyword is None:
            found.append(part)
            continue
        members = [referenced(part.pop(keyword), root)] if keyword == "$ref" else part.pop(keyword)
        if not isinstance(members, list) or (keyword == "allOf" and len(members) != 1):
            return None
        pending += [(member, part) for member in reversed(members)]
    return found


def whole_text_pattern(pattern: str) -> str | None:
    """Return a regular expression for the whole of any text that a schema's `pattern` is found in.

    The result is None if the pattern has anchors that do not simply enclose it, or refers back to a group.
    """
    if _ANCHOR_OR_BACK_REFERENCE.search(pattern):
        return None
    signs = _LITERAL_SIGNS.sub("x", pattern)
    starts = signs.startswith("^")
    ends = signs.endswith("$")
    depth = 0
    for sign in signs.removeprefix("^").removesuffix("$"):
        if sign in "^$" or (sign == "|" and depth == 0 and (starts or ends)):
            return None
        depth += {"(": 1, ")": -1}.get(sign, 0)
    inner = pattern.removeprefix("^")
    inner = inner.removesuffix("$") if ends else inner
    return f"{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the values of a schema's `const` or `enum`, if it has one."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _types_of(schema: Schema) -> frozenset[str]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = frozenset(name for name in _ALL_TYPES if name in names) or _ALL_TYPES
    values = listed_values(schema)
    if values is None:
        return types
    one_of_each_type = {type(value): value for value in values}.values()
    return frozenset(_type_name(value) for value in one_of_each_type if ValueType(types, ()).allows(value))


def _size_of(schema: Schema) -> int:
    lengths = (len(value) for keyword in _SIZED_KEYWORDS if isinstance(value := schema.get(keyword), list | str))
    return 1 + len(schema) + sum(lengths)


def _can_be_bare(schema: Schema) -> bool:
    """Say whether a regular expression can stand for all that a schema demands of a string."""
    if schema.get("format") in ENFORCED_FORMATS or schema.keys() & {"not", "if"}:
        return False
    if not all(isinstance(schema.get(bound, 0), int) for bound in ("minLength", "maxLength")):
        return False
    pattern = schema.get("pattern", "")
    return isinstance(pattern, str) and whole_text_pattern(pattern) is not None


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
