"""What a gateway costs, and how well it keeps conversations with their caches. It needs Linux and two cores."""

import argparse
import asyncio
import http.client
import itertools
import json
import os
import random
import re
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil
import uvloop

from stagewise_router.api.relay.relay_frames import FRAMES_TYPE, JOURNAL_HEADER, FrameKind, FrameReader, frame
from tiny_server import tiny_router, tiny_stage
from workloads import PLAIN, Command, stages_of

_STREAMS = 500
_TOKENS_PER_STREAM = 300
_OFFERED_RATES = 20_000, 30_000, 40_000
_FIRST_TOKEN_SAMPLES = 1000
_REPLICAS, _CONVERSATIONS, _TURNS, _CLIENTS = 3, 120, 6, 12
_WORDS = "stage router cache token layer ring host stream prompt page step link".split()  # noqa: SIM905
_CHAT = "/v1/chat/completions"


def start_gateway(stack: ExitStack, ports: Sequence[int]) -> tuple[Command, int]:
    urls = ",".join(f"http://127.0.0.1:{port}" for port in ports)
    command = stack.enter_context(Command("gateway", "--router", urls, "--port", 0))
    return command, command.serves_on()


def chat_body(text: str, max_tokens: int) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "ignore_eos": True}


def seconds_to_first_token(connection: http.client.HTTPConnection, text: str) -> float:
    body = json.dumps(chat_body(text, 2) | {"stream": True}).encode()
    started = time.perf_counter()
    connection.request("POST", _CHAT, body)
    response = connection.getresponse()
    if not response.readline().startswith(b"data: {"):
        raise RuntimeError("The stream did not begin with a token.")
    took = time.perf_counter() - started
    response.read()
    return took


def report_first_token(router_port: int) -> None:
    """Time first tokens from a real router, with and without a gateway, in turns."""
    with ExitStack() as stack:
        ports = router_port, start_gateway(stack, [router_port])[1]
        connections = [stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port))) for port in ports]
        for name, text in ("a short prompt", "Hello"), ("a cached prompt of 40 kB", "word " * 8000):
            pairs = [[seconds_to_first_token(each, text) for each in connections] for _ in range(_FIRST_TOKEN_SAMPLES)]
            direct, through = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
            print(
                f"First token of {name}: {direct:.2f} ms direct, and {through - direct:.2f} ms more through a gateway"
            )


class RecordedRouter:
    """Stands in for routers, which could not make this many tokens. It plays back one stream of a real router's."""

    def __init__(self, router_port: int) -> None:
        with httpx.Client(base_url=f"http://127.0.0.1:{router_port}", trust_env=False) as client:
            self._report = client.get("/replica").content
            body = chat_body("Hello", 100) | {"stream": True}
            frames = FrameReader().feed(client.post(_CHAT, json=body, headers={JOURNAL_HEADER: "0"}).content)
        kinds = [kind for kind, _ in frames[:4]]
        if kinds != [FrameKind.HEAD, FrameKind.NOTE, FrameKind.BODY, FrameKind.TOKENS]:
            raise RuntimeError(f"The router's stream began with the frames {kinds}.")
        self._start = b"".join(frame(*each) for each in frames[:2])
        self._token = b"".join(frame(*each) for each in frames[2:4])
        self.streams: list[asyncio.StreamWriter] = []

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                while head := await reader.readuntil(b"\r\n\r\n"):
                    if head.startswith(b"GET"):
                        writer.write(
                            b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(self._report) + self._report
                        )
                        continue
                    await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
                    writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n")
                    writer.write(b"content-type: %s\r\n\r\n%s" % (FRAMES_TYPE.encode(), _chunk(self._start)))
                    self.streams.append(writer)
            except (asyncio.IncompleteReadError, ConnectionError):
                pass

    async def play(self, rate: int) -> None:
        """Send each stream its tokens, every token in a write of its own, at `rate` tokens a second in all."""
        token, started = _chunk(self._token), time.perf_counter()
        turns = itertools.islice(itertools.cycle(self.streams), _STREAMS * _TOKENS_PER_STREAM)
        for count, writer in enumerate(turns):
            writer.write(token)
            if count % 50 == 0:
                await asyncio.sleep(started + count / rate - time.perf_counter())
        for writer in self.streams:
            writer.write(_chunk(frame(FrameKind.END)) + _chunk(b""))
        self.streams.clear()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


