"""Chooses a model's renderer and chat format, from its chat template and the flags that name parsers as vLLM does."""

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError
from stagewise_router.settings import RouterSettings
from stagewise_router.text import template_files
from stagewise_router.text.chat import deepseek_templates, json_calls, kimi, reasoning_tags, tool_parsers, xml_calls
from stagewise_router.text.chat.chat_format import ChatFormat
from stagewise_router.text.chat.conversation import Renderer
from stagewise_router.text.chat.harmony import CHANNEL, HarmonyFormat
from stagewise_router.text.chat.harmony_prompt import HarmonyRenderer
from stagewise_router.text.chat.jinja_template import TemplateRenderer, check_template
from stagewise_router.text.chat.kimi_prompt import KimiRenderer
from stagewise_router.text.chat.reasoning_tags import ReasoningTags
from stagewise_router.text.chat.tagged import TaggedFormat
from stagewise_router.text.chat.tool_parsers import ToolParser
from stagewise_router.text.template_files import TemplateText
from stagewise_router.text.tokenizer import Tokenizer

# gpt-oss and Kimi K3 each have one chat format for calls and reasoning, so their parsers come only in these pairs.
_REASONING_PARSER_OF = {"openai": "openai_gptoss", "kimi_k3": "kimi_k3"}
_TOOL_PARSER_OF = {reasoning: tool for tool, reasoning in _REASONING_PARSER_OF.items()}
# The markers that are enough to tell a family by.
_TOOL_PARSER_OF_MARKER = {
    json_calls.KIMI_K2_CALLS: "kimi_k2",
    json_calls.MISTRAL_CALLS: "mistral",
    xml_calls.MINIMAX_TAGS.block_start: "minimax_m2",
    json_calls.GRANITE_CALLS: "granite",
}
# Functionary's models keep the headers of Llama 3, but begin a call with one of these, which no parser reads.
_FUNCTIONARY_MARKERS = "<function=", ">>>"
_APRIEL_MARKER = "<tool_calls>"  # No parser reads this either. Its template speaks of Hermes's tag, but shows this one.


def choose_renderer(settings: RouterSettings, tokenizer: Tokenizer) -> Renderer:
    """Return the renderer for the model's prompts."""
    templates = _templates(settings, tokenizer)
    if _is_kimi_without_template(templates, tokenizer):
        return KimiRenderer(tokenizer)
    for template in templates.values():
        check_template(template)
    chat_format = choose_chat_format(settings, tokenizer)
    renderer = HarmonyRenderer if isinstance(chat_format, HarmonyFormat) else TemplateRenderer
    return renderer(tokenizer, {name: template.text for name, template in templates.items()}, chat_format)


def choose_chat_format(settings: RouterSettings, tokenizer: Tokenizer) -> ChatFormat:
    """Return the chat format of the model's replies."""
    templates = _templates(settings, tokenizer)
    source = "".join(template.text for template in templates.values())
    detected = "kimi_k3" if _is_kimi_without_template(templates, tokenizer) else _detect_tool_parser(source)
    tool_parser = _tool_parser_name(settings, detected)
    reasoning_parser = _reasoning_parser_name(settings, tool_parser, detected, source)
    _check_pair(tool_parser, reasoning_parser)
    if tool_parser == "kimi_k3":
        return kimi.KimiFormat()
    if tool_parser == "openai":
        return HarmonyFormat()
    return TaggedFormat(
        _tool_parser(tool_parser, source, tokenizer),
        has_reasoning=reasoning_parser != "none",
        tags=_reasoning_tags(reasoning_parser, source),
    )


def _templates(settings: RouterSettings, tokenizer: Tokenizer) -> dict[str, TemplateText]:
    """Return the templates that requests can use, by their names."""
    if settings.chat_template is None:
        templates = template_files.from_folder(tokenizer.source) or _built_in_templates(tokenizer)
    else:
        templates = template_files.from_flag(settings.chat_template)
    return {name: template for name, template in templates.items() if name in ("default", "tool_use")}


def _built_in_templates(tokenizer: Tokenizer) -> dict[str, TemplateText]:
    """Return our own template for DeepSeek-V3.2 or V4, if the model is one of those."""
    if xml_calls.DSML not in tokenizer.added:
        return {}
    source = deepseek_templates.BY_MODEL_TYPE.get(str(files.read_config(tokenizer.source).get("model_type")))
    return {"default": TemplateText(source, "Stagewise")} if source else {}


