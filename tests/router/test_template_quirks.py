"""The exact prompts for templates that cannot show all of a conversation by themselves."""

import json
import re

import pytest

from stagewise._flags.router_flags import ReasoningParser, ToolParser
from stagewise_router.text.chat import reasoning_tags, tool_parsers
from stagewise_router.text.chat.conversation import ChatFormatError
from support import chat_templates
from support.chat_templates import TEMPLATES, deepseek, prompt

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tells the tide."}}]
IDS = "call_" + "a" * 24, "toolu_" + "b" * 24
ASK = {"role": "user", "content": "Ask"}


def calling(count=1, **fields):
    calls = [{"id": IDS[i], "function": {"name": "tide", "arguments": json.dumps({"n": i})}} for i in range(count)]
    return {"role": "assistant", "tool_calls": calls} | fields


def result(index=0, content=None):
    return {"role": "tool", "tool_call_id": IDS[index], "content": content or f"R{index}"}


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def render(tmp_path):
    """A function that returns a family's prompt for some messages."""
    return lambda family, *messages, **body: prompt(chat_templates.load(tmp_path, family), messages, **body)


@pytest.mark.parametrize("family", sorted({*chat_templates.FAMILIES} & tool_parsers.BY_NAME.keys()))
def test_a_familys_tool_parser_is_detected(tmp_path, family):
    assert chat_templates.load(tmp_path, family).chat_format.tool_parser is tool_parsers.BY_NAME[family]


@pytest.mark.parametrize(
    ("template", "parser", "tags"),
    [
        (TEMPLATES["mistral list"], tool_parsers.MISTRAL_LIST, None),
        (TEMPLATES["mistral"], tool_parsers.MISTRAL, reasoning_tags.MISTRAL_THINK_TAGS),
        (TEMPLATES["smollm2"], tool_parsers.HERMES_LIST, None),
        (TEMPLATES["smollm3"], tool_parsers.HERMES, reasoning_tags.THINK_TAGS),
        (TEMPLATES["granite"], tool_parsers.GRANITE, reasoning_tags.GRANITE_33_TAGS),
        ("<|start_header_id|> tools <function=", tool_parsers.HERMES_LIST, None),
        ("Use <tool_call> as in <tool_calls>", tool_parsers.HERMES_LIST, None),
        (TEMPLATES["granite 3.2"], tool_parsers.GRANITE, reasoning_tags.GRANITE_32_PHRASES),
        (deepseek("<!DSML!function_calls>"), tool_parsers.BY_NAME["deepseek_v32"], None),
        (deepseek("<!DSML!tool_calls></think>"), tool_parsers.BY_NAME["deepseek_v4"], reasoning_tags.THINK_TAGS),
    ],
    ids=range(10),
)
def test_a_variant_is_detected(tmp_path, template, parser, tags):
    chat_format = chat_templates.load(tmp_path, template=template).chat_format
    assert (chat_format.tool_parser, chat_format.reasoning_tags) == (parser, tags)


def test_the_flags_name_every_parser():
    assert {*ToolParser} == {"none", "openai", "kimi_k3", *tool_parsers.BY_NAME}
    assert {"deepseek_v4", "glm45", "granite", "kimi_k2", "minimax_m2", "mistral", "qwen3"} < {*ReasoningParser}


def test_a_template_that_takes_one_call_a_message_gets_each_before_its_result(render):
    call = '<|im_start|>assistant\n{{"name": "tide", "parameters": {{"n": {}}}}}<|im_end|><|start_header_id|>ipython\n'
    rendered = render("llama3_json", ASK, calling(2), result(1, '{"a":1}'), result(0))
    assert rendered.endswith(f'{call.format(0)}"R0"{call.format(1)}{{"a":1}}<|im_start|>assistant\n')


def test_ids_become_nine_characters_and_still_pair_calls_with_results(render):
    rendered = render("mistral list", ASK, calling(2, content="Wait."), result(1), result(0))
    first, second = re.findall(r'"id": "([a-z0-9]{9})"', rendered)
    assert first != second
    assert "[/INST]Wait.[TOOL_CALLS][{" in rendered
    assert rendered.endswith(f"[TOOL_RESULTS]{second} R1[/TOOL_RESULTS][TOOL_RESULTS]{first} R0[/TOOL_RESULTS]")


def test_a_template_that_demands_turns_gets_them(render):
    assert render("mistral", ASK, calling(), result(), ASK, ASK).endswith(
        "[/TOOL_RESULTS]<|im_start|>assistant\nUnderstood.<|im_end|><|im_start|>user\nAsk\n\nAsk<|im_end|>"
        "<|im_start|>assistant\n"
    )
    assert render("gemma2", said("system", "Rule"), ASK).startswith("<start_of_turn>user\nRule\n\nAsk<end_of_turn>")


