"""The chat format of most families: perhaps reasoning between think tags, and then text with tool calls in it."""

from stagewise_router.text.chat.chat_format import AllowedReply, ChatFormat, ReplyStart
from stagewise_router.text.chat.cursor import Parsing
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.chat.tool_parsers import LLAMA3, ToolParser
from stagewise_router.text.lark_builder import LarkBuilder

THINK = "<think>"
THINK_END = "</think>"


class TaggedFormat(ChatFormat):
    """Combines any tool parser with the reasoning parser for think tags. A model may lack either."""

    def __init__(self, tool_parser: ToolParser | None, has_reasoning: bool, prompt_lists_tools: bool = True) -> None:
        self.supports_auto_tools = tool_parser is not None and prompt_lists_tools
        self._has_reasoning = has_reasoning
        self._tool_parser = tool_parser or LLAMA3  # A grammar can force any model to write Llama 3's plain JSON.
        self.markers = (self._tool_parser.start_marker, *self._tool_parser.other_markers)
        if has_reasoning:
            self.markers += (THINK, THINK_END)

    def start_after_prompt(self, prompt_tail: str) -> ReplyStart:
        """Look for a think tag at the end of the prompt, where a template opens the reasoning or skips it."""
        prompt_tail = prompt_tail.rstrip()
        if not self._has_reasoning or prompt_tail.endswith(THINK_END):
            return "answer"
        return "reasoning" if prompt_tail.endswith(THINK) else "undecided"

    def start_after_message(self, content: str) -> ReplyStart:
        """Go on with the reasoning if the message leaves a think tag open."""
        is_open = content.rfind(THINK) > content.rfind(THINK_END)
        return "reasoning" if self._has_reasoning and is_open else "answer"

    def parse(self, state: ParseState, start: ReplyStart) -> Parsing[None]:
        """Run the reasoning parser, and then the tool parser if the request has tools."""
        if start != "answer":
            yield from _parse_reasoning(state, start)
        if state.tools:
            yield from self._tool_parser.parse(state)
        else:
            yield from state.cursor.stream_until(sink=state.add_content)

    def grammar(self, lark: LarkBuilder, start: ReplyStart, allowed: AllowedReply) -> str:
        """Return the Lark expression for a whole reply. Its free text cannot be mistaken for a call."""
        if self._tool_parser.opening_brackets:
            text = lark.text_not_opening_with(self._tool_parser.opening_brackets)
        else:
            text = lark.text_without(self._tool_parser.start_marker)
        options = self._call_options(lark, allowed, text) if allowed.tools else []
        if allowed.may_answer:
            options.append(allowed.answer_rule or text)
        if start == "answer":
            return lark.any_of(options)
        reasoning = f'{lark.text_through(THINK_END)} "\\n\\n"?'
        if start == "undecided":
            reasoning = f"({lark.literal(THINK)} {reasoning})?"
        return f"{reasoning} {lark.any_of(options)}"

    def _call_options(self, lark: LarkBuilder, allowed: AllowedReply, text: str) -> list[str]:
        """Return one Lark expression for each way to enclose the calls. `text` is the expression for free text."""
        syntax = self._tool_parser
        call_of_each_tool = []
        for tool in allowed.tools:
            head = lark.literal(syntax.before_arguments.replace("NAME", tool.name))
            call_of_each_tool.append(f"{head} {tool.arguments} {lark.literal(syntax.after_arguments)}")
        call = lark.any_of(call_of_each_tool)
        calls = f"{call} ({lark.literal(syntax.between_calls)} {call})*" if allowed.parallel_calls else call

        options = []
        for before, after in syntax.enclosures:
            option = f"{lark.literal(before)} {calls} {lark.literal(after)}"
            # Free text may come first only if a special token shows where it ends and the calls begin.
            opens_with_marker = (before + syntax.before_arguments).startswith(syntax.start_marker)
            if allowed.free_text and opens_with_marker and lark.is_special_token(syntax.start_marker):
                option = f"{text}? {option}"
            options.append(option)
        return options


def _parse_reasoning(state: ParseState, start: ReplyStart) -> Parsing[None]:
    """Read the reasoning at the start of a reply, if there is any."""
    cursor = state.cursor
    spaces = yield from cursor.read_spaces()
    has_tag = yield from cursor.accept(THINK)
    if has_tag or start == "reasoning":
        marker = yield from cursor.stream_until(THINK_END, sink=state.add_reasoning)
        cursor.take(len(marker))
        state.end_reasoning()
    else:
        state.add_content(spaces)
