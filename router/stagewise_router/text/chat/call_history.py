"""Rearranges the past tool calls of a conversation, and their results."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_Json = dict[str, Any]
INSTRUCTION_ROLES = "system", "developer"


class CallFinder:
    """Finds the call that a result answers, while a conversation is read from its start.

    Some clients give no ids, or the same one to several calls of a message. Those calls are answered in their order.
    """

    def __init__(self) -> None:
        self._calls: dict[str, deque[_Json]] = {}  # By id. The last of each stays, for any further results.

    def add(self, ids: Iterable[str], calls: Iterable[_Json]) -> None:
        """Note the calls of one message, under the ids that their results will give."""
        by_id: dict[str, deque[_Json]] = defaultdict(deque)
        for call_id, call in zip(ids, calls, strict=True):
            by_id[call_id].append(call)
        self._calls |= by_id

    def answered_by(self, result: _Json) -> _Json | None:
        """Return the call that the next result answers, or None if no call has its id."""
        calls = self._calls.get(answered_id(result))
        if not calls:
            return None
        return calls.popleft() if len(calls) > 1 else calls[0]


def answered_id(result: _Json) -> str:
    """Return the id of the call that a result answers. It is empty if the client gave none."""
    return str(result.get("tool_call_id", ""))


def with_arguments(message: _Json, change: Callable[[Any], Any]) -> _Json:
    """Return a message in which `change` has replaced the arguments of each call."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        calls.append(call | {"function": function | {"arguments": change(function["arguments"])}})
    return message | {"tool_calls": calls}


def with_arguments_as_text(message: _Json) -> _Json:
    """Return a message with the arguments of its calls serialized as JSON."""
    return with_arguments(message, lambda each: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False))


def with_result_names(messages: list[_Json]) -> list[_Json]:
    """Give each result that lacks a `name` that of the tool whose call it answers."""
    finder = CallFinder()
    named = []
    for message in messages:
        calls = message.get("tool_calls", ())
        finder.add((call["id"] for call in calls), calls)
        if message["role"] == "tool":
            call = finder.answered_by(message)
            message = {"name": call["function"]["name"] if call else ""} | message
        named.append(message)
    return named


def with_results_in_order(messages: list[_Json]) -> list[_Json]:
    """Put results in the order of their calls, if each gives a call's id."""
    ordered = []
    for message, results, instructions in _rounds(messages):
        places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
        if all(answered_id(result) in places for result in results):
            results = sorted(results, key=lambda result: places[answered_id(result)])
        ordered += [message, *results, *instructions]
    return ordered


def with_one_call_each(messages: list[_Json]) -> list[_Json]:
    """Give each call a message of its own, just before its result. The first keeps the text and the reasoning."""
    rearranged = []
    for message, results, instructions in _rounds(messages):
        rearranged += _pair_calls_with_results(message, results) if message.get("tool_calls") else [message]
        rearranged += instructions
    return rearranged


def _rounds(messages: list[_Json]) -> Iterator[tuple[_Json, list[_Json], list[_Json]]]:
    """Yield each message, with the results that follow it if it has calls, and any instructions among those."""
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        following = []
        while message.get("tool_calls") and remaining and remaining[0]["role"] in ("tool", *INSTRUCTION_ROLES):
            following.append(remaining.popleft())
        results = [each for each in following if each["role"] == "tool"]
        yield message, results, [each for each in following if each["role"] != "tool"]


def _pair_calls_with_results(message: _Json, results: list[_Json]) -> list[_Json]:
    """Put each of a message's calls just before its result. Calls that have no result come last."""
    unanswered = dict(enumerate(message["tool_calls"]))
    places = {call["id"]: place for place, call in reversed(unanswered.items())}
    paired = []
    for result in results:
        if unanswered:  # A result answers the call whose id it gives, or else the first one that is left.
            place = places.pop(answered_id(result), -1)
            paired.append(_call_message(unanswered.pop(place if place in unanswered else next(iter(unanswered)))))
        paired.append(result)
    paired += [_call_message(call) for call in unanswered.values()]
    paired[0] = message | {"tool_calls": paired[0]["tool_calls"]}
    return paired


def _call_message(call: _Json) -> _Json:
    return {"role": "assistant", "content": "", "tool_calls": [call]}
