"""The standard workloads, and Stagewise as an engine that runs them over HTTP."""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

Prompts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Timing:
    """Seconds from the start until every stream has its first token, and its last."""

    first: float
    last: float


class Engine(Protocol):
    def generate(self, prompts: Prompts, output: int) -> Timing:
        """Greedy, ignoring end-of-sequence."""


class Workloads:
    """Each figure is in tokens per second. Every call draws new prompts, so no prefix cache can help."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab
        self._random = random.Random(0)

    def prompts(self, streams: int, length: int) -> Prompts:
        return [self._random.choices(range(self._vocab // 100, self._vocab), k=length) for _ in range(streams)]

    def single(self, engine: Engine, prompt: int = 128, output: int = 128) -> float:
        timing = engine.generate(self.prompts(1, prompt), output)
        return (output - 1) / (timing.last - timing.first)

    def batch(self, engine: Engine, streams: int = 16, prompt: int = 128, output: int = 64) -> float:
        return streams * output / engine.generate(self.prompts(streams, prompt), output).last

    def decode(self, engine: Engine, streams: int, context: int, output: int) -> float:
        """Decoding alone. The prompts are cached beforehand, so that all streams start together."""
        prompts = self.prompts(streams, context)
        engine.generate(prompts, 1)
        timing = engine.generate(prompts, output)
        return streams * (output - 1) / (timing.last - timing.first)

    def prefill(self, engine: Engine, prompt: int = 1024) -> float:
        return prompt / engine.generate(self.prompts(1, prompt), 1).first


class Stagewise:
    """A bare HTTP/1.0 client: it shares its cores with the server, so it must cost next to nothing."""

    def __init__(self, port: int) -> None:
        self.port = port

    def generate(self, prompts: Prompts, output: int) -> Timing:
        async def all_streams() -> list[tuple[float, float]]:
            return await asyncio.gather(*(self._stream(prompt, output) for prompt in prompts))

        start = time.perf_counter()
        firsts, lasts = zip(*asyncio.run(all_streams()), strict=True)
        return Timing(max(firsts) - start, max(lasts) - start)

    async def _stream(self, prompt: Sequence[int], output: int) -> tuple[float, float]:
        options = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"prompt": prompt, "max_tokens": output} | options)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await reader.readuntil(b"data: ")
        first = time.perf_counter()
        rest = await reader.read()
        last = time.perf_counter()
        writer.close()
        if f'"completion_tokens":{output},'.encode() not in rest:
            raise RuntimeError(f"The stream did not do the work asked of it: {rest[-400:]!r}")
        return first, last


@contextmanager
def serve(*arguments: object) -> Iterator[Stagewise]:
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-P", "-m", "stagewise", "serve", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stderr=log)
        try:
            while not (match := re.search(r"Serving .* at http://.*:(\d+)/v1", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{said}")
                time.sleep(0.1)
            yield Stagewise(int(match[1]))
        finally:
            process.terminate()
            process.wait()
