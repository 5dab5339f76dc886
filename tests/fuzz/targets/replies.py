"""A model's reply gives well-formed events in every chat format, and the same ones however its text is cut.

An input is three bytes that choose the format, where the reply starts and whether there are tools, and then the text.
It is accepted if it has a complete tool call.
"""

import ast
import json
import re
import warnings

from mutation import cut, generator_for, mutate_bytes

from stagewise_router.text.chat import json_calls, tool_parsers
from stagewise_router.text.chat.harmony import HarmonyFormat
from stagewise_router.text.chat.kimi import KimiFormat
from stagewise_router.text.chat.reply_parser import ReplyParser
from stagewise_router.text.chat.tagged import TaggedFormat

FORMATS = {name: TaggedFormat(parser, has_reasoning=True) for name, parser in tool_parsers.BY_NAME.items()}
FORMATS |= {"openai": HarmonyFormat(), "kimi_k3": KimiFormat()}
_STARTS = "answer", "undecided", "reasoning"
_SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "array"}, "note": {"type": ["string", "null"]}}}
_TOOLS = {"f": _SCHEMA, "get.time": {}}, {}
_WORDS = [
    *sorted({marker for chat_format in FORMATS.values() for marker in chat_format.markers if marker}),
    *["<parameter=", "</parameter>", "</function>", '<invoke name="', "</invoke>", ' string="false"', "True"],
    *['"name"', '"arguments"', '"parameters"', "null", "NaN", "```json", "```", "to=functions.f", "analysis"],
    *["'''", '"""', "\\u", "\\ud83e", "\\x4", "\\1", "\\0", "\\N{", "\\d", "+1j", "b'", "None", "f(", "if ", "#"],
]
_JSON = r'{"city": "Zü\"rich} \u72d0", "days": [1, {"n": -2.5e3}], "ok": true}'
# One letter for each event: text, or a call's name and arguments. A call ends, or else its text comes as content.
_LETTERS = {"content": "c", "reasoning": "r", "call_start": "(", "arguments": "a", "call_end": ")"}
_EVENT_ORDER = re.compile(r"(c|r|\(a\)|\(a?(?!\)))*")


def deepseek(*calls):
    """Enclose calls in DeepSeek's markers. The first "|" of each stands for the separator."""
    calls = [call.replace("|", json_calls.DEEPSEEK_SEPARATOR, 1) for call in calls]
    text = "".join(f"{json_calls.DEEPSEEK_CALL}{call}{json_calls.DEEPSEEK_CALL_END}" for call in calls)
    return f"{json_calls.DEEPSEEK_CALLS}{text}{json_calls.DEEPSEEK_CALLS_END}"


def _seed(name, start, text):
    return bytes([list(FORMATS).index(name), _STARTS.index(start), 0]) + text.encode()


