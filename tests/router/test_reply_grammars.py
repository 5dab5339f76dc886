"""Grammars force calls in every chat format, and take clients' common schemas and their own grammars."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field

from stagewise_router.text.chat.tagged import TaggedFormat
from stagewise_router.text.grammar_error import GrammarError
from support import chat_templates, tiny
from support.chat_templates import FAMILIES, prepare, read

HELLO = [{"role": "user", "content": "hello"}]
PROPERTIES = {
    "text": {"type": "string", "minLength": 1, "maxLength": 30},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
    "day": {"type": "string", "format": "date"},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"const": 10}]},
    "units": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2, "uniqueItems": False},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["C", "12"], "type": "string"}},
}
ARGUMENTS = {"text": 'a < "b"\n狐', "code": "07", "unit": None, "count": 3, "units": ["12"]}
NOTHING = {"type": "object", "additionalProperties": False}
UNION = {"anyOf": [NOTHING | {"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]}
SCHEMAS = {"get": SCHEMA, "get_all": NOTHING, "either": UNION}


def tools(schemas, **fields):
    return [{"function": {"name": name, "parameters": each} | fields} for name, each in schemas.items()]


def allowed_tokens(matcher):
    return np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little").nonzero()[0].tolist()


def accepts(text, prepared, reply):
    """Say whether a request's grammar lets the model write a reply, and then stop."""
    matcher = text.grammars.compile(prepared.grammar)
    for token in text.tokenizer.encode(reply, add_special_tokens=False):
        if token not in allowed_tokens(matcher):
            return False
        matcher.accept(token)
    return tiny.EOS in allowed_tokens(matcher)


def random_reply(text, matcher, rng, start=""):
    """Return a reply that goes on from `start` with tokens that the grammar allows, picked at random."""
    tokens = text.tokenizer.encode(start, add_special_tokens=False)
    for token in tokens:
        matcher.accept(token)
    while not text.eos_ids & set(allowed := allowed_tokens(matcher)):
        tokens.append(rng.choice(allowed))
        matcher.accept(tokens[-1])
        assert not matcher.error
    return text.tokenizer.decode(tokens, keep=text.marker_ids)


def each_kind_of_marker(families):
    return [
        pytest.param((family, kind), id=f"{family}, {kind}") for family in families for kind in ("special", "plain")
    ]


@pytest.fixture(scope="module", params=each_kind_of_marker(FAMILIES))
def text(request, tmp_path_factory):
    """A family whose markers are special tokens, or ordinary text."""
    family, kind = request.param
    text = chat_templates.load(tmp_path_factory.mktemp("vocabulary"), family)
    if kind == "plain":
        return text
    tokens = [
        each for each in text.chat_format.markers if re.fullmatch(r"\[\S+\]|<[^\uff5c]+>|<\uff5c\S+\uff5c>", each)
    ]
    return chat_templates.load(tmp_path_factory.mktemp("vocabulary"), family, special_tokens=tokens)


def end_of_reasoning(text, prepared):
    """Return the text with which the model leaves its reasoning, and heads for its calls."""
    if not isinstance(text.chat_format, TaggedFormat):
        is_harmony = "<|channel|>" in text.chat_format.markers
        return "<|channel|>commentary" if is_harmony else "<|close|>think<|sep|>"
    tags = text.chat_format.reasoning_tags
    prompt = text.tokenizer.decode(list(prepared.prompts[0]), skip_special_tokens=False)
    start = text.chat_format.start_after_prompt(prompt)
    return "" if start == "answer" else f"{tags.starts[0] if start == 'undecided' else ''}Hm{tags.ends[0]}"


def test_any_reply_to_a_forced_choice_is_a_call_that_fits_its_schema(text):
    prepared = prepare(text, HELLO, tools=tools(SCHEMAS), tool_choice="required", parallel_tool_calls=False)
    matcher = text.grammars.compile(prepared.grammar)
    rng = random.Random(0)
    names = set()
    for _ in range(20):
        reply = random_reply(text, matcher.copy(), rng, end_of_reasoning(text, prepared))
        _, content, ((name, arguments),) = read(prepared.new_parser(), [reply])
        assert not content, reply
        jsonschema.validate(arguments, SCHEMAS[name])
        names.add(name)
    assert names == SCHEMAS.keys()