def test_kimi_k2_sees_ids_as_it_writes_them(render):
    rendered = render("kimi_k2", ASK, calling(2), result(1), result(0), calling(), result())
    assert re.findall(r"functions\.tide:(\d)", rendered) == list("011022")


@pytest.mark.parametrize(
    ("family", "pattern"),
    [("kimi_k2", r"Result of functions\.(\w+):\d: (R\d)"), ("smollm2", r"(\w+) returned:\n(R\d)")],
)
def test_calls_with_the_same_id_are_answered_in_their_order(render, family, pattern):
    calls = [{"id": "", "function": {"name": name}} for name in ("tide", "wind")]
    rendered = render(family, ASK, calling(tool_calls=calls), said("tool", "R0"), said("tool", "R1"))
    assert re.findall(pattern, rendered) == [("tide", "R0"), ("wind", "R1")]


def test_an_id_of_nine_characters_is_kept_only_if_they_are_letters_and_digits(render):
    calls = [{"id": each, "function": {"name": "tide"}} for each in ("abcdefgh1", "call_1234")]
    kept, replaced = re.findall(r'"id": "(.*?)"', render("mistral list", ASK, calling(tool_calls=calls)))
    assert kept == "abcdefgh1"
    assert re.fullmatch("[a-z0-9]{9}", replaced)


def test_results_follow_the_order_of_their_calls_if_the_template_shows_no_ids(render):
    assert re.findall(r"R\d", render("hermes", ASK, calling(2), result(1), result(0))) == ["R0", "R1"]


def test_a_result_is_given_its_tools_name_if_the_template_needs_it(tmp_path):
    template = TEMPLATES["hermes"].replace("<tool_response>", "{{ 'From ' + m.name }}")
    assert "From tideR0" in prompt(chat_templates.load(tmp_path, template=template), [ASK, calling(), result()])


def test_a_result_is_given_its_tools_name_if_the_template_shows_no_calls(tmp_path):
    template = TEMPLATES["granite"].replace("<tool_response>", "From {{ m.name or 'unknown' }}")
    assert "From tideR0" in prompt(chat_templates.load(tmp_path, template=template), [ASK, calling(), result()])


def test_a_call_reaches_a_template_that_would_show_only_the_text_beside_it(tmp_path):
    template = TEMPLATES["hermes"].replace("for c in m.tool_calls", "for c in m.tool_calls if not m.content")
    rendered = prompt(chat_templates.load(tmp_path, template=template), [ASK, calling(content="Wait."), result()])
    assert 'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"n": 0}}\n</tool_call>' in rendered


def test_a_template_that_fails_on_any_tool_is_not_given_them(tmp_path):
    template = "{% if tools %}{{ raise_exception('No tools.') }}{% endif %}" + TEMPLATES["smollm2"]
    assert "Tells the tide." in prompt(chat_templates.load(tmp_path, template=template), [ASK], tools=TOOLS)


def test_a_template_that_fails_on_the_type_null_gets_a_union_in_its_place(tmp_path):
    """Hermes's templates name the type of each argument, and of a record's values. On null they never stop."""
    head = (
        "{% macro name(p) %}{% if p.type == 'null' or 'null' in (p.type or []) %}{{ name(p) }}"
        "{% elif p.additionalProperties %}{{ name(p.additionalProperties) }}{% endif %}{% endmacro %}"
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ name(p) }}"
        "{% endfor %}{% endfor %}"
    )

    def tools(optional, nothing):
        properties = {"a": optional | {"title": "A"}, "b": {"additionalProperties": nothing}, "c": {"type": "string"}}
        return [{"type": "function", "function": {"name": "tide", "parameters": {"properties": properties}}}]

    def listed(template):
        rendered = prompt(chat_templates.load(tmp_path, template=template), [ASK], tools=given)
        return json.loads(re.search("<tools>(.*)</tools>", rendered)[1])

    null = {"type": "null"}
    given = tools({"type": ["string", "null"]}, null)
    assert listed(head + TEMPLATES["hermes"]) == tools({"anyOf": [{"type": "string"}, null]}, {"anyOf": [null]})
    assert listed(TEMPLATES["hermes"]) == given


def test_a_template_that_prints_its_tools_as_python_does_still_gets_arguments_as_a_dict(tmp_path):
    text = chat_templates.load(tmp_path, template=TEMPLATES["hermes"].replace("tools | tojson", "tools"))
    assert '"arguments": {"n": 0}' in prompt(text, [ASK, calling(), result()], tools=TOOLS)


