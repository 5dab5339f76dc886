"""Chat templates for DeepSeek-V3.2 and V4.

These models are published without one. Their repositories render prompts with Python code, which we never run. The
templates here write the same turns, results and think tags. They leave the list of tools, past calls and later system
messages to `message_fitting`, like any other template that does not show them.
"""

from typing import Final

# In the templates, each "|" stands for a full-width bar (U+FF5C), and each "^" for a low block (U+2581).
_SIGNS = str.maketrans("|^", "\uff5c\u2581")
_START = r"""
{%- set is_thinking = thinking or enable_thinking -%}
{%- set last = namespace(question=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}{%- set last.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- macro reply(message, shows_reasoning) -%}
  {%- if is_thinking and shows_reasoning -%}<think>{{ message.reasoning }}{%- endif -%}
  </think>{{ message.content }}<|end^of^sentence|>
{%- endmacro -%}
{%- set new_reply = '<think>' if is_thinking else '</think>' -%}
<|begin^of^sentence|>
{%- if messages[0].role == 'system' -%}{{ messages[0].content }}{%- endif -%}
"""
# V3.2 goes on with its turn after the results. It sees only the reasoning that follows the user's last message.
_V32_TURNS = r"""
{%- for message in messages -%}
  {%- set follows_result = not loop.first and loop.previtem.role == 'tool' -%}
  {%- if message.role == 'user' -%}
    <|User|>{{ message.content }}
  {%- elif message.role == 'tool' -%}
    {{ '' if follows_result else '\n\n<function_results>' }}{{ '\n' }}<result>{{ message.content }}</result>
    {%- if loop.last or loop.nextitem.role != 'tool' -%}{{ '\n' }}</function_results>{%- endif -%}
  {%- elif message.role == 'assistant' -%}
    {{ '\n\n' if follows_result else '<|Assistant|>' }}{{ reply(message, loop.index0 > last.question) }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ '\n\n' if messages[-1].role == 'tool' else '<|Assistant|>' }}{{ new_reply }}
{%- endif -%}
"""
# V4 gets results in the user's turn. If it has tools, it sees all of its earlier reasoning.
_V4_TURNS = r"""
{%- for message in messages -%}
  {%- if message.role in ('user', 'tool') -%}
    {{ '\n\n' if not loop.first and loop.previtem.role in ('user', 'tool') else '<|User|>' }}
    {{- message.content if message.role == 'user' else '<tool_result>' + message.content + '</tool_result>' }}
  {%- elif message.role == 'assistant' -%}
    <|Assistant|>{{ reply(message, tools or loop.index0 > last.question) }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|Assistant|>{{ new_reply }}{%- endif -%}
"""

# Each is under the model's type in config.json, which is also the name of its tool parser.
BY_MODEL_TYPE: Final = {
    "deepseek_v32": (_START + _V32_TURNS).translate(_SIGNS),
    "deepseek_v4": (_START + _V4_TURNS).translate(_SIGNS),
}
