"""Clients that send the same requests over and over, for tests that change the ring under them."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support import scripted
from support.processes import wait_for
from support.streams import BODIES, Stream

TOOL_SCRIPTS = {"weather?": f"Wait.{scripted.call('weather', city='Zürich')}"}
# The unseeded stream has no text to compare, so only its length is.
_SHORT = [body | {"max_tokens": 40} for body in BODIES[:3]]
_UNSEEDED = {name: value for name, value in _SHORT[1].items() if name != "seed"}


def completion_clients(server):
    """Return two greedy clients, a seeded one and an unseeded one. Each gives a result that must never change."""

    def unseeded():
        _, tokens = Stream(server, _UNSEEDED).read()
        return len(tokens)

    return [*(lambda body=body: Stream(server, body).read() for body in _SHORT), unseeded]


def tool_call_clients(server):
    """Return a client for each API, to which a model with `TOOL_SCRIPTS` streams reasoning, text and a call."""
    messages, schema = [{"role": "user", "content": "weather?"}], {"type": "object"}
    function = {"name": "weather", "parameters": schema}
    bodies = {
        "chat/completions": {"messages": messages, "tools": [{"type": "function", "function": function}]},
        "responses": {"input": messages, "tools": [{"type": "function"} | function]},
        "messages": {"messages": messages, "tools": [{"name": "weather", "input_schema": schema}], "max_tokens": 200},
    }

    def read(route):
        """Return the kinds of a stream's events in order, and all the text that they carry, by field."""
        response = server.http.post(f"/v1/{route}", json=bodies[route] | {"stream": True, "temperature": 0})
        assert response.status_code == 200, response.text
        texts = {}
        fields = "reasoning|content|text|delta|name|arguments|partial_json|finish_reason|stop_reason|status|message"
        for field, text in re.findall(rf'"({fields})": ?("(?:[^"\\]|\\.)*")', response.text):
            texts[field] = texts.get(field, "") + json.loads(text)
        return list(dict.fromkeys(re.findall(r"event: (?!ping)(.*)", response.text))), texts

    return [lambda route=route: read(route) for route in bodies]


class TrafficLoop:
    """Runs each client again and again during a block. Every result must equal that of an undisturbed run."""

    def __init__(self, server, clients):
        self._server, self._clients = server, clients
        self._stopping = threading.Event()
        self._spans = []  # When each request began and ended.

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self._clients))
        self.expected = list(self._pool.map(lambda client: client(), self._clients))
        self._loops = [
            self._pool.submit(self._repeat, *each) for each in zip(self._clients, self.expected, strict=True)
        ]
        wait_for(self._is_busy)
        return self

    def __exit__(self, error, *_):
        self._stopping.set()
        self._pool.shutdown(wait=not error)
        if not error:
            for loop in self._loops:
                loop.result()

    def open_at(self, moment):
        """Count the finished requests that were open at a moment, given by `time.time`."""
        return sum(began < moment < ended for began, ended in self._spans)

    def _is_busy(self):
        status = self._server.status()
        if "routers" in status:
            return any(each["own_requests"] for each in status["routers"])
        return status["requests"]["running"]

    def _repeat(self, client, expected):
        while not self._stopping.is_set():
            began = time.time()
            assert client() == expected
            self._spans.append((began, time.time()))
