"""Turns a request of the Messages API into the chat request that means the same."""

import json
from collections.abc import Iterable, Iterator

from stagewise_router.api.anthropic import content_blocks as blocks
from stagewise_router.api.anthropic.anthropic_body import MessagesBody, ToolPolicy, Turn
from stagewise_router.api.body import Json, LeftOut
from stagewise_router.api.messages import UnlistedTool
from stagewise_router.api.schemas import ChatBody
from stagewise_router.api.sealed_text import unseal
from stagewise_router.text.chat.conversation import Renderer

# Claude Code starts its system prompt with such a block. It is meant for the server, and can change between turns.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_HOSTED_SEARCH = "tool_search_tool"  # The types of Anthropic's own tools for finding deferred tools start with this.
_USUAL_EFFORT = "medium"  # For a request that turns reasoning on, and gives no effort.


def as_chat(body: MessagesBody, renderer: Renderer) -> ChatBody:
    """Return the chat request for a body."""
    tools = _Toolbox(body.tools)
    system = [_text(block.text) for block in body.system if not block.text.startswith(_BILLING_BLOCK)]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for turn in body.messages:
        messages += _messages_of(turn, tools)
    is_prefilled = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    if is_prefilled and not any(part.get("text") for part in messages[-1]["content"]):
        messages.pop()
        is_prefilled = False

    schema = body.output_config.format or body.output_format
    fields = {
        "messages": messages,
        "continue_final_message": is_prefilled,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": tools.for_chat(),
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema.content}} if schema else None,
        "reasoning_effort": _effort(body, renderer),
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    return ChatBody.from_fields(body.shared_fields() | fields)


def _effort(body: MessagesBody, renderer: Renderer) -> str | None:
    """Return the reasoning effort. One that is only a default is fitted to the model, so it is not reported."""
    if "thinking" not in body.model_fields_set:
        return renderer.nearest_effort("none")
    if not body.wants_reasoning:
        return "none"
    return body.output_config.effort or renderer.nearest_effort(_USUAL_EFFORT) or _USUAL_EFFORT


def _tool_choice(policy: ToolPolicy) -> Json | str:
    if policy.type == "tool":
        return {"function": {"name": policy.name}}
    return "required" if policy.type == "any" else policy.type


class _Toolbox:
    """The tools of a request. One that comes in partway is described in place, so the prompt's start never changes."""

    def __init__(self, offered: list[blocks.AnyTool]) -> None:
        self._known = {tool.name: tool for tool in offered if isinstance(tool, blocks.ClientTool)}
        # Without the hosted search, which is left out, the model could never find a deferred tool.
        lists_all = any(isinstance(tool, LeftOut) and tool.type.startswith(_HOSTED_SEARCH) for tool in offered)
        self._listed = {name: tool for name, tool in self._known.items() if lists_all or not tool.defer_loading}
        self._described: dict[str, blocks.ClientTool] = {}

    def introduce(self, name: str, definition: blocks.AnyTool | None = None) -> str:
        """Let the model call a tool from here on, and return the text that tells it so."""
        tool = definition if isinstance(definition, blocks.ClientTool) else self._known.get(name)
        if tool is None:
            return f"The tool {name} is not available."
        if tool is self._described.get(tool.name, self._listed.get(tool.name)):
            return f"The tool {tool.name} is available."
        self._described[tool.name] = tool
        return f"You may now call this tool too: {json.dumps(tool.as_function(), ensure_ascii=False)}"

    def for_chat(self) -> list[Json | UnlistedTool]:
        """Return the tools that the model has heard of, as a chat request's `tools`."""
        listed = [{"function": tool.as_function()} for tool in self._listed.values()]
        later = [tool for name, tool in self._described.items() if name not in self._listed]
        return [*listed, *(UnlistedTool.from_fields({"function": tool.as_function()}) for tool in later)]


def _messages_of(turn: Turn, tools: _Toolbox) -> Iterator[Json]:
    """Yield a chat message for each tool result in a turn, and one for all the rest."""
    results = [block for block in turn.content if isinstance(block, blocks.ToolResultBlock)]
    for result in results:
        heading = [_text("Error:")] if result.is_error else []
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": heading + _parts(result.content, tools)}

    message: Json = {"role": turn.role, "content": _parts(turn.content, tools)}
    if turn.role == "assistant":
        thoughts = [block for block in turn.content if isinstance(block, blocks.ThinkingBlock)]
        calls = [block for block in turn.content if isinstance(block, blocks.ToolUseBlock)]
        message["reasoning"] = "\n".join(block.thinking or unseal(block.signature) for block in thoughts)
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls
        ]
    if message["content"] or not results:
        yield message


def _parts(content: Iterable[blocks.AnyBlock], tools: _Toolbox) -> list[Json]:
    """Return the chat parts for those blocks that the model reads as text or sees as images."""
    parts = []
    for block in content:
        match block:
            case blocks.TextBlock():
                parts.append(_text(block.text))
            case blocks.ImageBlock(source=source):
                url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case blocks.DocumentBlock(source=document):
                texts = block.title, block.context, document.data, *(each.text for each in document.content)
                parts += map(_text, filter(None, texts))
            case blocks.SearchResultBlock():
                texts = block.title, block.source, *(each.text for each in block.content)
                parts += map(_text, filter(None, texts))
            case blocks.ToolReferenceBlock():
                parts.append(_text(tools.introduce(block.tool_name)))
            case blocks.ToolChangeBlock(type="tool_addition"):
                parts.append(_text(tools.introduce(block.tool.name, block.tool.definition)))
            case blocks.ToolChangeBlock():
                parts.append(_text(f"The tool {block.tool.name} is no longer available."))
    return parts


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
