"""Which parsers a template gets, and what a template is given."""

import json

import pytest

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api import prompts
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.schemas import ChatBody, TokenizeBody
from stagewise_router.settings import RouterSettings
from stagewise_router.text.chat.efforts import EFFORTS
from stagewise_router.text.model_text import ModelText
from support import chat_templates, tiny

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
DEEPSEEK = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
HERMES_REPLY = '<think>Hm</think><tool_call>{"name": "tide", "arguments": {}}</tool_call>'


def calling(*arguments):
    """Return an assistant's message with one call for each of the arguments."""
    calls = [{"id": str(i), "function": {"name": f"f{i}", "arguments": each}} for i, each in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": calls}


@pytest.fixture
def prepare(model):
    """A function that returns the prompt's text and the reply's parser for a template, flags and a request."""

    def prepare(template, flags=None, **body):
        settings = RouterSettings("tiny", chat_template=template, **flags or {})
        text = ModelText(settings, pb.ModelSource(name=str(model)))
        prepared = prompts.prepare(ChatBody.parse(json.dumps({"messages": HELLO} | body).encode()), text, 2048)
        return text.tokenizer.decode(prepared.prompts[0]), prepared.new_parser()

    return prepare


@pytest.mark.parametrize(
    ("template", "flags", "kinds"),
    [
        ("{{ tools }}<tool_call></think>.", {}, {"reasoning", "call_end"}),
        ("{{ tools }}<tool_call>", {}, {"content", "call_end"}),
        ("{{ tools }}<tool_call></think>.", {"reasoning_parser": "none"}, {"content", "call_end"}),
        ("plain", {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}, {"reasoning", "call_end"}),
        ("<|channel|>", {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}, {"reasoning", "call_end"}),
        ("{{ tools }}<tool_call></think>.", {"tool_call_parser": "deepseek_v31"}, {"reasoning", "content"}),
    ],
)
def test_flags_override_the_template(prepare, template, flags, kinds):
    _, parser = prepare(template, flags, tools=TOOLS)
    assert {event.kind for event in parser.push(HERMES_REPLY, final=True)} - {"call_start", "arguments"} == kinds


@pytest.mark.parametrize(
    ("template", "flags"),
    [
        ("<|channel|>", {"tool_call_parser": "hermes"}),
        ("<|channel|>", {"reasoning_parser": "none"}),
        ("plain", {"tool_call_parser": "hermes", "reasoning_parser": "kimi_k3"}),
    ],
)
def test_a_parser_that_could_not_apply_is_refused(prepare, template, flags):
    with pytest.raises(StagewiseError, match="does not go with"):
        prepare(template, flags)


@pytest.mark.parametrize(
    "use",
    [
        "arguments | tojson",
        "'' + arguments",
        "arguments",
        """'{"city": "' + arguments.city + '"}'""",
    ],
)
def test_arguments_come_in_the_form_that_the_template_uses(prepare, use):
    loop = "{% for m in messages %}{% for call in m.tool_calls %}{% set arguments = call.function.arguments %}"
    prompt, _ = prepare(f"{loop}{{{{ {use} }}}}{{% endfor %}}{{% endfor %}}", messages=[calling('{"city":"Zü"}')])
    assert prompt == '{"city": "Zü"}'


def test_arguments_that_cannot_be_encoded_stay_text(prepare):
    template = "{% for call in messages[0].tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    assert json.loads(prepare(template, messages=[calling(r'{"a": "\ud800"}')])[0]) == r'{"a": "\ud800"}'


def test_a_tool_is_shown_as_sent_unless_the_template_needs_more(prepare):
    assert json.loads(prepare("{{ tools | tojson }}", tools=TOOLS, tool_choice="none")[0]) == TOOLS
    assert prepare("{{ 'is ' + tools[0].function.description }}", tools=TOOLS, tool_choice="none")[0] == "is "


def test_tools_are_measured_before_they_are_tokenized(prepare):
    long = [{"function": {"name": "tide", "description": "a" * 10**6}}]
    with pytest.raises(ApiError, match="characters"):
        prepare("{{ tools }}<tool_call>", tools=long)


def test_a_developer_message_survives_a_template_that_only_talks_of_developers(prepare):
    template = "Help the developer. {% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    assert prepare(template, messages=[{"role": "developer", "content": "Be brief."}])[0].endswith("Be brief.")


def test_gpt_oss_is_given_every_instruction_and_call(prepare):
    """Like gpt-oss's own, this template reads instructions from the first message alone, and one call from each."""
    template = (
        "{# <|channel|> #}{% for m in messages if m == messages[0] or m.role != 'system' %}"
        "{% if m.tool_calls %}{{ m.thinking }}{{ m.tool_calls[0].function.name }}{% endif %}{{ m.content }};"
        "{% endfor %}"
    )
    messages = [
        {"role": "system", "content": "one"},
        *HELLO,
        {"role": "developer", "content": "two"},
        calling("{}", "{}") | {"reasoning": "", "reasoning_content": "Hm "},
        *({"role": "tool", "tool_call_id": str(i), "content": f"r{i}"} for i in (1, 0)),
    ]
    assert prepare(template, messages=messages)[0] == "one;hello;two;Hm f1;r1;f0;r0;"


def test_gpt_oss_is_given_results_without_ids_and_calls_without_results(prepare):
    template = (
        "{# <|channel|> #}{% for m in messages %}"
        "{% if m.tool_calls %}{{ m.thinking }}{{ m.tool_calls[0].function.name }}{% endif %}{{ m.content }};"
        "{% endfor %}"
    )
    messages = [calling("{}", "{}", "{}") | {"content": "Wait "}, {"role": "tool", "content": "r"}, *HELLO]
    assert prepare(template, messages=messages)[0] == "Wait f0;r;f1;f2;hello;"


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [
        ("{{ reasoning_effort }}", "low", "low"),
        ("{{ enable_thinking }}", "high", "True"),
        ("{{ thinking }} {{ reasoning_effort }}", "none", "False none"),
        ("plain", "none", "plain"),
        ("plain", "low", "plain"),
        ("Do some thinking. {{ messages[0].thinking }}<think>", "none", "Do some thinking. <think>"),
    ],
)
def test_reasoning_effort_is_applied_where_the_template_can(prepare, template, effort, expected):
    assert prepare(template, reasoning_effort=effort)[0] == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", "none - - - - - -"),
        ("<think></think>", "- - - - - - -"),
        ("{{ enable_thinking }}", "none minimal low medium high xhigh max"),
        ("<|channel|>{{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ thinking }}{{ 'high' if reasoning_effort == 'high' else 'max' }}", "none high high high high max max"),
        ("{{ 'Think hard.' if reasoning_effort == 'max' }}.", "medium medium medium medium medium max max"),
        ("{{ {'low': 1, 'high': 2}[reasoning_effort] + 1 }}", "low low low high high high high"),
        (None, "none low low high high max max"),
    ],
)
def test_the_nearest_effort(tmp_path, template, expected):
    renderer = chat_templates.load(tmp_path, None if template else "kimi_k3", template).renderer
    assert " ".join(renderer.nearest_effort(effort) or "-" for effort in EFFORTS) == expected


def test_special_tokens_cannot_be_added_to_messages():
    with pytest.raises(ApiError, match="add_special_tokens"):
        TokenizeBody.parse(json.dumps({"messages": HELLO, "add_special_tokens": True}).encode())


def test_the_tokenizer_loads_from_a_config_that_transformers_refuses(own_model):
    tiny.edit_config(own_model, hidden_size="wide", rope_scaling={"rope_type": "llama3"})
    assert ModelText(RouterSettings("tiny"), pb.ModelSource(name=str(own_model))).tokenizer.encode("") == [tiny.BOS]
