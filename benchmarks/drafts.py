"""Races a ring with a draft model against the same ring without, on everyday chat and code. They take turns."""

import argparse
import os
import statistics
from collections.abc import Mapping
from contextlib import ExitStack

import httpx
import numpy as np

import chat_prompts
from workloads import PLAIN, SMOL_1_7B, SMOL_135M, CompletionsClient, Workloads, ring_of, serve

_DELAY = 0.02
_SAMPLED_TEMPERATURE = 0.7


def _counts(engine: CompletionsClient) -> np.ndarray:
    """Return how many tokens a server has generated so far, and how many trips its streams have waited for."""
    text = httpx.get(f"http://127.0.0.1:{engine.port}/metrics", trust_env=False).text
    names = "vllm:generation_tokens_total", "stagewise_stream_trips_total"
    return np.array([float(line.split()[-1]) for name in names for line in text.splitlines() if line.startswith(name)])


def _race(engines: Mapping[str, CompletionsClient], prompts: list[list[int]], temperature: float) -> None:
    """Print each engine's decoding speed, and its ratio to the first engine's."""
    before = {name: _counts(engine) for name, engine in engines.items()}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for prompt in prompts:
        for name, engine in engines.items():
            engine.temperature = temperature
            timing = engine.generate([prompt], chat_prompts.REPLY_TOKENS)
            seconds[name].append(timing.last - timing.first)
    plain, *_ = map(np.array, seconds.values())
    chat, code = slice(len(prompts) // 2), slice(len(prompts) // 2, None)
    for name, engine in engines.items():
        own = np.array(seconds[name])
        tokens, trips = _counts(engine) - before[name]
        rate = len(prompts) * (chat_prompts.REPLY_TOKENS - 1) / own.sum()
        ratios = [plain[part].sum() / own[part].sum() for part in (slice(None), chat, code)] + [min(plain / own)]
        cells = " | ".join(f"{ratio:.2f}x" for ratio in ratios)
        print(f"| {name} | {temperature:g} | {rate:.1f} | {cells} | {tokens / trips:.2f} |", flush=True)


def _streams(engines: Mapping[str, CompletionsClient], prompts: list[list[int]], runs: int) -> None:
    """Print each engine's speed with 16 streams. Each prompt gets a new first token, so that none is cached."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for run in range(runs):
        batch = [[1000 + 16 * run + index, *prompts[index % len(prompts)]] for index in range(16)]
        for name, engine in sorted(engines.items(), reverse=run % 2 == 1):
            rates[name].append(16 * 64 / engine.generate(batch, 64).last)
    plain, *_ = rates.values()
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, plain, strict=True)]
        print(f"| {name} | {statistics.median(own):.1f} | {statistics.median(ratios):.3f}x |", np.round(ratios, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["two", "links", "streams"])
    parser.add_argument("--model", default=SMOL_1_7B)
    parser.add_argument("--drafter", default=SMOL_135M)
    parser.add_argument("--apart", action="store_true", help="Give each stage one thread, rather than all the cores.")
    parser.add_argument("--every", type=int, default=1, help="Take only every so-manieth prompt.")
    parser.add_argument("--runs", type=int, default=5, help="The rounds of `streams`.")
    args = parser.parse_args()
    prompts = chat_prompts.tokenized(args.model)[:: args.every]
    common = args.model, "--kv-cache-tokens", 4096
    cores = len(os.sched_getaffinity(0))
    stages, delay = (4, _DELAY) if args.study == "links" else (2, 0)

    with ExitStack() as stack:
        engines = {}
        for name, flags in {"Plain": PLAIN, "Drafting": ("--speculative-model", args.drafter)}.items():
            ring = ring_of(stages, *common, *flags, threads=1 if args.apart else None, delay=delay)
            engines[name] = stack.enter_context(ring)
        if args.study == "links":
            unsplit = serve(*common, *PLAIN, "--stages", 1, "--threads", cores, "--device", "cpu")
            engines["Plain, unsplit, no delay"] = stack.enter_context(unsplit)
        for engine in engines.values():
            engine.generate(Workloads(20000).prompts(1, 64), 8)
        if args.study == "streams":
            _streams(engines, prompts, args.runs)
            return
        print("| Ring | Temperature | Tokens/s | Ratio | Chat | Code | Worst prompt | Tokens a trip |")
        for temperature in (0, _SAMPLED_TEMPERATURE) if args.study == "two" else (0,):
            _race(engines, prompts, temperature)


if __name__ == "__main__":
    main()
