"""What the scripted model says in these tests, and checks that they share."""

import json
import re

from support.scripted import call

KEY, OTHER_KEY = "first-key", "second-key"
CITY = "Zürich"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PATCH = '*** Begin\n+"a"\\b\n*** End'
SCRIPTS = {
    "19 degrees": "It is warm.",
    "weather?": f"Wait.{call('weather', city=CITY)}",
    "both?": call("weather", city="A") + call("weather", city="B"),
    "patch?": call("patch", input=PATCH),
    "grouped?": call("maps__weather", city=CITY),
    "broken?": '<tool_call>{"name": "weather", "arguments": {"city": oops}}</tool_call>',
    "surrogate?": '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>',
    "json?": json.dumps({"city": "Oslo"}),
    "nothing?": "",
    "hello": "Good day, 狐.",
}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": SCHEMA}}
PAGE = 16


def chat_call(name, **arguments):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def named_events(text):
    """Return the events of a stream, and check that each has its type as its name."""
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == text
    events = [json.loads(data) for _, data in found]
    assert [event["type"] for event in events] == [name for name, _ in found]
    return events


def assert_same_prompt(server, prompt_tokens, messages, **options):
    """Check that the latest request had the prompt of this chat request, which then finds all of it in the cache.

    The last page cannot be cached, but holds only the padding of the script.
    """
    body = {"messages": messages, "max_tokens": 1} | options
    usage = server.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert usage["prompt_tokens"] == prompt_tokens
    assert usage["prompt_tokens_details"]["cached_tokens"] == (prompt_tokens - 1) // PAGE * PAGE