# tests/api has a model recite the calls of gpt-oss and Kimi K3.
@pytest.mark.parametrize("text", each_kind_of_marker(sorted({*FAMILIES} - {"openai", "kimi_k3"})), indirect=True)
def test_a_strict_tool_leaves_the_model_its_own_syntax(text):
    prepared = prepare(text, HELLO, tools=tools(SCHEMAS, strict=True) + tools({"loose": {"not": {"type": "null"}}}))
    start = end_of_reasoning(text, prepared)

    def reply(content, **calls):
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls.items()]
        return start + text.chat_format.tool_parser.write(content, functions)

    assert accepts(text, prepared, start + "1 < 2")
    assert accepts(text, prepared, reply("", get=ARGUMENTS))
    assert accepts(text, prepared, reply("Let me see.", get_all={}, get=ARGUMENTS, loose={"a": "b", "c": [1]}))
    assert not accepts(text, prepared, reply("", get=ARGUMENTS | {"count": 10}))
    assert not accepts(text, prepared, reply("Let me see.", get=ARGUMENTS | {"code": "7"}))
    assert not accepts(text, prepared, reply("", get={"text": "a"}))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return chat_templates.load(tmp_path_factory.mktemp("vocabulary"), "qwen3_coder")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Box(BaseModel):
    kind: Literal["box"] = "box"
    inside: "Annotated[Cat | Box, Field(discriminator='kind')] | None" = None


class Order(BaseModel):
    pet: Cat | Box = Field(discriminator="kind")
    labels: set[str]
    stock: dict[Colour, int]
    price: decimal.Decimal
    path: pathlib.Path
    data: bytes
    key: uuid.UUID
    day: datetime.date
    pair: tuple[int, bool]


ORDER = {
    "pet": {"kind": "box", "inside": {"kind": "cat"}},
    "labels": ["a"],
    "stock": {"red": 1},
    "price": 1.5,
    "path": "/a",
    "data": "b",
    "key": str(uuid.UUID(int=1)),
    "day": "2026-01-31",
    "pair": [1, True],
}
# These are in the forms that Zod's converters write.
ZOD_PROPERTIES = {
    "counts": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
    "codes": {"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": {"type": "number"}},
    "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"},
    "id": {"type": "string", "format": "nanoid", "pattern": "^[a-z]{3}$"},
    "size": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    "same": {"$ref": "#/properties/id"},
    "maybe": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    "format": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
}
ZOD = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "properties": ZOD_PROPERTIES}
ZOD_VALUE = {"counts": {"A": 1}, "codes": {"a": 1}, "email": "a@b.no", "id": "abc", "size": 2, "same": "xyz"}
ZOD_VALUE |= {"maybe": True, "format": 1}


def with_format(text, schema):
    return prepare(text, HELLO, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


@pytest.mark.parametrize(
    ("schema", "value", "faults"),
    [
        (Order.model_json_schema(), ORDER, {"pet": {"lives": 1}, "stock": {"green": 1}, "day": "soon", "price": []}),
        (ZOD, ZOD_VALUE, {"codes": {"A": 1}, "email": "a", "id": "a", "same": "a", "maybe": 1, "format": "a"}),
    ],
    ids=["pydantic", "zod"],
)
def test_what_schema_libraries_write_is_served_and_enforced(qwen, schema, value, faults):
    prepared = with_format(qwen, schema)
    assert accepts(qwen, prepared, "</think>" + json.dumps(value))
    for key, fault in faults.items():
        assert not accepts(qwen, prepared, "</think>" + json.dumps(value | {key: fault})), key
    as_tool = prepare(qwen, HELLO, tools=tools({"f": schema}), tool_choice="required")
    # Under a grammar, a string with a format stands in quotes.
    quoted = {key: json.dumps(value[key]) for key in ("key", "day", "email") if key in value}
    reply = "</think>" + qwen.chat_format.tool_parser.write("", [{"name": "f", "arguments": value | quoted}])
    assert accepts(qwen, as_tool, reply)
    assert read(as_tool.new_parser(), [reply])[2] == [("f", value)]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"const": "a"}}, "not"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"type": "string", "pattern": r"\ba"}, "pattern"),
    ],
)
def test_a_refusal_names_the_keyword(qwen, schema, keyword):
    schema = {"type": "object", "properties": {"a": schema}}
    with pytest.raises(GrammarError, match=f'"{keyword}"'):
        qwen.grammars.compile(with_format(qwen, schema).grammar)
    with pytest.raises(GrammarError, match=f'"{keyword}"'):
        qwen.grammars.compile(prepare(qwen, HELLO, tools=tools({"f": schema}), tool_choice="required").grammar)


