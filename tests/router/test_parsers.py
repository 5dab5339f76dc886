"""Replies in each chat format, parsed whole and cut anywhere."""

import ast
import json
import random

import pytest

from stagewise_router.text.chat import reasoning_tags, tool_parsers
from stagewise_router.text.chat.harmony import HarmonyFormat
from stagewise_router.text.chat.kimi import KimiFormat
from stagewise_router.text.chat.reply_parser import ReplyParser
from stagewise_router.text.chat.tagged import TaggedFormat
from support.chat_templates import deepseek, read

ARGUMENTS = {"city": 'Zü"rich} 狐', "days": [1, 2]}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = [("weather", ARGUMENTS)]
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"  # noqa: RUF001
SEPARATOR = "<｜tool▁sep｜>"  # noqa: RUF001
CITY = ARGUMENTS["city"]
TOOLS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}}
OBJECT = f'{{"name": "weather", "arguments": {JSON}}}'
QWEN = (
    f"<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n</function>"
)
GLM = f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n<arg_key>days</arg_key>\n"
GLM += "<arg_value>[1, 2]</arg_value>\n</tool_call>"
MINIMAX = f'<invoke name="weather">\n<parameter name="city">{CITY}</parameter>\n'
MINIMAX += '<parameter name="days">[1, 2]</parameter>\n</invoke>\n'
DSML = deepseek(
    f'<!DSML!invoke name="weather">\n<!DSML!parameter name="city" string="true">{CITY}</!DSML!parameter>\n'
    '<!DSML!parameter name="days" string="false">[1, 2]</!DSML!parameter>\n</!DSML!invoke>\n'
)
KIMI_K2 = f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"


def tagged(name, tags=reasoning_tags.THINK_TAGS):
    return TaggedFormat(tool_parsers.BY_NAME[name], has_reasoning=True, tags=tags)


