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
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from delay import delayed

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PLAIN = "--speculative-tokens", 0  # Random prompts make a model repeat itself, which drafts would profit from.
Prompts = Sequence[Sequence[int]]


class Size(NamedTuple):
    """The size of a workload."""

    streams: int
    prompt: int
    output: int


SINGLE, BATCH, PREFILL = Size(1, 128, 128), Size(16, 128, 64), Size(1, 1024, 1)
LONG = Size(1, 8000, 64)
COMMON_VOCABULARY = 20000  # Every model that is timed has at least these tokens.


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

    def single(self, engine: Engine, prompt: int = SINGLE.prompt, output: int = SINGLE.output) -> float:
        timing = engine.generate(self.prompts(1, prompt), output)
        return (output - 1) / (timing.last - timing.first)

    def batch(
        self, engine: Engine, streams: int = BATCH.streams, prompt: int = BATCH.prompt, output: int = BATCH.output
    ) -> float:
        return streams * output / engine.generate(self.prompts(streams, prompt), output).last

    def decode(self, engine: Engine, streams: int, context: int, output: int) -> float:
        """Decoding alone. The prompts are cached beforehand, so that all streams start together."""
        prompts = self.prompts(streams, context)
        engine.generate(prompts, 1)
        timing = engine.generate(prompts, output)
        return streams * (output - 1) / (timing.last - timing.first)

    def prefill(self, engine: Engine, prompt: int = PREFILL.prompt) -> float:
        return prompt / engine.generate(self.prompts(1, prompt), 1).first

    def figures(self, workload: str, engine: Engine) -> dict[str, float]:
        """Run a workload by its name, and return its figures by theirs. Only `long` has two."""
        if workload != "long":
            return {workload: getattr(self, workload)(engine)}
        timing = engine.generate(self.prompts(1, LONG.prompt), LONG.output)
        decode = (LONG.output - 1) / (timing.last - timing.first)
        return {"long prefill": LONG.prompt / timing.first, "long decode": decode}


class CompletionsClient:
    """A bare HTTP/1.0 client: it shares its cores with the server, so it must cost next to nothing.

    It drives Stagewise, or any peer with the same API.
    """

    def __init__(self, port: int, host: str = "127.0.0.1") -> None:
        self.port, self.host, self.temperature = port, host, 0

    def generate(self, prompts: Prompts, output: int) -> Timing:
        async def all_streams() -> list[list[float]]:
            return await asyncio.gather(*(self.stream(prompt, output) for prompt in prompts))

        start = time.perf_counter()
        streams = asyncio.run(all_streams())
        return Timing(max(each[0] for each in streams) - start, max(each[-1] for each in streams) - start)

    async def stream(self, prompt: Sequence[int], output: int, times: list[float] | None = None) -> list[float]:
        """When each chunk came. `times` is filled as they do."""
        options = {"max_tokens": output, "temperature": self.temperature, "seed": 0, "ignore_eos": True}
        body = json.dumps({"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}} | options)
        times, tail = [] if times is None else times, b""
        reader, writer = await asyncio.open_connection(self.host, self.port)
        with closing(writer):
            headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}"
            writer.write(f"POST /v1/completions HTTP/1.0\r\n{headers}\r\n\r\n{body}".encode())
            while data := await reader.read(1 << 16):
                times += [time.perf_counter()] * data.count(b'"finish_reason"')
                tail = (tail + data)[-400:]
        if not re.search(rb'"completion_tokens": ?%d\b' % output, tail):
            raise RuntimeError(f"The stream did not do the work asked of it: {tail!r}")
        return times


class Command(ExitStack):
    """A `stagewise` process, which ends with the block."""

    def __init__(self, *arguments: object) -> None:
        super().__init__()
        self._log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 (closed with the block)
        command = [sys.executable, "-P", "-m", "stagewise", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        self.callback(self.process.wait)
        self.callback(self.process.kill)

    def said(self, pattern: str) -> str:
        while not (match := re.search(pattern, said := Path(self._log.name).read_text())):
            if self.process.poll() is not None:
                raise RuntimeError(f"It did not start:\n{said}")
            time.sleep(0.05)
        return match[1]

    def listens_on(self) -> str:
        return self.said(r"listening on (\S+)\n")

    def serves_on(self) -> int:
        return int(self.said(r"Serving .* at http://.*:(\d+)/v1"))


@contextmanager
def serve(*arguments: object) -> Iterator[CompletionsClient]:
    with Command("serve", "--port", 0, *arguments) as command:
        port = command.serves_on()
        stages = psutil.Process(command.process.pid).children()
        yield CompletionsClient(port)
    psutil.wait_procs(stages, timeout=10)  # They hold the device until they are gone.


@contextmanager
def stages_of(count: int, *flags: object, delay: float = 0) -> Iterator[str]:
    """The router's --stage. Every link into or out of a stage has the delay."""
    with ExitStack() as stack:
        arguments = "stage", "--listen", "127.0.0.1:0", "--device", "cpu", *flags
        stages = [stack.enter_context(Command(*arguments)) for _ in range(count)]
        ports = [int(stage.listens_on().rpartition(":")[2]) for stage in stages]
        yield ",".join(f"127.0.0.1:{stack.enter_context(delayed(port, delay)) if delay else port}" for port in ports)


@contextmanager
def route(stages: str, *arguments: object) -> Iterator[CompletionsClient]:
    with Command("router", "--stage", stages, "--port", 0, *arguments) as command:
        yield CompletionsClient(command.serves_on())


@contextmanager
def ring_of(count: int, *arguments: object, threads: int | None, delay: float = 0) -> Iterator[CompletionsClient]:
    """Stages with no number of `threads` take every core, and so take turns."""
    flags = ("--threads", threads) if threads else ()
    with stages_of(count, *flags, delay=delay) as stages, route(stages, *arguments) as engine:
        yield engine
