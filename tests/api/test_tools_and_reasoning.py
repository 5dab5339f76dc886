"""Reasoning, tool calls and grammars in each chat format, through the official client and a real server.

The model recites a given reply. No flag names a parser, so each is chosen from its template.
"""

import json
import re
from typing import NamedTuple

import jsonschema
import openai
import pytest

from support import reciter
from support.processes import router

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zü狐", "Oslo"]}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
GOOD, BAD = {"city": "Zü狐", "days": 2}, {"town": 5}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tide")]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALLS, CALL, SEP, END_CALL, END_CALLS = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


class Family(NamedTuple):
    """How one model family writes its replies."""

    template_markers: str  # The markers by which its real template is recognized.
    prompt_end: str
    thought: str  # The reasoning "Hm", up to where an answer or a call can begin.
    answer: str  # An answer, with {} in place of its text.
    call: object  # A function from arguments to a call of the tool "weather".


FAMILIES = {
    "hermes": Family(
        "<tool_call> </think>",
        "",
        "<think>\nHm\n</think>\n\n",
        "{}",
        lambda arguments: f"<tool_call>\n{dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>",
    ),
    "deepseek_v31": Family(
        f"{CALLS} </think>",
        "<think>",
        "Hm</think>",
        "{}",
        lambda arguments: f"{CALLS}{CALL}weather{SEP}{dumps(arguments)}{END_CALL}{END_CALLS}",
    ),
    "deepseek_v3": Family(
        f"{CALLS} ```json </think>",
        "<think>\n",
        "Hm\n</think>\n\n",
        "{}",
        lambda arguments: f"{CALLS}{CALL}function{SEP}weather\n```json\n{dumps(arguments)}\n```{END_CALL}{END_CALLS}",
    ),
    "harmony": Family(
        "<|channel|>",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}<|return|>",
        lambda x: f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{dumps(x)}<|call|>",
    ),
    "kimi_k3": Family(
        "<|open|> <|close|> <|sep|> <|end_of_msg|>",
        "<|open|>think<|sep|>",
        "Hm<|close|>think<|sep|><|open|>response<|sep|>",
        "{}<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>",
        lambda arguments: (
            '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
            f'<|open|>json type="object"<|sep|>{dumps(arguments)}<|close|>json<|sep|><|close|>call<|sep|>'
            "<|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
        ),
    ),
    "llama3": Family(
        "<|start_header_id|>",
        "",
        "",
        "{}",
        lambda arguments: f"<|python_tag|>{dumps({'name': 'weather', 'parameters': arguments})}",
    ),
    "llama4": Family(
        "<|header_start|>",
        "",
        "",
        "{}",
        lambda arguments: f"[weather({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]",
    ),
}


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish_reason: str


def join_chunks(chunks):
    """Put a streamed reply together, as a client would."""
    calls = []
    for part in (part for chunk in chunks for part in chunk.delta.tool_calls or ()):
        if part.id:
            calls.append((part.function.name, ""))
        name, arguments = calls[part.index]
        calls[part.index] = name, arguments + part.function.arguments
    texts = ["".join(getattr(x.delta, key, "") or "" for x in chunks) for key in ("reasoning_content", "content")]
    return Reply(*texts, calls, chunks[-1].finish_reason)


class Speaker:
    """A server whose model recites any given script, with one family's chat template."""

    def __init__(self, server, family):
        self.server = server
        self.family = family
        self.reasoning = "Hm" if family.thought else ""
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def create(self, script, prompt=None, **options):
        """Make the model say `script`. Options that change the prompt go in `prompt`, since the cue depends on them."""
        body = reciter.cue(self.server, script, **prompt or {})
        options = {"model": "tiny", "temperature": 0, "max_tokens": 120, "messages": body.pop("messages")} | options
        return self.client.chat.completions.create(**options, extra_body=body)

    def reply(self, script, tools=(), also_streamed=False, **options):
        """Make the model reason and then say `script`, and return the parsed reply."""
        script, prompt = self.family.thought + script, {"tools": list(tools)}
        (choice,) = self.create(script, prompt, **options).choices
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        whole = Reply(getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason)
        if also_streamed:
            assert (
                join_chunks([each.choices[0] for each in self.create(script, prompt, stream=True, **options)]) == whole
            )
        return whole._replace(calls=[(name, json.loads(arguments)) for name, arguments in calls])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    written = "".join(family.thought + family.answer + family.call({}) for family in FAMILIES.values())
    markers = sorted(set(re.findall(r"<[^<>]+>", written)))
    words = sorted({*re.findall("[a-z]{4,}", re.sub("<[^<>]+>", " ", written)), "city", "town", '": "', '": '})
    return reciter.build(tmp_path_factory.mktemp("reciter"), markers, words)


