"""In every chat format, whatever a reply holds parses the same however it is cut, and can be sent back."""

import json
import os
import random

import pytest

from stagewise_router.text.chat import reasoning_tags, tool_parsers
from stagewise_router.text.chat.conversation import Conversation, SpecialToken
from stagewise_router.text.chat.harmony import HarmonyFormat
from stagewise_router.text.chat.kimi import KimiFormat
from stagewise_router.text.chat.reply_parser import ReplyParser
from stagewise_router.text.chat.tagged import TaggedFormat
from support import chat_templates
from support.chat_templates import FAMILIES, prompt, read

STRINGS = ["", " a ", "\nline\n\n", 'Zü"rich} 狐', "C:\\new", "42", "true", "null", "[1]", "a < b", "</parameter> x"]
STRINGS += ["</arg_value>.", "</tool_call>", "{'a': None}", "'", "\t", "&amp;", "```json", "<a>\n</function>\n<b>"]
VALUES = {
    "text": ({"type": "string"}, STRINGS),
    "count": ({"type": "integer"}, [0, -7, 10**20]),
    "ratio": ({"type": "number"}, [2.5, -1e-07, 3]),
    "flag": ({"type": "boolean"}, [True, False]),
    "note": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "7", '"quoted"', "a\nb"]),
    "rows": ({"type": "array", "items": {"type": "string"}}, [[], STRINGS]),
    "name": ({"type": "object"}, [{}, {"name": "f", "arguments": {"a": [None, True]}}]),
}
SCHEMA = {"type": "object", "properties": {key: schema for key, (schema, _) in VALUES.items()}}
SCHEMAS = dict.fromkeys(["weather", "files.read-2", "mcp__a:b"], SCHEMA)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in SCHEMAS]
# These templates leave out a reply's reasoning, as the published ones do.
DROP_REASONING = "deepseek_v3", "deepseek_v31", "granite", "granite 3.2", "smollm3"


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def text(family, tmp_path_factory):
    return chat_templates.load(tmp_path_factory.mktemp("vocabulary"), family)


def random_call(rng):
    keys = rng.sample(list(VALUES), rng.randrange(len(VALUES)))
    return rng.choice(list(SCHEMAS)), {key: rng.choice(VALUES[key][1]) for key in keys}


def in_python(calls):
    """Return calls in Python's syntax, which Llama 4 writes as well as JSON."""
    sources = [name + f"({', '.join(f'{key}={value!r}' for key, value in each.items())})" for name, each in calls]
    return f"<|python_start|>[{', '.join(sources)}]<|python_end|>"


def written(text, reasoning, content, calls, rng):
    """Return a reply as the model writes it, and where it starts."""
    chat_format = text.chat_format
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    if isinstance(chat_format, KimiFormat):
        message = {"role": "assistant", "reasoning": reasoning, "content": content}
        chat = Conversation([message | {"tool_calls": [{"function": each} for each in functions]}])
        whole = "".join(part.name if isinstance(part, SpecialToken) else part for part in text.renderer.render(chat))
        return whole.split("<|open|>think<|sep|>")[1].split("<|end_of_msg|>")[0], "reasoning"
    if isinstance(chat_format, HarmonyFormat):
        bodies = [f"analysis<|message|>{reasoning}", f"{'commentary' if calls else 'final'}<|message|>{content}"]
        bodies += [f"commentary to=functions.{name}<|message|>{json.dumps(arguments)}" for name, arguments in calls]
        return "<|end|><|start|>assistant".join(f"<|channel|>{body}" for body in bodies), "undecided"
    answer = chat_format.tool_parser.write(content, functions) if calls else content
    if calls and chat_format.tool_parser is tool_parsers.PYTHONIC and rng.choice([True, False]):
        answer = content + in_python(calls)
    if not reasoning:
        return answer, "undecided"
    tags = chat_format.reasoning_tags
    rest = f"\n{reasoning}\n{rng.choice(tags.ends)}\n\n{answer}"
    return rng.choice([(rest, "reasoning"), (rng.choice(tags.starts) + rest, "undecided")])


def cut(reply, rng):
    places = sorted(rng.randint(0, len(reply)) for _ in range(8))
    return [reply[start:end] for start, end in zip([0, *places], [*places, len(reply)], strict=True)]


def calls_in_prompt(text, rendered, first_word):
    """Return the calls that a prompt shows after a word, as the model's own parser reads them."""
    rest = rendered[rendered.index(first_word) :]
    # Llama's calls need no marker at the start of a reply, but the parser is given many messages as one.
    for marker in {"<|python_tag|>", "<|python_start|>"} & set(text.chat_format.markers):
        rest = rest.replace('\n{"name"', f'\n{marker}{{"name"')
    return read(ReplyParser(text.chat_format, "answer", SCHEMAS), [rest])[2]