# Each case has a chat format, where the prompt leaves the model, a reply, and its reasoning, content and calls.
REPLIES = {
    "hermes": (
        TaggedFormat(tool_parsers.HERMES, has_reasoning=True),
        "undecided",
        f"<think>\nHm <b>\n</think>\n\nSure.\n{HERMES}\n{HERMES}",
        ("Hm <b>", "Sure.", CALL * 2),
    ),
    "llama3": (
        TaggedFormat(tool_parsers.LLAMA3, has_reasoning=False),
        "answer",
        f'{{"name": "weather", "parameters": {JSON}}}',
        ("", "", CALL),
    ),
    "pythonic": (
        TaggedFormat(tool_parsers.PYTHONIC, has_reasoning=False),
        "answer",
        f"[weather(city={ARGUMENTS['city']!r}, days=[1, 2]), weather()]",
        ("", "", [*CALL, ("weather", {})]),
    ),
    "json list": (
        TaggedFormat(tool_parsers.PYTHONIC, has_reasoning=False),
        "answer",
        f'<|python_start|>[{{"name": "weather", "parameters": {JSON}}}, {{"name": "weather"}}]<|python_end|>',
        ("", "", [*CALL, ("weather", {})]),
    ),
    "deepseek_v31": (
        TaggedFormat(tool_parsers.DEEPSEEK_V31, has_reasoning=True),
        "reasoning",
        "Hm</think>Sure." + DEEPSEEK.format(f"weather{SEPARATOR}{JSON}"),
        ("Hm", "Sure.", CALL),
    ),
    "deepseek_v3": (
        TaggedFormat(tool_parsers.DEEPSEEK_V3, has_reasoning=False),
        "answer",
        DEEPSEEK.format(f"function{SEPARATOR}weather\n```json\n{JSON}\n```"),
        ("", "", CALL),
    ),
    "harmony": (
        HarmonyFormat(),
        "undecided",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ("Hm", "", CALL),
    ),
    "kimi_k3": (
        KimiFormat(),
        "reasoning",
        "Hm<|close|>think<|sep|><|open|>response<|sep|>Sure.<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="weather" index="1"<|sep|>'
        f'<|open|>argument key="city" type="string"<|sep|>{ARGUMENTS["city"]}<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="array"<|sep|>[1, 2]<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        ("Hm", "Sure.", CALL),
    ),
    "qwen3_coder": (
        tagged("qwen3_coder"),
        "reasoning",
        f"Hm\n</think>\n\nSure.\n\n<tool_call>\n{QWEN}\n</tool_call>\n<tool_call>\n{QWEN}\n</tool_call>",
        ("Hm", "Sure.", CALL * 2),
    ),
    "glm45": (tagged("glm45"), "undecided", f"\n<think>Hm</think>\nSure.\n{GLM}\n{GLM}", ("Hm", "Sure.", CALL * 2)),
    "glm47": (
        tagged("glm47"),
        "reasoning",
        "Hm</think>" + GLM.replace("\n", "") + "<tool_call>weather</tool_call>",
        ("Hm", "", [*CALL, ("weather", {})]),
    ),
    "minimax_m2": (
        tagged("minimax_m2"),
        "reasoning",
        f"Hm\n</think>\n\nSure.\n<minimax:tool_call>\n{MINIMAX}{MINIMAX}</minimax:tool_call>",
        ("Hm", "Sure.", CALL * 2),
    ),
    "deepseek_v32": (
        tagged("deepseek_v32"),
        "reasoning",
        deepseek(f"Hm</think>Sure.\n\n<!DSML!function_calls>\n{DSML}{DSML}</!DSML!function_calls>"),
        ("Hm", "Sure.", CALL * 2),
    ),
    "deepseek_v4": (
        tagged("deepseek_v4"),
        "answer",
        deepseek(f"\n\n<!DSML!tool_calls>\n{DSML}</!DSML!tool_calls>"),
        ("", "", CALL),
    ),
    "kimi_k2": (
        tagged("kimi_k2"),
        "undecided",
        f"<think>Hm</think>Sure.<|tool_calls_section_begin|>{KIMI_K2}{KIMI_K2}<|tool_calls_section_end|>",
        ("Hm", "Sure.", CALL * 2),
    ),
    "mistral": (
        tagged("mistral", reasoning_tags.MISTRAL_THINK_TAGS),
        "undecided",
        f"[THINK]Hm[/THINK]Sure.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
        ("Hm", "Sure.", CALL * 2),
    ),
    "mistral list": (
        tagged("mistral"),
        "answer",
        f'[TOOL_CALLS] [{OBJECT}, {{"arguments": {JSON}, "name": "weather", "id": "a1b2c3d4e"}}]',
        ("", "", CALL * 2),
    ),
    "granite 3.3": (
        tagged("granite", reasoning_tags.GRANITE_33_TAGS),
        "undecided",
        f"<think>Hm</think><response>Sure.</response><|tool_call|>[{OBJECT}, {OBJECT}]",
        ("Hm", "Sure.", CALL * 2),
    ),
    "granite without a marker": (tagged("granite"), "answer", f"[{OBJECT}]", ("", "", CALL)),
    "granite 3.2": (
        tagged("granite", reasoning_tags.GRANITE_32_PHRASES),
        "undecided",
        f"Here is my thought process:\nHm\nHere's my response:\n<tool_call>[{OBJECT}]",
        ("Hm", "", CALL),
    ),
    "reasoning closed twice": (
        tagged("hermes"),
        "undecided",
        f"<think>Hm</think>\n</think>\n{HERMES}",
        ("Hm", "", CALL),
    ),
    "unclosed reasoning": (tagged("hermes"), "undecided", f"<think>Hm\n{HERMES}\n{HERMES}\n", ("Hm", "", CALL * 2)),
    "a call that is only thought of": (
        tagged("hermes"),
        "reasoning",
        f'Use <tool_call> as in {HERMES} or <tool_call>{{"name": "we</think>Sure.{HERMES}',
        (f'Use <tool_call> as in {HERMES} or <tool_call>{{"name": "we', "Sure.", CALL),
    ),
    "a call that is only begun in thought": (
        tagged("qwen3_coder"),
        "reasoning",
        f"Use <function=weather><parameter=town></think><tool_call>\n{QWEN}\n</tool_call>",
        ("Use <function=weather><parameter=town>", "", CALL),
    ),
}
# Departures from a family's syntax that its models make. Each is one call.
VARIANTS = [
    ("hermes", f"<tool_call>[{OBJECT}]</tool_call>"),
    ("hermes", f"<tool_call>[\n{OBJECT}\n]"),
    ("hermes", f"<tool_call>{OBJECT}}}</tool_call>"),
    ("hermes", f"<tool_call>{OBJECT[:-1]}\n</tool_call>"),
    ("qwen3_coder", f"{QWEN}\n</tool_call>"),
    ("qwen3_coder", "<tool_call>" + QWEN.replace("</parameter>\n", "")),
    ("qwen3_coder", "<tool_call>" + QWEN.replace("\n", "")),
    ("qwen3_coder", HERMES),
    ("glm45", HERMES),
    ("minimax_m2", "<minimax:tool_call>" + MINIMAX.replace('="weather"', "=weather").replace('"city"', "'city'")),
    ("kimi_k2", KIMI_K2.replace("functions.weather:0", " weather:12 ")),
    ("mistral", f"[TOOL_CALLS]weather{JSON}"),
    ("granite", f"<|tool_call|>{OBJECT}"),
    ("granite", f"<function_call>[{OBJECT}]"),
]


