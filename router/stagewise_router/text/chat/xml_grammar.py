"""Writes the grammar that makes arguments in tags fit a tool's schema. `xml_calls` describes their syntax."""

from typing import Any, Final

from stagewise_router.text.chat.value_types import alternatives, listed_values, value_type, whole_text_pattern
from stagewise_router.text.chat.xml_calls import XmlTags
from stagewise_router.text.lark_builder import LarkBuilder
from stagewise_router.text.schema_rewrites import enforceable
from stagewise_router.text.schema_walk import Schema, detached

# These keywords of an object concern several of its properties at once, so a list of tags cannot enforce them.
_ACROSS_PROPERTIES: Final = frozenset(
    [
        *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties", "enum", "const"),
        *("dependencies", "dependentRequired", "dependentSchemas", "not", "if"),
    ]
)
_ANY_KEY = r'[^<>"\n]+'


def arguments_rule(lark: LarkBuilder, tags: XmlTags, schema: Schema) -> str:
    """Return the Lark expression for a call's arguments, in the order of the schema's properties.

    If the schema is more than a list of properties, the arguments are one JSON object, which the parser reads too.
    """
    root = enforceable(schema)
    options = alternatives(root, root)
    if not options or len(options) > 1 or not _is_list_of_properties(options[0]):
        return f"{lark.schema(schema)} {lark.literal(tags.line_end)}"
    properties = options[0].get("properties", {})
    if not properties and options[0].get("additionalProperties") is not False:
        return f"{_any_argument(lark, tags)}*"
    required = set(options[0].get("required", ()))
    expressions = []
    for key, each in properties.items():
        if each is not False:
            argument = _argument(lark, tags, key, {} if each is True else each, root)
            expressions.append(argument if key in required else f"{argument}?")
    return " ".join(expressions)


def _is_list_of_properties(schema: Schema) -> bool:
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if schema.keys() & _ACROSS_PROPERTIES or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if not properties and schema.get("additionalProperties", {}) not in ({}, True, False):
        return False
    has_schemas = all(isinstance(each, dict | bool) for each in properties.values())
    has_plain_keys = not any(sign in key for key in properties for sign in '<>"')
    return has_schemas and has_plain_keys and all(isinstance(key, str) and key in properties for key in required)


def _argument(lark: LarkBuilder, tags: XmlTags, key: str, schema: Schema, root: Schema) -> str:
    """Return the Lark expression for one argument, with its tags."""
    expected = value_type(schema, root)
    options = []
    if expected.bare_strings:
        text = lark.one_terminal_of(_bare_string(lark, each) for each in expected.bare_strings)
        options.append(f"{lark.literal(tags.before_value(key, is_string=True))} {_closed_text(lark, tags, text)}")
    if expected.types != {"string"} or not expected.bare_strings:
        other_types = sorted(expected.types - {"string"})
        value = lark.schema({"type": other_types} if expected.bare_strings else detached(schema, root))
        before_value = lark.literal(tags.before_value(key, is_string=False))
        options.append(f"{before_value} {value} {lark.literal(tags.after_value)}")
    return lark.any_of(options)


def _any_argument(lark: LarkBuilder, tags: XmlTags) -> str:
    """Return the Lark expression for an argument with any name and any value."""
    options = []
    for is_string in (True, False) if tags.marks_strings else (True,):
        before_key, _, after_key = tags.before_value("KEY", is_string).partition("KEY")
        value = _closed_text(lark, tags, _bare_string(lark, {}))
        options.append(f"{lark.literal(before_key)} {lark.text_then(lark.regex(_ANY_KEY), after_key)} {value}")
    return lark.any_of(options)


def _bare_string(lark: LarkBuilder, schema: dict[str, Any]) -> str:
    """Return the terminal for the text of a string that fits a schema."""
    constraints = []
    if (values := listed_values(schema)) is not None:
        constraints.append(lark.choice(value for value in values if isinstance(value, str)))
    if "pattern" in schema and (pattern := whole_text_pattern(schema["pattern"])):
        constraints.append(lark.regex(pattern))
    if schema.keys() & {"minLength", "maxLength"}:
        constraints.append(lark.regex(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"))
    return lark.all_terminals(constraints or [lark.regex("(?s:.*)")])


def _closed_text(lark: LarkBuilder, tags: XmlTags, text: str) -> str:
    """Return the Lark expression for a value that matches the terminal `text`, and then its closing tag."""
    return lark.text_then(lark.excluding(text, tags.value_end, *tags.other_value_ends), tags.after_value)
