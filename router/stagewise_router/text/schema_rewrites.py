"""Rewrites what Pydantic and Zod commonly put in a JSON schema into keywords that llguidance can compile.

docs/tools.md lists the constraints that are lost on the way. Any other keyword that llguidance lacks is left in place,
so that the request is refused with its name.
"""

import re
import sys
from typing import Any, Final

from stagewise_router.text.grammar_error import GrammarError
from stagewise_router.text.schema_walk import Schema, map_subschemas, referenced

ENFORCED_FORMATS: Final = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
# No grammar can enforce `uniqueItems`. The others say nothing of the values, and llguidance may try to look them up.
_DROPPED_KEYWORDS: Final = "uniqueItems", "$schema", "discriminator"
_BOUNDS: Final = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_MAX_QUOTED_CHARACTERS = 100


def enforceable(schema: Schema) -> Schema:
    """Return a copy of a client's schema for llguidance to compile."""
    unions: list[list[Any]] = []

    def rewrite(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if part.get("not") == {}:  # Zod writes this for a value that must be absent.
            return False
        part = map_subschemas(_without_unenforceable(_with_listed_keys(part, schema)), rewrite)
        if isinstance(part.get("oneOf"), list) and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
            unions.append(part["anyOf"])
        return part

    rewritten = rewrite(schema)
    if not isinstance(rewritten, dict):
        raise GrammarError('No value fits the schema, because its keyword "not" excludes them all. Correct it.')
    for members in unions:
        _require_tags(members, rewritten)
    return rewritten


def _without_unenforceable(schema: Schema) -> Schema:
    """Return a copy of one schema without the constraints that are served but not enforced."""
    kept = {keyword: value for keyword, value in schema.items() if keyword not in _DROPPED_KEYWORDS}
    if kept.get("format") not in ENFORCED_FORMATS:
        kept.pop("format", None)
    for bound in _BOUNDS:  # Zod gives the range of a float64, which excludes no number that a client can read.
        if kept.get(bound) in (sys.float_info.max, -sys.float_info.max):
            del kept[bound]
    members = kept.get("anyOf")
    if isinstance(members, list) and any(isinstance(each, dict) and each.get("type") == "number" for each in members):
        # Pydantic's Decimal is a number, or a string whose pattern looks ahead. The number alone will do.
        kept["anyOf"] = [each for each in members if not _looks_around(each)]
    if _looks_around(kept):
        pattern = kept.pop("pattern")
        if "format" not in kept:  # Zod gives both for an email address and the like. The format stands in for it.
            raise GrammarError(
                f'The schema\'s keyword "pattern" cannot be enforced with a look-ahead or a look-behind, as in '
                f"{pattern[:_MAX_QUOTED_CHARACTERS]!r}. Write the pattern without one."
            )
    return kept


def _looks_around(schema: Any) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and bool(_LOOK_AROUND.search(pattern))


def _with_listed_keys(schema: Schema, root: Schema) -> Schema:
    """Replace `propertyNames`. A record's keys are enforced if they are listed or have a pattern."""
    if "propertyNames" not in schema:
        return schema
    schema = dict(schema)
    names = _followed(schema.pop("propertyNames"), root)
    if "properties" in schema or "patternProperties" in schema:
        return schema
    values = schema.get("additionalProperties", True)
    keys = [names["const"]] if "const" in names else names.get("enum")
    if isinstance(keys, list):
        return schema | {"properties": {str(key): values for key in keys}, "additionalProperties": False}
    if isinstance(names.get("pattern"), str) and not _looks_around(names):
        return schema | {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    return schema


def _require_tags(members: list[Any], root: Schema) -> None:
    """Make the members of a tagged union require their tag. Pydantic leaves a tag optional if it has a default."""
    objects = [_followed(member, root) for member in members]
    objects = [each for each in objects if isinstance(each.get("properties"), dict)]
    tags_of_each = [_constant_properties(each) for each in objects]
    shared_tags = set.intersection(*tags_of_each) if len(objects) > 1 else set()
    for each in objects:
        required = each.get("required", [])
        if shared_tags and isinstance(required, list):
            each["required"] = [*required, *(tag for tag in sorted(shared_tags) if tag not in required)]


def _constant_properties(schema: Schema) -> set[str]:
    """Return the names of an object's properties that have a fixed value, or one of a few."""
    properties = schema["properties"].items()
    return {name for name, each in properties if isinstance(each, dict) and each.keys() & {"const", "enum"}}


def _followed(schema: Any, root: Schema) -> Schema:
    """Return the schema that a `$ref` points to, or else the schema itself. Anything but an object counts as empty."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = referenced(schema["$ref"], root)
    return schema if isinstance(schema, dict) else {}
