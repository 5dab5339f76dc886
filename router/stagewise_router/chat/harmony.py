"""gpt-oss's format: a run of messages, each with a channel and perhaps a recipient."""

import re
from typing import Any

from stagewise_router.chat.cursor import Malformed, Reading
from stagewise_router.chat.dialect import Calls, Dialect, Opening
from stagewise_router.chat.json_calls import json_arguments
from stagewise_router.chat.output import Output
from stagewise_router.grammar import Lark

CHANNEL, _MESSAGE, _END, _START, _CALL = "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>"
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class Harmony(Dialect):
    markers = CHANNEL, _MESSAGE, _END, _START, _CALL, "<|constrain|>"
    ends, pauses = ("<|return|>", _CALL), (_END,)

    def opening(self, prompt_tail: str) -> Opening:
        return "free"

    def read(self, output: Output, opening: Opening) -> Reading[None]:
        cursor = output.cursor

        def call(name: str) -> Reading[None]:
            output.begin_call(name.removeprefix("functions."))
            yield from json_arguments(output)
            yield from cursor.spaces()
            if (yield from cursor.peek()) not in ("", "<"):
                raise Malformed
            output.end_call()

        header = f"{CHANNEL}final"
        while opening == "answer" or (yield from cursor.peek()):
            if opening != "answer":
                parts: list[str] = []
                marker = yield from cursor.upto(_MESSAGE, sink=parts.append)
                header = "".join(parts)
                if not cursor.take(len(marker)) and CHANNEL not in header and _START not in header:
                    output.content(header)  # The model left the format altogether.
            opening, recipient = "free", _RECIPIENT.search(header)
            is_call = recipient and output.tools and recipient[1].startswith("functions.")
            if recipient and is_call:
                yield from output.attempt(call(recipient[1]))
            sink = output.reasoning if f"{CHANNEL}analysis" in header and not is_call else output.content
            cursor.take(len((yield from cursor.upto(_END, _CALL, sink=sink))))

    def grammar(self, lark: Lark, opening: Opening, answer: str | None, calls: Calls, several: bool) -> str:
        text = lark.text_without(_END)
        if opening == "answer":
            return answer or text
        options = [
            f"{lark.literal(f'{CHANNEL}commentary to=functions.{name} <|constrain|>json{_MESSAGE}')} {rule}"
            for name, rule in calls
        ]
        if answer is not None:
            options.append(f"{lark.literal(f'{CHANNEL}final{_MESSAGE}')} {answer or text}")
        reasoning = (
            f"{lark.literal(f'{CHANNEL}analysis{_MESSAGE}')} {lark.through(_END)} {lark.literal(f'{_START}assistant')}"
        )
        return f"({reasoning})? {lark.any_of(options)}"

    def for_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """Reasoning is kept across tool calls, under a name of its own, and never beside content."""
        if not message.get("tool_calls"):
            return message
        thinking = "\n".join(filter(None, (message.get("reasoning"), message["content"])))
        return message | {"content": "", "thinking": thinking}
