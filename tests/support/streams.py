"""Concurrent greedy and seeded streams, for tests that break something under them."""

import json
from concurrent.futures import ThreadPoolExecutor

from support.processes import wait_for
from support.reference import random_prompt

BODIES = [
    {"prompt": random_prompt(40) + random_prompt(3 + 11 * i), "temperature": 0.9 * (i % 2), "seed": i}
    | {"max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 0, "return_tokens_as_token_ids": True}
    for i in range(4)
]


class Stream:
    def __init__(self, server, body):
        self._server, self._body = server, body
        self.text, self.tokens, self.comments, self.error = "", [], 0, None

    def read(self):
        with self._server.http.stream("POST", "/v1/completions", json=self._body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                self.comments += line.startswith(":")
                if line == "data: [DONE]":
                    return self.error or (self.text, self.tokens)
                if line.startswith("data: "):
                    event = json.loads(line[6:])
                    self.error = event.get("error")
                    for choice in event.get("choices", ()):
                        self.text += choice["text"]
                        self.tokens += choice["logprobs"]["tokens"]
        raise AssertionError("the stream was cut")


class Streams:
    def __init__(self, server, bodies=BODIES, **changes):
        self.each, pool = [Stream(server, body | changes) for body in bodies], ThreadPoolExecutor(len(bodies))
        self._reading = [pool.submit(stream.read) for stream in self.each]
        pool.shutdown(wait=False)

    def underway(self):
        wait_for(lambda: all(stream.tokens for stream in self.each))
        return self

    def unfinished(self):
        return sum(not reading.done() for reading in self._reading)

    def results(self):
        return [reading.result(120) for reading in self._reading]
