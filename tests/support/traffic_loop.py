"""Clients that send the same requests over and over, for tests that change the ring under them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support.processes import wait_for
from support.streams import BODIES, Stream

# The unseeded stream has no text to compare, so only its length is.
_SHORT = [body | {"max_tokens": 40} for body in BODIES[:3]]
_UNSEEDED = {name: value for name, value in _SHORT[1].items() if name != "seed"}


def completion_clients(server):
    """Return two greedy clients, a seeded one and an unseeded one. Each gives a result that must never change."""

    def unseeded():
        _, tokens = Stream(server, _UNSEEDED).read()
        return len(tokens)

    return [*(lambda body=body: Stream(server, body).read() for body in _SHORT), unseeded]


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
        wait_for(lambda: self._server.status()["requests"]["running"])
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

    def _repeat(self, client, expected):
        while not self._stopping.is_set():
            began = time.time()
            assert client() == expected
            self._spans.append((began, time.time()))