def _is_kimi_without_template(templates: dict[str, TemplateText], tokenizer: Tokenizer) -> bool:
    """Recognize Kimi K3 by its special tokens, since it is published without a chat template."""
    return not templates and all(marker in tokenizer.added for marker in kimi.MARKERS)


def _detect_tool_parser(template: str) -> str:
    """Return the name of the tool parser whose markers are in a template, or "none"."""
    if CHANNEL in template:
        return "openai"
    if all(marker in template for marker in kimi.MARKERS):
        return "kimi_k3"
    for name, built_in in deepseek_templates.BY_MODEL_TYPE.items():
        if template == built_in:
            return name
    if xml_calls.DSML in template:
        return "deepseek_v32" if "function_calls>" in template else "deepseek_v4"
    if json_calls.DEEPSEEK_CALLS in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    for marker, name in _TOOL_PARSER_OF_MARKER.items():
        if marker in template:
            return name
    if json_calls.HERMES_CALL in template:  # Some models put more tags between Hermes's, in place of JSON.
        if xml_calls.GLM47_TAGS.key_start in template:
            return "glm47" if "</arg_key><arg_value>" in template else "glm45"
        if xml_calls.QWEN_TAGS.call_start in template:
            return "qwen3_coder"
        return "none" if _APRIEL_MARKER in template else "hermes"
    if "tools" in template and "<|header_start|>" in template:
        return "llama4_pythonic"
    is_functionary = any(marker in template for marker in _FUNCTIONARY_MARKERS)
    if "tools" in template and "<|start_header_id|>" in template and not is_functionary:
        return "llama3_json"
    return "none"


def _tool_parser_name(settings: RouterSettings, detected: str) -> str:
    """Return the tool parser that the flags name or imply, or else the one detected in the template."""
    if settings.tool_call_parser:
        return settings.tool_call_parser
    if settings.reasoning_parser and settings.reasoning_parser in _TOOL_PARSER_OF:
        return _TOOL_PARSER_OF[settings.reasoning_parser]
    return detected


def _reasoning_parser_name(settings: RouterSettings, tool_parser: str, detected: str, template: str) -> str:
    """Return the reasoning parser that the flag names, or else the one that the tool parser or the template implies."""
    if settings.reasoning_parser:
        return settings.reasoning_parser
    for name in tool_parser, detected:
        if name in _REASONING_PARSER_OF:
            return _REASONING_PARSER_OF[name]
    if reasoning_tags.MISTRAL_THINK_TAGS.ends[0] in template:
        return "mistral"
    if reasoning_tags.GRANITE_32_PHRASES.ends[0] in template:
        return "granite"
    if reasoning_tags.THINK_TAGS.ends[0] in template:
        return detected if detected in ("glm45", "granite") else "deepseek_r1"
    return "none"


def _tool_parser(name: str, template: str, tokenizer: Tokenizer) -> ToolParser | None:
    """Return the tool parser of a name. Mistral's reads both of its syntaxes, but a grammar must force the model's."""
    has_new_syntax = json_calls.MISTRAL_ARGUMENTS in template or json_calls.MISTRAL_ARGUMENTS in tokenizer.added
    if name == "mistral" and not has_new_syntax:
        return tool_parsers.MISTRAL_LIST
    return tool_parsers.BY_NAME.get(name)


def _reasoning_tags(name: str, template: str) -> ReasoningTags:
    """Return the tags that a reasoning parser looks for. Most of the names mean the same ones."""
    if name == "mistral":
        return reasoning_tags.MISTRAL_THINK_TAGS
    if name == "granite":
        has_think_tags = reasoning_tags.THINK_TAGS.ends[0] in template
        return reasoning_tags.GRANITE_33_TAGS if has_think_tags else reasoning_tags.GRANITE_32_PHRASES
    return reasoning_tags.GLM_THINK_TAGS if name == "glm45" else reasoning_tags.THINK_TAGS


def _check_pair(tool_parser: str, reasoning_parser: str) -> None:
    """Refuse a parser of gpt-oss or Kimi K3 that comes without its partner."""
    needs_partner = tool_parser in _REASONING_PARSER_OF or reasoning_parser in _TOOL_PARSER_OF
    if needs_partner and _REASONING_PARSER_OF.get(tool_parser) != reasoning_parser:
        raise StagewiseError(
            f"--tool-call-parser {tool_parser} does not go with --reasoning-parser {reasoning_parser}. The parsers of "
            "gpt-oss (openai with openai_gptoss) and of Kimi K3 (kimi_k3 with kimi_k3) work only as a pair. "
            "Set the two flags to one of these pairs, or set both to other parsers."
        )
