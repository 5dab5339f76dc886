"""Rearranges a conversation for templates that allow a role only in some places.

Each change depends only on the messages up to that place and the next one, so a prompt stays the start of the next
turn's prompt, and the prefix cache hits.
"""

import itertools
from typing import Any

from stagewise_router.text.chat.call_history import INSTRUCTION_ROLES

_Json = dict[str, Any]
_PARAGRAPH = "\n\n"
# What each side says where a template demands a turn that the conversation lacks.
_FILLERS = {"user": "", "assistant": "Understood."}


def split_leading_instructions(messages: list[_Json]) -> tuple[list[_Json], list[_Json]]:
    """Return the system and developer messages that open a conversation, and the rest of it."""
    leading = list(itertools.takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))
    return leading, messages[len(leading) :]


def joined(messages: list[_Json]) -> _Json:
    """Return one message with the text of all these, and the other fields of the last."""
    return messages[-1] | {"content": _PARAGRAPH.join(each["content"] for each in messages if each["content"])}


def fold_instructions(messages: list[_Json]) -> list[_Json]:
    """Move each system or developer message into the user's message or the result that is next to it.

    It becomes a user's message only if it has no such neighbour. Many templates render all that came before
    differently once the user has spoken again.
    """
    groups: list[list[_Json]] = []  # The messages that will be joined into one.
    hosts: list[_Json | None] = []  # The message of each group that is not an instruction.
    for message in messages:
        last_host = hosts[-1] if hosts else {"role": "assistant"}
        if message["role"] in INSTRUCTION_ROLES:
            if last_host and last_host["role"] == "assistant":
                groups.append([])
                hosts.append(None)
            groups[-1].append({"content": f"<system>\n{message['content']}\n</system>"})
        elif last_host is None and message["role"] != "assistant":
            groups[-1].append(message)
            hosts[-1] = message
        else:
            groups.append([message])
            hosts.append(message)
    return [
        (host or {"role": "user"}) | {"content": joined(group)["content"]}
        for group, host in zip(groups, hosts, strict=True)
    ]


def alternating(messages: list[_Json]) -> list[_Json]:
    """Make user and assistant take turns, with the user first. Calls and results do not count as turns."""
    runs: list[list[_Json]] = []  # The messages that will be joined into one.
    for message in messages:
        previous = runs[-1][-1] if runs else None
        if previous and _is_turn(previous) and previous["role"] == message["role"]:
            runs[-1].append(message)
        else:
            runs.append([message])
    arranged = []
    due = "user"
    for message in map(joined, runs):
        if _is_turn(message):
            if message["role"] != due:
                arranged.append({"role": due, "content": _FILLERS[due]})
            due = "assistant" if message["role"] == "user" else "user"
        arranged.append(message)
    return arranged


def _is_turn(message: _Json) -> bool:
    return message["role"] in _FILLERS and not message.get("tool_calls")
