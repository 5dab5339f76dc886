"""Rewrites a tool, without changing its meaning, for chat templates that would fail to list it as it is."""

from typing import Any

_Json = dict[str, Any]


def with_default_fields(tool: _Json, template: str) -> _Json:
    """Fill in the fields that the client left out of a tool, if the template mentions them and so may need them."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if key in template and key not in tool["function"]}
    return tool | {"function": tool["function"] | missing}


def with_null_in_unions(tool: _Json) -> _Json:
    """Return a tool in which `anyOf` replaces each argument's `type` that has null in it."""
    parameters = tool["function"].get("parameters") or {}
    if not isinstance(parameters.get("properties"), dict):
        return tool
    properties = {name: _with_null_in_union(schema) for name, schema in parameters["properties"].items()}
    return tool | {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}


def _with_null_in_union(schema: Any) -> Any:
    """Rewrite the type of one argument, and that of its values if it is a record."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if "additionalProperties" in schema:
        schema["additionalProperties"] = _with_null_in_union(schema["additionalProperties"])
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    if "null" in names:
        del schema["type"]
        schema.setdefault("anyOf", [{"type": name} for name in names])
    return schema