_FUNCTIONS = [{"name": "f", "arguments": json.loads(_JSON) | {"note": None}}, {"name": "get.time", "arguments": {}}]
SEEDS = [
    # Each family's usual syntax, once after the reasoning and once inside it.
    *(
        _seed(name, "reasoning", parser.write(text, _FUNCTIONS))
        for name, parser in tool_parsers.BY_NAME.items()
        for text in ("Hm</think>So", "Hm")
    ),
    _seed("mistral", "answer", f'[TOOL_CALLS] [{{"name": "f", "arguments": {_JSON}, "id": "a1b2c3d4e"}}]'),
    _seed(
        "hermes", "undecided", f'<think> Hm </think> So <tool_call>{{"name": "f", "arguments": {_JSON}}}</tool_call>'
    ),
    _seed("hermes", "answer", f'<tool_call>\n{{"arguments": {json.dumps(_JSON)}, "id": 7, "name": "f"}}\n'),
    _seed("llama3_json", "answer", f'{{"name": "f", "parameters": {_JSON}}}; {{"name": "get.time"}} Done.'),
    _seed("llama3_json", "reasoning", 'Hm</think>So <|python_tag|>{"name": "f", "parameters": null}'),
    _seed("pythonic", "answer", r"""[f(a='it\'s \x41\u72d0\n', b=[1, (2.5, "],")], c={'k': None}), f()]"""),
    _seed("pythonic", "answer", r'''[f(text="""a "b" \\ \t""", n=-12, ok=True)]'''),
    _seed("pythonic", "undecided", f'So <|python_start|>[{{"name": "f", "parameters": {_JSON}}}]<|python_end|> Done.'),
    _seed("deepseek_v3", "answer", deepseek(f"function|f\n```json\n{_JSON}\n```")),
    _seed("deepseek_v31", "reasoning", "Hm</think>So " + deepseek(f"f|{_JSON}", "get.time|{}")),
    _seed(
        "openai",
        "undecided",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_JSON}<|call|>",
    ),
    _seed(
        "kimi_k3",
        "reasoning",
        "Hm<|close|>think<|sep|><|open|>response<|sep|>So<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="f" index="1"<|sep|><|open|>argument key="a&amp;b" type="string"<|sep|>Z"<|close|>argument'
        '<|sep|><|open|>argument key="n" type="array"<|sep|>[1, 2]<|close|>argument<|sep|><|close|>call<|sep|>',
    ),
    _seed(
        "kimi_k3",
        "answer",
        f'<|open|>call tool="f"<|sep|><|open|>json type="object"<|sep|>{_JSON}<|close|>json<|sep|><|close|>call<|sep|>',
    ),
]


def mutate(data, rng):
    if rng.random() < 0.1:
        return rng.randbytes(3) + data[3:]
    return data[:3] + mutate_bytes(data[3:], rng, _WORDS)


def events_of(parser, pieces):
    """Return a reply's events, with each run of text of one kind joined into one event."""
    events = []
    for kind, text in [event for piece in pieces for event in parser.push(piece)] + parser.push("", final=True):
        if events and events[-1][0] == kind and kind in ("content", "reasoning", "arguments"):
            text = events.pop()[1] + text
        events.append((kind, text))
    return events


def calls_in(events):
    """Return the name and the decoded arguments of each complete call."""
    ends = [index for index, (kind, _) in enumerate(events) if kind == "call_end"]
    return [(events[end - 2][1], json.loads(events[end - 1][1], parse_constant=_not_json)) for end in ends]


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def _calls_as_python_reads_them(text):
    """Return the calls of a reply that is a Python list of calls with literal arguments, or else None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            calls = ast.parse(text, mode="eval").body.elts
        found = [(call.func.id, {each.arg: ast.literal_eval(each.value) for each in call.keywords}) for call in calls]
        return [(name, json.loads(json.dumps(arguments))) for name, arguments in found]
    except Exception:  # Python refuses a text in many ways, and any of them means that there is nothing to compare.
        return None


def check(data):
    kind, start, tools = data[:3].ljust(3, b"\0")
    name = list(FORMATS)[kind % len(FORMATS)]
    options = FORMATS[name], _STARTS[start % len(_STARTS)], _TOOLS[tools % len(_TOOLS)]
    text = data[3:].decode(errors="replace")

    with warnings.catch_warnings(record=True, action="always") as printed:
        events = events_of(ReplyParser(*options), [text])
    assert not printed, "a reply must not write to the router's log"
    for longest in 1, 12:
        assert events_of(ReplyParser(*options), cut(text, generator_for(data), longest)) == events
    assert _EVENT_ORDER.fullmatch("".join(_LETTERS[kind] for kind, _ in events))
    json.dumps(events, ensure_ascii=False).encode()  # This fails on a text that could not be sent.

    calls = calls_in(events)
    assert all(tool and isinstance(arguments, dict) for tool, arguments in calls)
    if "<" not in text and not calls and isinstance(options[0], TaggedFormat) and options[1] != "reasoning":
        assert "".join(part for kind, part in events if kind == "content") == text
    # Python changes a carriage return in a string, and the spelling of some names. The parser keeps both.
    if name == "pythonic" and text.isascii() and "\r" not in text and (expected := _calls_as_python_reads_them(text)):
        assert calls == expected[: len(calls)]
    return bool(calls)
