"""Small chat templates with the markers and the quirks of each family's published one, and a way to run them."""

import json

import tokenizers

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api import prompts
from stagewise_router.api.schemas import ChatBody
from stagewise_router.settings import RouterSettings
from stagewise_router.text.model_text import ModelText
from support import tiny

CONTEXT = 1 << 17


def deepseek(text):
    """Spell DeepSeek's markers. Each "!" stands for its full-width bar, and each "^" for its low block."""
    return text.replace("!", "\uff5c").replace("^", "\u2581")


def _chatml(assistant, tool, system="<|im_start|>system\n{{ m.content }}<|im_end|>", head="", opening=""):
    """Return a template that lists the tools, and renders the three roles with these parts."""
    return (
        head + "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}"
        "{% if m.role == 'system' %}"
        + system
        + "{% elif m.role == 'user' %}<|im_start|>user\n{{ m.content }}<|im_end|>"
        "{% elif m.role == 'assistant' %}<|im_start|>assistant\n" + assistant + "<|im_end|>"
        "{% elif m.role == 'tool' %}" + tool + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _each_call(part):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + part + "{% endfor %}"


def _each_argument(part):
    return "{% for k, v in f.arguments | items %}" + part + "{% endfor %}"


def _if_calls(part):
    return "{% if m.tool_calls %}" + part + "{% endif %}"


def _refuse_if(condition, reason):
    return "{% if " + condition + " %}{{ raise_exception('" + reason + "') }}{% endif %}"


_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
_RESULT = "<tool_response>{{ m.content }}</tool_response>"
_VALUE = "{{ v if v is string else v | tojson }}"
_FIRST_SYSTEM_ONLY = "{% if loop.first %}<|im_start|>system\n{{ m.content }}<|im_end|>{% endif %}"
_ALTERNATION = (
    "{% for m in messages[1 if messages[0].role == 'system' else 0:] if m.role != 'tool' and not m.tool_calls %}"
    + _refuse_if("(m.role == 'user') != (loop.index0 is even)", "Roles must alternate.")
    + "{% endfor %}"
)
_DEEPSEEK_SYSTEM = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}{% set ns = namespace() %}"

