"""Rewrites what Pydantic and Zod commonly put in a JSON schema into keywords that llguidance can compile.

docs/tools.md lists the constraints that are lost on the way. Any other keyword that llguidance lacks is left in place,
so that the request is refused with its name.
"""

import itertools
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
# Through `$ref`, many parts of a schema can use one large part. These limits keep the work on it linear.
_MAX_RECORD_CHARACTERS = 1 << 17
_MAX_TAG_CANDIDATES = 64  # A union's tag is looked for among this many of each member's first properties.


def enforceable(schema: Schema) -> Schema:
    """Return a copy of a client's schema for llguidance to compile."""
    return _SchemaRewriter(schema).result()


class _SchemaRewriter:
    """Rewrites one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._unions: list[list[Any]] = []  # The members of each `oneOf`.
        self._record_values: Schema = {}  # New definitions, so that all keys of a record share one for their values.
        self._record_characters = 0

    def result(self) -> Schema:
        """Return the rewritten schema."""
        rewritten = self._rewrite(self._root)
        if not isinstance(rewritten, dict):
            raise GrammarError('No value fits the schema, because its keyword "not" excludes them all. Correct it.')
        if self._record_values and isinstance(definitions := rewritten.get("$defs", {}), dict):
            rewritten["$defs"] = definitions | self._record_values
        _require_tags(self._unions, rewritten)
        return rewritten

    def _rewrite(self, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if part.get("not") == {}:  # Zod writes this for a value that must be absent.
            return False
        part = map_subschemas(_without_unenforceable(part), self._rewrite)
        if isinstance(part.get("oneOf"), list):
            self._unions.append(part["oneOf"])
        if "propertyNames" in part:
            names = _followed(part.pop("propertyNames"), self._root)
            if "properties" not in part and "patternProperties" not in part:
                part |= self._keywords_for_keys(names, part.get("additionalProperties", True))
        return part

    def _keywords_for_keys(self, names: Schema, values: Any) -> Schema:
        """Return the keywords that enforce a record's `propertyNames`, if that lists its keys or has a pattern."""
        keys = [names["const"]] if "const" in names else names.get("enum")
        self._record_characters += len(str(keys or names.get("pattern", "")))
        if self._record_characters > _MAX_RECORD_CHARACTERS:
            raise GrammarError(
                f'The keys in "propertyNames" have over {_MAX_RECORD_CHARACTERS} characters. List fewer.'
            )
        if isinstance(keys, list):
            definition = f"stagewise_record_values{len(self._record_values)}"
            self._record_values[definition] = values
            properties = {key: {"$ref": f"#/$defs/{definition}"} for key in keys if isinstance(key, str)}
            return {"properties": properties, "additionalProperties": False}
        if isinstance(names.get("pattern"), str) and not _looks_around(names):
            return {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
        return {}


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
        kept["anyOf"] = [False if _looks_around(each) else each for each in members]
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


def _require_tags(unions: list[list[Any]], root: Schema) -> None:
    """Make the members of each tagged union require their tag. Pydantic leaves a tag optional if it has a default."""
    tagged: dict[int, tuple[Schema, set[str]]] = {}  # Each member with its tags, by its identity.
    for members in unions:
        objects = [each for member in members if isinstance((each := _followed(member, root)).get("properties"), dict)]
        if len(objects) > 1 and (shared_tags := set.intersection(*map(_tag_candidates, objects))):
            for each in objects:
                _, tags = tagged.setdefault(id(each), (each, set()))
                tags.update(shared_tags)
    for each, tags in tagged.values():
        required = each.get("required", [])
        if isinstance(required, list):
            each["required"] = [*required, *(tag for tag in sorted(tags) if tag not in required)]


def _tag_candidates(schema: Schema) -> set[str]:
    """Return the names of an object's properties that have a fixed value, or one of a few."""
    properties = itertools.islice(schema["properties"].items(), _MAX_TAG_CANDIDATES)
    return {name for name, each in properties if isinstance(each, dict) and ("const" in each or "enum" in each)}


def _followed(schema: Any, root: Schema) -> Schema:
    """Return the schema that a `$ref` points to, or else the schema itself. Anything but an object counts as empty."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = referenced(schema["$ref"], root)
    return schema if isinstance(schema, dict) else {}
