"""The chat format of most families: perhaps reasoning between tags, and then text with tool calls in it."""

from typing import Any

from stagewise_router.text.chat import call_ids, xml_grammar
from stagewise_router.text.chat.chat_format import AllowedReply, ChatFormat, ReplyStart, ToolRule
from stagewise_router.text.chat.cursor import Parsing
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.chat.reasoning_tags import THINK_TAGS, ReasoningTags, parse_reasoning
from stagewise_router.text.chat.tool_parsers import HERMES_LIST, KIMI_K2, ToolParser
from stagewise_router.text.lark_builder import LarkBuilder

_CALL_INDEX = " /[0-9]{1,5}/ "


class TaggedFormat(ChatFormat):
    """Combines any tool parser with any reasoning parser. A model may lack either."""

    def __init__(self, tool_parser: ToolParser | None, has_reasoning: bool, tags: ReasoningTags = THINK_TAGS) -> None:
        self.has_own_syntax = tool_parser is not None  # If not, the prompt has to teach the model one.
        self.tool_parser = tool_parser or HERMES_LIST
        self.reasoning_tags = tags if has_reasoning else None
        self.markers = (*self.tool_parser.start_markers, *self.tool_parser.other_markers)
        if has_reasoning:
            self.markers += (*tags.starts, *tags.ends)

    def start_after_prompt(self, prompt_tail: str) -> ReplyStart:
        """Look for a tag at the end of the prompt, where a template opens the reasoning or skips it."""
        tags = self.reasoning_tags
        prompt_tail = prompt_tail.rstrip()
        if not tags or prompt_tail.endswith(tags.ends):
            return "answer"
        return "reasoning" if prompt_tail.endswith(tags.starts) else "undecided"

    def start_after_message(self, content: str) -> ReplyStart:
        """Go on with the reasoning if the message leaves it open."""
        tags = self.reasoning_tags
        is_open = tags and max(map(content.rfind, tags.starts)) > max(map(content.rfind, tags.ends))
        return "reasoning" if is_open else "answer"

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give Kimi K2's calls the ids that the model itself writes, because it takes a tool's name from them."""
        return call_ids.numbered(messages) if self.tool_parser is KIMI_K2 else messages

    def parse(self, state: ParseState, start: ReplyStart) -> Parsing[None]:
        """Run the reasoning parser, and then the tool parser if the request has tools."""
        cursor = state.cursor
        syntax = self.tool_parser
        hidden: tuple[str, ...] = ()
        if self.reasoning_tags and start != "answer":
            yield from parse_reasoning(self.reasoning_tags, syntax, state, is_open=start == "reasoning")
            hidden = self.reasoning_tags.answer_tags if state.has_reasoned else ()
        call_starts: tuple[str, ...] = ()
        if state.tools:
            call_starts = syntax.start_markers
            hidden += syntax.hidden_markers
            state.add_content((yield from cursor.read_spaces()))
            if (yield from cursor.sees_any(*syntax.opening_brackets)):
                yield from state.try_calls(syntax.parse_calls(state))
        while marker := (yield from cursor.stream_until(*call_starts, *hidden, sink=state.add_content)):
            if marker in hidden:
                cursor.take(len(marker))
            if marker in call_starts:
                yield from state.try_calls(syntax.parse_calls(state))

    def grammar(self, lark: LarkBuilder, start: ReplyStart, allowed: AllowedReply) -> str:
        """Return the Lark expression for a whole reply. Its free text cannot be mistaken for a call."""
        syntax = self.tool_parser
        text = lark.text_not_opening_with(syntax.opening_brackets) if syntax.opening_brackets else lark.any_text()
        text = lark.excluding(text, *syntax.start_markers)
        options = self._call_options(lark, allowed, text) if allowed.tools else []
        if allowed.may_answer:
            options.append(allowed.answer_rule or text)
        tags = self.reasoning_tags
        if not tags or start == "answer":
            return lark.any_of(options)
        reasoning = f'{lark.text_through(tags.ends[0])} "\\n\\n"?'
        if start == "undecided":
            space = f"{lark.literal(tags.space_before)}? " if tags.space_before else ""
            reasoning = f"({space}{lark.literal(tags.starts[0])} {reasoning})?"
        return f"{reasoning} {lark.any_of(options)}"

    def _call_options(self, lark: LarkBuilder, allowed: AllowedReply, text: str) -> list[str]:
        """Return one Lark expression for each way to enclose the calls. `text` is the terminal for free text."""
        syntax = self.tool_parser
        call = lark.any_of(self._call(lark, tool) for tool in allowed.tools)
        calls = f"{call} ({lark.literal(syntax.between_calls)} {call})*" if allowed.parallel_calls else call
        options = []
        for before, after in syntax.enclosures:
            opening = lark.literal(before)
            # Free text may come first only if a marker shows where it ends and the calls begin.
            if allowed.free_text and before.startswith(syntax.start_markers):
                opening = lark.any_of([opening, lark.text_then(text, before)])
            options.append(f"{opening} {calls} {lark.literal(after)}")
        return options

    def _call(self, lark: LarkBuilder, tool: ToolRule) -> str:
        """Return the Lark expression for one call of a tool."""
        syntax = self.tool_parser
        parts = syntax.before_arguments.split("INDEX")
        head = _CALL_INDEX.join(lark.literal(part.replace("NAME", tool.name)) for part in parts)
        tags = syntax.xml_tags
        arguments = xml_grammar.arguments_rule(lark, tags, tool.schema) if tags else lark.schema(tool.schema)
        return f"{head} {arguments} {lark.literal(syntax.after_arguments)}"