TEMPLATES = {
    "hermes": _chatml(_THOUGHT + _each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>"), _RESULT),
    # It refuses a later system message, and prints True and None as Python does.
    "qwen3_coder": _chatml(
        _THOUGHT
        + _each_call(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each_argument(
                "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
            )
            + "</function>\n</tool_call>"
        ),
        _RESULT,
        system=_refuse_if("not loop.first", "A system message must come first.") + _FIRST_SYSTEM_ONLY,
        opening="<think>\n",
    ),
    "glm45": _chatml(
        _THOUGHT
        + _each_call(
            "<tool_call>{{ f.name }}\n"
            + _each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
            + "</tool_call>"
        ),
        _RESULT,
    ),
    "glm47": _chatml(
        _THOUGHT
        + _each_call(
            "<tool_call>{{ f.name }}"
            + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        _RESULT,
        opening="<think>",
    ),
    # It drops a later system message without a word.
    "minimax_m2": _chatml(
        _THOUGHT
        + _if_calls(
            "<minimax:tool_call>\n"
            + _each_call(
                '<invoke name="{{ f.name }}">\n'
                + _each_argument('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
                + "</invoke>\n"
            )
            + "</minimax:tool_call>"
        ),
        _RESULT,
        system=_FIRST_SYSTEM_ONLY,
        opening="<think>\n",
    ),
    # A call's id is the only place for its tool's name.
    "kimi_k2": _chatml(
        _THOUGHT
        + _if_calls(
            "<|tool_calls_section_begin|>"
            + _each_call(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
            )
            + "<|tool_calls_section_end|>"
        ),
        "Result of {{ m.tool_call_id }}: {{ m.content }}",
    ),
    # It wants turns and short ids, drops the text beside a call, and shows the system message only in a last message.
    "mistral list": (
        _ALTERNATION + "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]["
        + _each_call(
            _refuse_if("c.id | length != 9", "An id has nine characters.")
            + "{{ dict(f, id=c.id) | tojson }}{{ ']</s>' if loop.last else ', ' }}"
        )
        + "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% elif m.role == 'tool' %}"
        + _refuse_if("m.tool_call_id | length != 9", "An id has nine characters.")
        + "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]{% endif %}{% endfor %}"
    ),
    # It wants turns, refuses an empty answer, and has no field for reasoning.
    "mistral": _chatml(
        _refuse_if("not m.content and not m.tool_calls", "An answer cannot be empty.")
        + "{{ m.content }}"
        + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        "[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]",
        head=_ALTERNATION + "{# [THINK] [/THINK] #}",
    ),
    # It takes one call a message, drops the text beside it, and quotes results.
    "llama3_json": _chatml(
        _refuse_if("m.tool_calls | length > 1", "One call at a time.")
        + "{{ '' if m.tool_calls else m.content }}"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        "<|start_header_id|>ipython\n{{ m.content | tojson }}",
    ),
    "llama4_pythonic": _chatml(
        "{{ m.content }}"
        + _each_call(
            '<|python_start|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<|python_end|>'
        ),
        "<|header_start|>ipython\n{{ m.content | tojson }}",
    ),
    # It lists no tools, keeps only the last system message, and shows a call only if the content is null.
    "deepseek_v3": deepseek(
        "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}{% for m in messages %}"
        "{% if m.role == 'user' %}<!User!>{{ m.content }}"
        "{% elif m.role == 'tool' %}<!tool^output^begin!>{{ m.content }}"
        "{% elif m.role == 'assistant' and m.content is none %}<!Assistant!><!tool^calls^begin!>"
        + _each_call("<!tool^call^begin!>function<!tool^sep!>{{ f.name }}\n```json\n{{ f.arguments }}\n```")
        + "{% elif m.role == 'assistant' %}<!Assistant!>{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<!Assistant!><think>\n{% endif %}"
    ),
    # It lists no tools, moves every system message to the start, and wants arguments as text.
    "deepseek_v31": deepseek(
        _DEEPSEEK_SYSTEM + "{% for m in messages %}{% if m.role == 'user' %}<!User!>{{ m.content }}"
        "{% elif m.role == 'tool' %}<!tool^output^begin!>{{ m.content }}{% elif m.role == 'assistant' %}<!Assistant!>"
        "{{ m.content.split('</think>')[-1] }}"
        + _if_calls(
            "<!tool^calls^begin!>"
            + _each_call("<!tool^call^begin!>{{ f.name + '<!tool^sep!>' + f.arguments }}<!tool^call^end!>")
            + "<!tool^calls^end!>"
        )
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}<!Assistant!>{{ '<think>' if thinking }}{% endif %}"
    ),
    # It lists the tools, but shows no calls.
    "granite": _chatml("{{ m.content }}", _RESULT, head="{# <|tool_call|> <think></think> <response></response> #}"),
    "granite 3.2": _chatml("{{ m.content }}", _RESULT, head="{# <|tool_call|> Here is my response: #}"),
    # It takes the tools under another name, shows neither calls nor later system messages, and gives results as a user.
    "smollm3": _chatml(
        "{{ m.content }}",
        "<|im_start|>user\n{{ m.content }}<|im_end|>",
        system=_FIRST_SYSTEM_ONLY,
        head="{# <tool_call> </think> #}",
    ).replace("if tools %}<tools>{{ tools", "if xml_tools %}<tools>{{ xml_tools"),
    # It knows nothing of tools, and prints any role.
    "smollm2": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # It has only two roles, which must take turns.
    "gemma2": (
        "{% for m in messages %}"
        + _refuse_if("m.role != loop.cycle('user', 'assistant')", "Roles must alternate.")
        + "<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    ),
    # It lists the tools, and shows calls in a syntax that no parser reads.
    "unknown syntax": _chatml(
        "{{ m.content }}" + _each_call("<do>{{ f.name }}:{{ f.arguments | tojson }}</do>"), _RESULT
    ),
    # It reads one opening instruction and one call a message, quotes results, and adds a choice's default to a string.
    "openai": (
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|><|start|>developer<|message|>"
        "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{% for tool in tools or [] %}"
        "type {{ tool.function.name }}{% for key, p in tool.function.parameters.properties | items %} {{ key }}"
        "{% if p.enum and p.default is defined %}{{ ' // default: ' + p.default }}{% endif %}{% endfor %};{% endfor %}"
        "<|end|>{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
        "{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'tool' %}<|start|>functions<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
# These models are published without a template, and are known by their type and their special tokens.
TOKENS_WITHOUT_TEMPLATE = {
    "deepseek_v32": [deepseek("!DSML!")],
    "deepseek_v4": [deepseek("!DSML!")],
    "kimi_k3": ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"],
}
FAMILIES = [*TEMPLATES, *TOKENS_WITHOUT_TEMPLATE]


def load(folder, family=None, template=None, special_tokens=(), **flags):
    """Return what the router loads for a family, or for a template, with a tiny vocabulary that is put in `folder`."""
    tiny.save_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_special_tokens([*TOKENS_WITHOUT_TEMPLATE.get(family, ()), *special_tokens])
    vocabulary.save(str(folder / "tokenizer.json"))
    settings = RouterSettings("tiny", chat_template=template or TEMPLATES.get(family), **flags)
    return ModelText(settings, pb.ModelSource(name=str(folder)))


def prepare(text, messages, **body):
    """Prepare a chat request as the server does."""
    return prompts.prepare(ChatBody.parse(json.dumps({"messages": messages} | body).encode()), text, CONTEXT)


def prompt(text, messages, **body):
    """Return the text of a chat request's prompt."""
    return text.tokenizer.decode(list(prepare(text, messages, **body).prompts[0]), skip_special_tokens=False)


def read(parser, pieces):
    """Return the reasoning, content and calls of a reply that arrives in these pieces."""
    texts = {"reasoning": "", "content": ""}
    calls = []
    for kind, text in [event for piece in pieces for event in parser.push(piece)] + parser.push("", final=True):
        if kind == "call_start":
            name, texts["arguments"] = text, ""
        elif kind == "call_end":
            calls.append((name, json.loads(texts["arguments"])))
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls
