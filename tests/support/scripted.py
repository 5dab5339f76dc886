"""A real server whose replies are scripted, whatever client asks and however long its prompt is.

Its chat template writes the conversation in Hermes's format. Then it looks for cues in the messages since the
assistant's last one, and ends the prompt with the first script whose cue it finds. A `reciter` says that script.
"""

import json

from transformers import AutoTokenizer

from support import reciter

CONTEXT = 65536
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CONVERSATION = """
{%- set recent = namespace(text="") %}
{%- if tools %}tools: {{ tools | tojson }}<eot>{% endif %}
{%- for message in messages %}
  {{- message.role }}:
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<eot>
  {%- set recent.text = "" if message.role == "assistant" else recent.text ~ message.content %}
{%- endfor %}
{%- set reasons = enable_thinking is not defined or enable_thinking %}
"""
THOUGHT = "Let me see."


def call(name, **arguments):
    """Return the script of one tool call."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def build(folder, scripts):
    """Write a checkpoint that answers each cue in `scripts` with its text, after `THOUGHT` if reasoning is on."""
    reciter.build(folder, _MARKERS, [])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def padded(script):
        fillers = reciter.DISTANCE - len(tokenizer.encode(f"{script}</s>", add_special_tokens=False))
        assert fillers > 0, f"This script is too long: {script}"
        return json.dumps(f"<eot>{script}</s>{'~' * fillers}")

    branches = "".join(
        f"{{%- elif {json.dumps(cue)} in recent.text %}}"
        f"{{{{- {padded(f'<think>{THOUGHT}</think>{text}')} if reasons else {padded(text)} }}}}"
        for cue, text in (scripts | {"": "I have no script for that."}).items()
    )
    template = f"{_CONVERSATION.strip()}{{%- if not add_generation_prompt %}}{branches}{{%- endif %}}"
    (folder / "chat_template.jinja").write_text(template)
    return folder
