"""Kills and freezes the stages of a loaded cluster, and checks every stream against an undisturbed run."""

import argparse
import json
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import httpx
import psutil

from workloads import Command

CLIENTS, PROMPTS, OUTPUT = 4, 8, 32
RESPLIT_SECONDS = 25
MOST_GROWTH = 1.1


def wait_until(condition: Callable[[], object]) -> float:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The cluster did not get there in three minutes.")
        time.sleep(0.02)
    return time.monotonic()


class Cluster(ExitStack):
    """Three stages and a spare, on loopback."""

    def start(self, model: str) -> None:
        started = [self._stage("127.0.0.1:0") for _ in range(4)]
        self.stages = {each.listens_on(): each for each in started}
        *ring, spare = self.stages
        flags = "--dtype", "float32", "--kv-cache-tokens", 1024, "--resplit-after", RESPLIT_SECONDS, "--port", 0
        self.router = self.enter_context(Command("router", model, "--stage", ",".join(ring), "--spare", spare, *flags))
        url = f"http://127.0.0.1:{self.router.serves_on()}"
        self.http = self.enter_context(httpx.Client(base_url=url, timeout=30, trust_env=False))

    def status(self) -> Any:
        return self.http.get("/status").json()

    def restart(self, address: str) -> None:
        self.stages[address].process.wait()
        self.stages[address] = self._stage(address)

    def at_full_strength(self) -> bool:
        status = self.status()
        return status["state"] == "serving" and all(each["state"] == "connected" for each in status["spares"])

    def memory(self) -> tuple[int, int]:
        """Of the router, and the most that a stage has beside its weights."""
        router = psutil.Process(self.router.process.pid).memory_info().rss
        return router, max(
            psutil.Process(self.stages[each["address"]].process.pid).memory_info().rss - each["weight_bytes"]
            for each in self.status()["stages"]
        )

    def _stage(self, address: str) -> Command:
        return self.enter_context(Command("stage", "--listen", address, "--device", "cpu", "--threads", 1))


class Load:
    def __init__(self, http: httpx.Client, generator: random.Random) -> None:
        shared = generator.choices(range(500, 20000), k=20)
        self._http, self.stopping, self.outcomes, self.last_token = http, threading.Event(), Counter[str](), 0.0
        self._bodies = [
            {
                "prompt": shared + generator.choices(range(500, 20000), k=5 + 3 * i),
                "temperature": 0.8 * (i % 2),
                "seed": i,
            }
            for i in range(PROMPTS)
        ]
        self._expected = [self._text(body) for body in self._bodies]

    def client(self, number: int) -> None:
        while not self.stopping.is_set():
            number = (number + 3) % PROMPTS
            try:
                outcome = "exact" if self._text(self._bodies[number]) == self._expected[number] else "altered"
            except (httpx.HTTPError, KeyError, EOFError):
                outcome = "lost"
                time.sleep(1)
            self.outcomes[outcome] += 1

    def _text(self, body: dict[str, Any]) -> str:
        text, options = "", {"max_tokens": OUTPUT, "ignore_eos": True, "stream": True}
        with self._http.stream("POST", "/v1/completions", json=body | options) as response:
            for line in response.raise_for_status().iter_lines():
                if line == "data: [DONE]":
                    return text
                if line.startswith("data: "):
                    text += json.loads(line[6:])["choices"][0]["text"]
                    self.last_token = time.monotonic()
        raise EOFError


def inject(cluster: Cluster, load: Load, kind: str, generator: random.Random) -> tuple[float, float]:
    """Return the seconds until the router noticed, and until tokens flowed again."""
    before = cluster.status()
    victim, second = generator.sample([each["address"] for each in before["stages"]], 2)
    (spare,) = [each["address"] for each in before["spares"]]
    if kind in ("restart", "resplit"):
        cluster.stages[spare].process.kill()
        wait_until(lambda: not cluster.at_full_strength())
    start = time.monotonic()
    cluster.stages[victim].process.send_signal(signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
    noticed = wait_until(lambda: (now := cluster.status())["error"] or now["recoveries"] > before["recoveries"])
    if kind == "double":
        cluster.stages[second].process.kill()
    if kind in ("restart", "double"):
        cluster.restart(victim)
    recovered = wait_until(lambda: (now := cluster.status())["recoveries"] > before["recoveries"] and not now["error"])
    resumed = wait_until(lambda: load.last_token > recovered)
    cluster.stages[victim].process.send_signal(signal.SIGCONT)
    for address, stage in cluster.stages.items():
        if stage.process.poll() is not None:
            cluster.restart(address)
    wait_until(cluster.at_full_strength)
    return noticed - start, resumed - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator, times, memory = random.Random(args.seed), defaultdict[str, list[tuple[float, float]]](list), []
    with Cluster() as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        cluster.start(args.model)
        load, end = Load(cluster.http, generator), time.monotonic() + 60 * args.minutes
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            while "resplit" not in times:  # It comes last, since it leaves a smaller ring.
                time.sleep(generator.uniform(2, 5))
                memory.append(cluster.memory())
                kinds = "kill", "freeze", "restart", "double"
                kind = kinds[len(memory) % len(kinds)] if time.monotonic() < end else "resplit"
                times[kind].append(inject(cluster, load, kind, generator))
                print(kind, *(f"{each:.2f} s" for each in times[kind][-1]), dict(load.outcomes), file=sys.stderr)
        finally:
            load.stopping.set()
        for client in clients:
            client.result()
        wait_until(lambda: not cluster.status()["steps_in_flight"])
        leaked = sum(group["pages"] - group["free"] - group["cached"] for group in cluster.status()["cache_groups"])

    print("| Fault | Count | Noticed, median (worst) | Tokens again |\n|---|---|---|---|")
    for kind, pairs in times.items():
        cells = (f"{statistics.median(column):.2f} s ({max(column):.2f})" for column in zip(*pairs, strict=True))
        print(f"| {kind} | {len(pairs)} | {' | '.join(cells)} |")
    third = max(1, len(memory) // 3)
    early, late = (
        [max(column) / 2**20 for column in zip(*part, strict=True)] for part in (memory[:third], memory[-third:])
    )
    print(f"\nStreams: {dict(load.outcomes)}. Pages leaked: {leaked}. Peak MiB in the first and last third:")
    print(f"router {early[0]:.0f} and {late[0]:.0f}; a stage, less its weights, {early[1]:.0f} and {late[1]:.0f}.")
    grew = any(after > MOST_GROWTH * before for before, after in zip(early, late, strict=True))
    sys.exit(bool(leaked) or grew or load.outcomes.keys() != {"exact"})


if __name__ == "__main__":
    main()
