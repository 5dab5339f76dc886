"""Chooses a model's renderer and dialect, from its template or by vLLM's names for them."""

from dataclasses import dataclass

from stagewise_router.chat import dialect
from stagewise_router.chat.conversation import Renderer, TemplateRenderer
from stagewise_router.chat.dialect import Dialect, Tagged
from stagewise_router.chat.harmony import CHANNEL, Harmony
from stagewise_router.chat.json_calls import CALLS, HERMES
from stagewise_router.chat.kimi import Kimi
from stagewise_router.chat.kimi_prompt import KimiRenderer
from stagewise_router.settings import RouterSettings
from stagewise_router.tokenizer import Tokenizer

_CALL_FORMATS = {
    "hermes": dialect.HERMES_CALLS,
    "llama3_json": dialect.LLAMA3,
    "llama4_json": dialect.PYTHONIC,
    "llama4_pythonic": dialect.PYTHONIC,
    "pythonic": dialect.PYTHONIC,
    "deepseek_v3": dialect.DEEPSEEK_V3,
    "deepseek_v31": dialect.DEEPSEEK_V31,
}


@dataclass(frozen=True)
class ChatFormat:
    renderer: Renderer
    dialect: Dialect


def _tool_parser(template: str) -> str:
    if CHANNEL in template:
        return "openai"
    if CALLS in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if HERMES[0] in template and "<function=" not in template:  # The second is Qwen3-Coder's XML.
        return "hermes"
    if "tools" in template and "<|header_start|>" in template:
        return "llama4_pythonic"
    return "llama3_json" if "tools" in template and "<|start_header_id|>" in template else "none"


def choose(settings: RouterSettings, tokenizer: Tokenizer) -> ChatFormat:
    templates = {"default": settings.chat_template} if settings.chat_template else tokenizer.templates
    text = "".join(templates.values())
    is_k3 = not text and set(Kimi.markers) <= tokenizer.added.keys()
    renderer = KimiRenderer(tokenizer) if is_k3 else TemplateRenderer(tokenizer, templates)
    tools = settings.tool_call_parser or ("kimi_k3" if is_k3 else _tool_parser(text))
    named = {tools, settings.reasoning_parser}
    if "kimi_k3" in named or is_k3:
        return ChatFormat(renderer, Kimi())
    if named & {"openai", "openai_gptoss"} or CHANNEL in text:
        return ChatFormat(renderer, Harmony())
    thinks = settings.reasoning_parser != "none" if settings.reasoning_parser else "</think>" in text
    return ChatFormat(renderer, Tagged(None if tools == "none" else _CALL_FORMATS[tools], thinks))