@pytest.fixture(scope="module", params=FAMILIES)
def speaker(request, checkpoint, stages, tmp_path_factory):
    family = FAMILIES[request.param]
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(
        f"{{% set markers = {dumps(family.template_markers)} %}}"
        "{% for tool in tools or [] %}{{ tool.function.name }}"
        "{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {dumps(family.prompt_end)} }}}}{{% endif %}}"
    )
    flags = "--served-model-name", "tiny", "--chat-template", template, "--max-num-seqs", 4
    with router(checkpoint, stages[:1], *flags) as server:
        yield Speaker(server.ready(), family)


def test_reasoning_and_an_answer(speaker):
    script = speaker.family.answer.format("1 < 2")
    expected = speaker.reasoning, "1 < 2", [], "stop"
    assert speaker.reply(script, TOOLS, also_streamed=True) == speaker.reply(script, STRICT) == expected


def test_a_call_that_the_model_chooses(speaker):
    """Nothing is enforced, so arguments outside the schema come through."""
    reply = speaker.reply(speaker.family.call(BAD), TOOLS, also_streamed=True)
    assert reply == (speaker.reasoning, "", [("weather", BAD)], "tool_calls")


def test_a_call_that_is_cut_short_is_text(speaker):
    script = speaker.family.thought + speaker.family.call(GOOD)
    head = {"prompt": script[: script.index("days")], "add_special_tokens": False}
    count = speaker.server.http.post("/tokenize", json=head).json()["count"]
    (choice,) = speaker.create(script, {"tools": TOOLS}, max_tokens=count).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
    assert "Zü狐" in choice.message.content


def test_a_format_starts_after_the_reasoning(speaker):
    form = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
    reply = speaker.reply(speaker.family.answer.format("I would rather not."), response_format=form)
    assert (reply.reasoning, reply.finish_reason) == (speaker.reasoning, "stop")
    jsonschema.validate(json.loads(reply.content), SCHEMA)


@pytest.mark.parametrize("forced", [True, False], ids=["named", "strict"])
def test_a_call_is_made_to_fit_its_schema(speaker, forced):
    if forced:
        named = {"type": "function", "function": {"name": "tide"}}
        reply = speaker.reply(speaker.family.answer.format("No."), TOOLS, tool_choice=named)
    else:
        reply = speaker.reply(speaker.family.call(BAD), STRICT[:1], parallel_tool_calls=False)
    ((_, arguments),) = reply.calls
    assert reply == (speaker.reasoning, "", [("tide" if forced else "weather", arguments)], "tool_calls")
    jsonschema.validate(arguments, SCHEMA)


def only(name):
    """Run a test with this one family."""
    return pytest.mark.parametrize("speaker", [name], indirect=True)


@only("hermes")
def test_text_and_several_calls(speaker):
    script = f"Let me see.\n{speaker.family.call(GOOD)}\n{speaker.family.call(GOOD)}"
    expected = "Hm", "Let me see.", [("weather", GOOD)] * 2, "tool_calls"
    assert speaker.reply(script, TOOLS, also_streamed=True) == speaker.reply(script, STRICT) == expected
    assert speaker.reply(script, TOOLS, parallel_tool_calls=False).calls == [("weather", GOOD)]
    assert speaker.reply(script, TOOLS, tool_choice="none") == ("Hm", script, [], "stop")


@only("hermes")
def test_only_a_strict_tool_has_its_schema_compiled(speaker):
    loose = {"type": "function", "function": {"name": "weather", "parameters": {"not": {"required": ["a"]}}}}
    assert speaker.reply(speaker.family.call(BAD), [loose, STRICT[1]]).calls == [("weather", BAD)]


@only("hermes")
def test_a_tool_without_parameters_is_forced_to_take_none(speaker):
    bare = [{"type": "function", "function": {"name": "weather"}}]
    reply = speaker.reply(speaker.family.call(BAD), bare, tool_choice="required", parallel_tool_calls=False)
    assert reply.calls == [("weather", {})]


@only("hermes")
def test_a_message_is_continued_from_inside_its_reasoning(speaker):
    prompt = {"messages": [{"role": "assistant", "content": "<think>I won"}], "continue_final_message": True}
    message = speaker.create("der</think>Yes.", prompt).choices[0].message
    assert (message.reasoning, message.content) == ("der", "Yes.")


@only("kimi_k3")
def test_the_end_of_a_message_is_not_content(speaker):
    body = reciter.cue(speaker.server, speaker.family.thought + speaker.family.answer.format("Yes."))
    reply = speaker.server.http.post("/v1/chat/completions", json=body | {"include_stop_str_in_output": True})
    assert reply.json()["choices"][0]["message"]["content"] == "Yes."