def test_records_inside_records_do_not_multiply(qwen):
    """With a copy of the values' schema for each key, this one would have 10**30 parts."""
    schema = {"type": "integer"}
    for _ in range(30):
        schema = {"type": "object", "propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    assert accepts(qwen, with_format(qwen, schema), '</think>{"a": {"j": {}}}')


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= sum\nsum ::= term ("+" term)*\nterm ::= [0-9]+ | "(" sum ")"',
        '?start: rule0\nrule0: term ("+" term)*\nterm: TEXT0 | "(" rule0 ")"\nTEXT0: /[0-9]+/',
    ],
    ids=["gbnf", "lark"],
)
def test_a_clients_grammar_applies_after_the_reasoning(qwen, grammar):
    as_windows_saves_it = "\ufeff" + grammar.replace("\n", "\r\n")
    for fields in {"guided_grammar": grammar}, {"structured_outputs": {"grammar": as_windows_saves_it}}:
        prepared = prepare(qwen, HELLO, **fields)
        assert accepts(qwen, prepared, "Any text.</think>\n\n1+(22+3)")
        assert not accepts(qwen, prepared, "</think>1+(2")
        assert not accepts(qwen, prepared, "</think>one")


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("root ::= missing", "not valid GBNF.*missing"),
        ("root ::= " + "(" * 5000, "not valid GBNF"),
        ("start: missing", "missing"),
        ("", "cannot be enforced"),
        ("start: " + '"a" ' * 20_000, "over 65536 characters"),
        ("".join(f"r{i} ::= r{i + 1}\n" for i in range(2000)), "over 1000 rules"),
        ("start: /" + ".?" * 3000 + "/", "over 4096"),
        ('start: %json {"type": "string", "pattern": "' + ".?" * 3000 + '"}', "over 4096"),
        ("start: A20\nA0: /.?/\n" + "".join(f"A{i + 1}: A{i} A{i}\n" for i in range(20)), "over 4096"),
        ("root ::= r20\nr0 ::= .?\n" + "".join(f"r{i + 1} ::= r{i} r{i}\n" for i in range(20)), "over 4096"),
        ("start: a\na[lazy]: " + "/.?/ " * 3000, "over 4096"),
        ('start: A\nA: "a" A', "contain themselves"),
        ('start: a::0x0\na::_: "a"', "parametric"),
    ],
    ids=range(13),
)
def test_a_clients_grammar_is_refused_with_its_fault(qwen, grammar, message):
    with pytest.raises(GrammarError, match=message):
        qwen.grammars.compile(prepare(qwen, HELLO, guided_grammar=grammar).grammar)


def test_a_clients_grammar_may_list_thousands_of_words(qwen):
    grammar = "root ::= word\nword ::= " + " | ".join(f'"w{i}"' for i in range(5000))
    assert accepts(qwen, prepare(qwen, HELLO, guided_grammar=grammar), "</think>w4999")


def test_a_clients_grammar_cannot_have_forced_text_tokenized_in_advance(qwen):
    """llguidance would then allow only the token with which the tokenizer itself begins the text."""
    grammar = '%llguidance {"no_forcing": false}\nstart: "the quick brown fox"'
    matcher = qwen.grammars.compile(prepare(qwen, HELLO, guided_grammar=grammar).grammar)
    for token in qwen.tokenizer.encode("</think>t", add_special_tokens=False):
        matcher.accept(token)
    assert {"h", "he"} <= {qwen.tokenizer.decode([token]) for token in allowed_tokens(matcher)}
