"""Any JSON object, written as a call's arguments in each family's syntax, is parsed back to the same object."""

import json

from mutation import cut, generator_for, mutate_json

from stagewise_router.text.chat.conversation import Conversation, SpecialToken
from stagewise_router.text.chat.kimi_prompt import KimiRenderer
from stagewise_router.text.chat.reply_parser import ReplyParser
from targets.replies import FORMATS, calls_in, deepseek, events_of

SEEDS = [
    rb'{"path": "C:\\new \"x\"", "lines": [1, -2.5, null], "options": {"a": {"b": []}, "it\u0027s": true}}',
    '{"code": "if a < b:\\n\\tprint(\'}\')", "name": "狐 🦊", "arguments": "{}"}'.encode(),
]
_WORDS = ["</tool_call>", "</think>", "<|end|>", "<|python_end|>", "```", "'''", '"""', "&quot;", "name", "\x1b"]
_WORDS += ["</parameter>", "\n</parameter>\n", "</arg_value>", "[TOOL_CALLS]"]


def mutate(data, rng):
    return mutate_json(data, rng, _WORDS)


def _kimi_reply(arguments):
    """Write a call as Kimi K3's prompts show one, which is how the model writes its own."""
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    parts = KimiRenderer(None).render(Conversation([message], reasoning_effort="none", add_generation_prompt=False))
    return "".join(part.name if isinstance(part, SpecialToken) else part for part in parts)


def _replies(arguments, text):
    """Yield each format's name, with a reply that calls `f`. `text` is the arguments as JSON."""
    yield "hermes", f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
    yield "hermes", f'<tool_call>{{"arguments": {json.dumps(text)}, "name": "f"}}</tool_call>'
    yield "llama3_json", f'{{"name": "f", "parameters": {text}}}'
    yield "deepseek_v3", deepseek(f"function|f\n```json\n{text}\n```")
    yield "deepseek_v31", deepseek(f"f|{text}")
    yield "openai", f"<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{text}"
    if "<|sep|>" not in json.dumps(arguments):  # Kimi's syntax has no way to escape its own marker.
        yield "kimi_k3", _kimi_reply(arguments)
    yield "granite", f'<|tool_call|>[{{"name": "f", "arguments": {text}}}]'
    yield "mistral", f"[TOOL_CALLS]f[ARGS]{text}"
    yield "kimi_k2", f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{text}<|tool_call_end|>"
    if all(key.isidentifier() and key.isascii() for key in arguments):
        for name in "qwen3_coder", "glm45", "glm47", "minimax_m2", "deepseek_v32":
            parser = FORMATS[name].tool_parser
            tags = parser.xml_tags.key_start, parser.xml_tags.call_end
            if not any(tag in json.dumps(arguments, ensure_ascii=False) for tag in tags):  # Nothing can escape these.
                yield name, parser.write("", [{"name": "f", "arguments": arguments}])
        yield "pythonic", f"[f({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


def check(data):
    rng = generator_for(data)
    try:
        arguments = json.loads(data)
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    # Python's own syntax allows 200 levels of brackets.
    if not isinstance(arguments, dict) or data.count(b"[") + data.count(b"{") >= 200:
        return False
    text = json.dumps(arguments, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
    tools = {"f": {"properties": {key: {"type": "string"} for key in arguments if isinstance(arguments[key], str)}}}
    for name, reply in _replies(arguments, text):
        events = events_of(ReplyParser(FORMATS[name], "answer", tools), cut(reply, rng, 12))
        assert calls_in(events) == [("f", arguments)], reply
    return True