class _Reader(asyncio.Protocol):
    """A client that only keeps what it gets, so that it costs next to nothing."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.data += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def report_relay(router_port: int) -> None:
    """Relay many streams through a gateway that has one core to itself."""
    loop = asyncio.get_running_loop()
    recorded = RecordedRouter(router_port)
    cores = os.sched_getaffinity(0)
    async with await asyncio.start_server(recorded.answer, "127.0.0.1", 0, backlog=_STREAMS) as server:
        with ExitStack() as stack:
            command, port = await asyncio.to_thread(start_gateway, stack, [server.sockets[0].getsockname()[1]])
            gateway = psutil.Process(command.process.pid)
            gateway.cpu_affinity([max(cores)])
            os.sched_setaffinity(0, cores - {max(cores)})
            stack.callback(os.sched_setaffinity, 0, cores)
            print("| Offered, tokens/s | Relayed, tokens/s | Share of the gateway's core |")
            for rate in _OFFERED_RATES:
                clients = [await loop.create_connection(_Reader, "127.0.0.1", port) for _ in range(_STREAMS)]
                for transport, _ in clients:
                    transport.write(b"POST %s HTTP/1.1\r\nconnection: close\r\n" % _CHAT.encode())
                    transport.write(b"host: a\r\ncontent-length: 2\r\n\r\n{}")
                while len(recorded.streams) < _STREAMS:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                started, used = time.perf_counter(), sum(gateway.cpu_times()[:2])
                await recorded.play(rate)
                for _, reader in clients:
                    await reader.closed.wait()
                took, used = time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - used
                tokens = sum(reader.data.count(b"data: {") for _, reader in clients)
                if tokens != _STREAMS * _TOKENS_PER_STREAM:
                    raise RuntimeError(f"{tokens} tokens arrived, of {_STREAMS * _TOKENS_PER_STREAM}.")
                print(f"| {rate:,} | {tokens / took:,.0f} | {used / took:.0%} |")


def hit_rate(ports: Sequence[int], seed: int, system_words: int) -> float:
    """Hold many chats at once, each turn at a random one of these ports, and return the share of cached tokens."""
    system = " ".join(random.Random(seed).choices(_WORDS, k=system_words))

    def converse(number: int) -> list[tuple[int, int]]:
        generator = random.Random(f"{seed} {number}")
        messages = [{"role": "system", "content": f"{seed} {system}"}]
        counts = []
        for _ in range(_TURNS):
            messages.append({"role": "user", "content": " ".join(generator.choices(_WORDS, k=60))})
            url = f"http://127.0.0.1:{ports[generator.randrange(60) % len(ports)]}{_CHAT}"
            usage = client.post(url, json={"messages": messages, "max_tokens": 8}).raise_for_status().json()["usage"]
            counts.append((usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
            messages.append({"role": "assistant", "content": " ".join(generator.choices(_WORDS, k=60))})
        return counts

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadPoolExecutor(_CLIENTS) as pool:
        counts = [each for conversation in pool.map(converse, range(_CONVERSATIONS)) for each in conversation]
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)


def finished_requests(port: int) -> float:
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    return sum(map(float, re.findall(r"^vllm:e2e_request_latency_seconds_count\S* (\S+)", metrics, re.MULTILINE)))


def report_cache(model: Path) -> None:
    """Compare the prefix cache's hits on one router, and on real replicas behind one gateway or two."""
    with ExitStack() as stack:
        stages = stack.enter_context(stages_of(_REPLICAS, "--threads", 1)).split(",")
        replicas = [stack.enter_context(tiny_router(model, stage, *PLAIN))[0].http for stage in stages]
        gateways = [start_gateway(stack, replicas)[1] for _ in range(2)]
        seeds = itertools.count()
        print("| System prompt, words | Gateways | Hit rate | Of one router's | The busiest replica, of its share |")
        for system_words in 10, 1000:
            alone = hit_rate(replicas[:1], next(seeds), system_words)
            for count in 1, 2:
                before = list(map(finished_requests, replicas))
                rate = hit_rate(gateways[:count], next(seeds), system_words)
                taken = [finished_requests(port) - earlier for port, earlier in zip(replicas, before, strict=True)]
                busiest = max(taken) / statistics.mean(taken)
                print(f"| {system_words} | {count} | {rate:.1%} | {rate / alone:.1%} | {busiest:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["first-token", "relay", "cache"])
    only = parser.parse_args().only
    with tiny_stage() as (model, stage):
        if only in (None, "cache"):
            report_cache(model)
        with tiny_router(model, stage, *PLAIN) as (ports, _):
            if only in (None, "first-token"):
                report_first_token(ports.http)
            if only in (None, "relay"):
                uvloop.run(report_relay(ports.http))


if __name__ == "__main__":
    main()