@pytest.mark.parametrize("content", [None, ""])
def test_a_call_without_text_reaches_a_template_that_would_drop_it(render, content):
    assert deepseek(
        '<!Assistant!><!tool^calls^begin!><!tool^call^begin!>function<!tool^sep!>tide\n```json\n{"n": 0}\n```'
        "<!tool^call^end!><!tool^calls^end!><!tool^output^begin!>R0"
    ) in render("deepseek_v3", ASK, calling(content=content), result())


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_tools_calls_and_results_are_described_for_a_template_without_them(render, tool_choice):
    messages = said("system", "Rule"), ASK, calling(), result()
    system, _, call, response, _ = render("smollm2", *messages, tools=TOOLS, tool_choice=tool_choice).split(
        "<|im_end|>"
    )
    assert system.startswith("<|im_start|>system\nRule\n\n")
    assert "Tells the tide." in system
    assert "<tool_call>[" in system
    assert call == '<|im_start|>assistant\n<tool_call>[{"name": "tide", "arguments": {"n": 0}}]</tool_call>'
    assert re.fullmatch(r"<\|im_start\|>user\n.*R0.*", response, re.DOTALL)


def test_smollm3_is_given_its_tools_and_results_that_it_can_tell_from_a_question(render):
    rendered = render("smollm3", ASK, calling(reasoning="Hm"), result(), tools=TOOLS)
    assert rendered.startswith(f"<tools>{json.dumps(TOOLS)}</tools><|im_start|>user\nAsk")
    assert 'assistant\n<tool_call>\n{"name": "tide"' in rendered
    assert "user\nThe tool tide returned:\nR0" in rendered


def test_tools_that_cannot_be_called_are_not_described(render):
    assert render("smollm2", ASK, tools=TOOLS, tool_choice="none") == render("smollm2", ASK)


def test_the_prompt_of_a_tool_loop_does_not_depend_on_the_tool_choice(render):
    choices = "auto", "none", "required"
    assert len({render("smollm2", ASK, calling(), result(), tools=TOOLS, tool_choice=each) for each in choices}) == 1


def test_a_model_is_not_asked_for_a_syntax_that_no_parser_reads(render):
    rendered = render("unknown syntax", ASK, calling(), result(), tools=TOOLS)
    assert "<do>" not in rendered
    assert rendered.count("Tells the tide.") == 1
    assert "<do>" in render("unknown syntax", ASK, calling(), result())
    assert render("unknown syntax", ASK, calling(), result(), tools=TOOLS, tool_choice="none") == rendered


def test_gpt_oss_gets_a_default_among_numbers_and_results_as_they_are(render):
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"function": {"name": "tide", "parameters": parameters}}]
    rendered = render("openai", ASK, calling(2), result(0, '{"a":"b"}'), result(1, "one\ntwo"), tools=tools)
    assert "n // default: 1;" in rendered
    assert re.findall("functions<.channel.>commentary<.message.>([^<]*)", rendered) == ['{"a":"b"}', "one\ntwo"]


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("hermes", "Ask<|im_end|><|im_start|>system\nLate<|im_end|><|im_start|>assistant\n"),
        ("minimax_m2", "Ask\n\n<system>\nLate\n</system><|im_end|><|im_start|>assistant\n<think>\n"),
        ("openai", "Ask<|end|><|start|>developer<|message|>Late<|end|><|start|>assistant"),
    ],
)
def test_a_later_instruction_stays_in_its_place(render, family, ending):
    assert render(family, ASK, said("developer", "Late")).endswith(ending)


@pytest.mark.parametrize(
    ("family", "block", "results"),
    [
        (
            "deepseek_v32",
            "function_calls",
            "\n\n<function_results>\n<result>R0</result>\n<result>R1</result>\n</function_results>\n\n",
        ),
        (
            "deepseek_v4",
            "tool_calls",
            "<!User!><tool_result>R0</tool_result>\n\n<tool_result>R1</tool_result><!Assistant!>",
        ),
    ],
)
def test_deepseek_is_served_without_a_template(render, family, block, results):
    messages = said("system", "Rule"), ASK, said("assistant", "Yes") | {"reasoning": "Old"}, ASK
    start = "<!begin^of^sentence!>Rule<!User!>Ask<!Assistant!></think>Yes<!end^of^sentence!><!User!>Ask<!Assistant!>"
    assert render(family, *messages) == deepseek(f"{start}</think>")
    call = (
        '<!DSML!invoke name="tide">\n<!DSML!parameter name="n" string="false">{}</!DSML!parameter>\n</!DSML!invoke>\n'
    )
    calls = f"\n\n<!DSML!{block}>\n{call.format(0)}{call.format(1)}</!DSML!{block}>"
    rendered = render(family, *messages, calling(2, reasoning="Hm"), result(0), result(1), reasoning_effort="high")
    assert rendered == deepseek(f"{start}<think>Hm</think>{calls}<!end^of^sentence!>{results}<think>")


def test_what_a_template_still_refuses_is_reported(tmp_path):
    template = TEMPLATES["hermes"] + "{% if messages | length == 9 %}{{ raise_exception('Not nine.') }}{% endif %}"
    with pytest.raises(ChatFormatError, match="Not nine"):
        prompt(chat_templates.load(tmp_path, template=template), [ASK] * 9)
