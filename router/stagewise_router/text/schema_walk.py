"""Finds the parts of a JSON schema: the schemas inside it, and those that it refers to."""

import re
from collections.abc import Callable
from typing import Any, Final
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_HOLD_SCHEMAS: Final = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_HOLD_NAMED_SCHEMAS: Final = "properties", "patternProperties", "$defs", "definitions"
_INDEX = re.compile("[0-9]{1,9}")


def map_subschemas(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """Return a copy of a schema in which `change` has replaced each schema directly inside it."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = [change(each) for each in value] if isinstance(value, list) else change(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed


def referenced(reference: object, root: Schema) -> Any:
    """Return the part of `root` that a `$ref` such as "#/$defs/Pet" points to, or None if there is no such part."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def detached(part: Schema, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, with a copy of everything that it refers to."""
    references: list[str] = []
    numbers: dict[str, int] = {}

    def with_new_references(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        without_definitions = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
        changed = map_subschemas(without_definitions, with_new_references)
        reference = schema.get("$ref")
        if isinstance(reference, str) and referenced(reference, root) is not None:
            if reference not in numbers:
                numbers[reference] = len(references)
                references.append(reference)
            changed["$ref"] = f"#/$defs/part{numbers[reference]}"
        return changed

    result: Schema = with_new_references(part)
    definitions = {}
    for number, reference in enumerate(references):  # The list grows as further references are found.
        definitions[f"part{number}"] = with_new_references(referenced(reference, root))
    return result | {"$defs": definitions} if definitions else result