def check_round_trip(text, seed, shows_reasoning=True):
    """Run three rounds of calls and then an answer. Each is parsed from a reply, and sent back with any results."""
    rng = random.Random(seed)
    has_reasoning = getattr(text.chat_format, "reasoning_tags", True)
    messages = [{"role": "system", "content": "Rule one."}, {"role": "user", "content": "Question."}]
    all_calls = []
    expected_words = ["Rule one.", "Question."]
    for turn in range(4):
        is_answer = turn == 3
        reasoning = rng.choice(["", f"Thought <{turn}>."]) if has_reasoning else ""
        content = f"Text {turn} 狐." if is_answer or rng.choice([True, False]) else ""
        calls = [] if is_answer else [random_call(rng) for _ in range(rng.randint(1, 3))]
        reply, start = written(text, reasoning, content, calls, rng)
        for pieces in [reply], list(reply), cut(reply, rng):
            assert read(ReplyParser(text.chat_format, start, SCHEMAS), pieces) == (reasoning, content, calls), reply

        ids = [f"{rng.choice(['call', 'toolu'])}_{rng.randbytes(12).hex()}" for _ in calls]
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
        sent = [{"id": each, "function": function} for each, function in zip(ids, functions, strict=True)]
        results = [rng.choice([f"Result {each}", json.dumps({"result": each})]) for each in ids]
        messages.append({"role": "assistant", "content": content or None, "reasoning": reasoning, "tool_calls": sent})
        messages += [{"role": "tool", "tool_call_id": i, "content": each} for i, each in zip(ids, results, strict=True)]

        rendered = prompt(text, messages, tools=TOOLS, reasoning_effort="high")
        all_calls += calls
        expected_words += [content, *results, reasoning if shows_reasoning and calls else ""]
        assert [word for word in expected_words if word and rendered.count(word) != 1] == [], rendered
        assert calls_in_prompt(text, rendered, "Question.") == all_calls, rendered
        assert all(name in rendered[: rendered.index("Question.")] for name in SCHEMAS), rendered


def check_growing_prompt(text):
    """Run an agent's conversation, with instructions in every place, and compare each prompt with the one before."""
    messages = [{"role": role, "content": f"Opening {i}."} for i, role in enumerate(["system", "developer", "system"])]

    def said(role):
        return {"role": role, "content": f"The {role} says {len(messages)}.", "tool_call_id": "call_0"}

    call = {"id": "call_0", "function": {"name": "weather", "arguments": "{}"}}
    previous = ""
    for roles in [
        "user system",
        "call tool",
        "call tool system",
        "call tool user",
        "assistant developer user",
        "call system tool",
        "assistant user user",
        "assistant system",
        "empty user",
        "assistant call tool user system",
    ]:
        for role in roles.split():
            special = {"call": {"role": "assistant", "tool_calls": [call]}, "empty": {"role": "assistant"}}
            messages.append(special.get(role) or said(role))
        rendered = prompt(text, messages, tools=TOOLS)
        assert [each for each in messages if "content" in each and rendered.count(each["content"]) != 1] == [], rendered
        # Only what opens the reply may differ. No message's text does.
        lost = previous[len(os.path.commonprefix([previous, rendered])) :]  # noqa: RUF071
        assert len(lost) < 60, lost
        assert " says " not in lost
        previous = rendered


def test_the_families_have_every_parser_between_them(tmp_path_factory):
    formats = [chat_templates.load(tmp_path_factory.mktemp("vocabulary"), each).chat_format for each in FAMILIES]
    assert {type(each) for each in formats} == {TaggedFormat, HarmonyFormat, KimiFormat}
    tagged = [each for each in formats if isinstance(each, TaggedFormat)]
    tested = {each.tool_parser for each in tagged} | {each.reasoning_tags for each in tagged}
    defined = [*vars(tool_parsers).values(), *tool_parsers.BY_NAME.values(), *vars(reasoning_tags).values()]
    kinds = tool_parsers.ToolParser, reasoning_tags.ReasoningTags
    assert {each for each in defined if isinstance(each, kinds)} == tested - {None}


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_is_parsed_and_can_be_sent_back(family, text, seed):
    check_round_trip(text, f"{family} {seed}", shows_reasoning=family not in DROP_REASONING)


def test_every_value_is_parsed_as_it_was_written(text):
    """The random rounds do not draw every value for every family."""
    calls = [("weather", {key: value}) for key, (_, values) in VALUES.items() for value in values]
    reply, start = written(text, "", "", calls, random.Random(0))
    for pieces in [reply], list(reply):
        assert read(ReplyParser(text.chat_format, start, SCHEMAS), pieces) == ("", "", calls)


def test_each_prompt_of_an_agent_starts_with_the_one_before(text):
    check_growing_prompt(text)


def test_a_streamed_call_that_was_cut_short_can_be_sent_back(text):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"text": "Osl'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    assert "Osl" in prompt(text, [*messages, {"role": "tool", "tool_call_id": "call_1", "content": "?"}], tools=TOOLS)