def parse(chat_format, start, pieces):
    """Return the reasoning, content and calls of a reply that arrives in these pieces."""
    return read(ReplyParser(chat_format, start, TOOLS), pieces)


@pytest.mark.parametrize("name", REPLIES)
def test_a_whole_reply(name):
    chat_format, start, reply, expected = REPLIES[name]
    assert parse(chat_format, start, [reply]) == expected


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_reads_the_same_however_it_is_cut_even_if_damaged(name):
    chat_format, start, reply, _ = REPLIES[name]
    rng = random.Random(name)
    for end in range(len(reply) + 1):
        for text in (reply[:end], reply[:end] + rng.choice(["", *'"{}[]<\\ \n']) + reply[end + rng.randrange(3) :]):
            cuts = sorted(rng.randint(0, len(text)) for _ in range(5))
            pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
            whole = parse(chat_format, start, [text])
            assert parse(chat_format, start, list(text)) == parse(chat_format, start, pieces) == whole, text


@pytest.mark.parametrize(("name", "reply"), VARIANTS)
def test_a_variant_of_a_call(name, reply):
    assert parse(tagged(name), "answer", reply) == parse(tagged(name), "reasoning", reply) == ("", "", CALL)


def test_a_line_break_that_the_model_did_not_escape():
    reply = '<tool_call>{"name": "weather", "arguments": {"city": "a\n\tb"}}'
    assert parse(tagged("hermes"), "answer", reply) == ("", "", [("weather", {"city": "a\n\tb"})])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3_coder", "Write <function=other>\n</function> there."),
        ("glm45", "<tool_call>is a tag</tool_call>"),
        ("granite", '[{"name": "Ann"}]'),
        ("mistral", "[TOOL_CALLS] is a token."),
    ],
)
def test_text_that_only_resembles_a_call(name, reply):
    assert parse(tagged(name), "answer", reply) == ("", reply, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "a</parameter>\nb", "a</parameter>\nb"),
        ({"type": "string"}, "a</parameter> b\n", "a</parameter> b\n"),
        ({"type": "string"}, "<function>\n</function>\n<b/>", "<function>\n</function>\n<b/>"),
        ({"type": "string"}, "<parameter>a</parameter>\n</function>", "<parameter>a</parameter>\n</function>"),
        ({"type": "string", "format": "date"}, "2026-01-31", "2026-01-31"),
        ({"type": "string", "format": "date"}, '"2026-01-31"', "2026-01-31"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/$defs/Loop"}, "[1]", [1]),
        ({}, "1.5", 1.5),
        ({}, "NaN", "NaN"),
        ({}, "1e999", "1e999"),
        ({"type": "array"}, "...", "..."),
    ],
)
def test_a_value_between_tags_gets_its_type_from_the_schema(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    parser = ReplyParser(tagged("qwen3_coder"), "answer", {"f": {"properties": {"a": schema}, "$defs": definitions}})
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert read(parser, reply) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize("reply", [HERMES[:50], "<tool_call>nonsense</tool_call>"])
def test_a_broken_call_is_text(reply):
    assert parse(TaggedFormat(tool_parsers.HERMES, has_reasoning=False), "answer", reply) == ("", reply, [])


# Calls in reasoning are held back, until it is known whether they count.
HELD_BACK = {"unclosed reasoning", "a call that is only thought of", "a call that is only begun in thought"}


@pytest.mark.parametrize("name", sorted(REPLIES.keys() - HELD_BACK))
def test_arguments_arrive_before_the_call_ends(name):
    chat_format, start, reply, _ = REPLIES[name]
    events = ReplyParser(chat_format, start, TOOLS).push(reply[: reply.index("rich")])
    assert "".join(text for kind, text in events if kind == "arguments").startswith('{"city": "Z')


@pytest.mark.parametrize("arguments", ['""', '"null"', "null", '"{}"'])
def test_arguments_are_an_object_however_the_model_writes_that_there_are_none(arguments):
    reply = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    assert parse(TaggedFormat(tool_parsers.HERMES, has_reasoning=False), "answer", reply) == ("", "", [("weather", {})])


def test_a_pythonic_call_may_have_any_name_that_a_tool_may():
    parser = ReplyParser(TaggedFormat(tool_parsers.PYTHONIC, has_reasoning=False), "answer", {"a:b/c.d-e": {}})
    events = parser.push("[a:b/c.d-e()]", final=True)
    assert events == [("call_start", "a:b/c.d-e"), ("arguments", "{}"), ("call_end", "")]


def parse_pythonic(reply):
    return parse(TaggedFormat(tool_parsers.PYTHONIC, has_reasoning=False), "answer", reply)


@pytest.mark.parametrize("string", [r"'\033[0m'", r"'\101\18\0\1234'", r"'\N{DEGREE SIGN}C'", r"'\x41\u72d0\n'"])
def test_a_pythonic_string_means_what_it_does_in_python(string):
    assert parse_pythonic(f"[weather(a={string})]") == ("", "", [("weather", {"a": ast.literal_eval(string)})])


@pytest.mark.parametrize("value", ["9" * 400 + "+1j", r"'\N{NO SUCH NAME}'"], ids=["overflow", "unknown name"])
def test_a_pythonic_call_whose_value_python_cannot_make_is_text(value):
    reply = f"[weather(a={value})]"
    assert parse_pythonic(reply) == ("", reply, [])


def test_a_pythonic_call_writes_no_warning_to_the_log(recwarn):
    assert parse_pythonic(r"[weather(a=['\d+'])]") == ("", "", [("weather", {"a": [r"\d+"]})])
    assert not recwarn.list


# The next three replies take a fraction of a second each. If their time grew with the square of their length, they
# would run into pytest's timeout.
def test_a_long_run_of_white_space_is_not_read_again_for_each_token():
    pieces = ["a", *[" " * 500] * 50_000, "b"]
    parser = ReplyParser(TaggedFormat(tool_parsers.HERMES, has_reasoning=False), "answer", {})
    assert "".join(event.text for piece in pieces for event in parser.push(piece)) == "".join(pieces)


def test_a_long_word_in_a_kimi_tag_is_read_once():
    reply = f'<|open|>call {"x" * 1_000_000} tool="weather"<|sep|><|close|>call<|sep|>'
    assert parse(KimiFormat(), "answer", [reply]) == ("", "", [("weather", {})])


def test_text_that_arrives_at_once_is_not_searched_again_for_each_marker():
    text = "狐" * 20_000_000
    events = ReplyParser(KimiFormat(), "answer", {}).push("<|close|><|sep|>" * 20_000 + text, final=True)
    assert "".join(event.text for event in events) == text
