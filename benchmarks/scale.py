"""The scale study. Everything is simulated, except the real runs with which `check` compares the simulator."""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import traces
from draft_simulator import DraftingRing, Setup
from simulator import Device, Link, Load, Model, Ring
from trees import best_shape
from workloads import PLAIN, SMOL_360M, Engine, Workloads, ring_of

LLAMA_70B_AWQ = Model(8192, 855.6e6, 128256 * 8192, weight_bits=4.16, cache_bytes=4096)
SMOL = Model(960, 9.83e6, 49152 * 960, weight_bits=16, cache_bytes=1280)
SMOL_1_7B = Model(2048, 67.1e6, 49152 * 2048, weight_bits=16, cache_bytes=8192)
# 85% of the card's 1,008 GB/s, and 65% of its 165 TFLOP/s.
RTX_4090 = Device(857e9, 107e12, step_seconds=0.0005, launch_seconds=0.0003, step_tokens=2048)
# Fitted to steps of 1 to 16 rows on two Zen 3 cores, where a guess of SmolLM2-135M in int4 takes 4.5 ms.
TWO_CORES, CPU_GUESS_SECONDS = Device(54e9, 175e9, step_seconds=0.001, launch_seconds=0, step_tokens=512), 0.0045
GPU_GUESS_SECONDS = 0.0014  # Reading Llama-3.2-1B in int4 with an 8-bit head, and the fixed time of a step.
CPU_STEP_SECONDS = 0.002  # In `check`, the router and gRPC run on the stages' own cores.
LLAMA_SPLIT = 21, 21, 21, 17
STAGES, GIGABITS, DELAYS_MS = (2, 4, 8, 16, 32, 64), (1, 10), (0.2, 2, 20)
# A 24 GB card has room for the cache of 100,000 tokens beside 20 layers.
LAYERS, CACHE_TOKENS = 20, 100_000
SATURATING = {"clients": 384, "prompt": 256, "output": 128, "requests": 1800}


def equal_stages(count: int, link: Link, layers: int = LAYERS) -> Ring:
    """With no head, so that only the scheduler and the links can leave a stage idle."""
    return Ring(replace(LLAMA_70B_AWQ, head_parameters=0), RTX_4090, [layers] * count, link, CACHE_TOKENS)


def _saturated(count: int, link: Link) -> Load:
    return equal_stages(count, link).saturate(**SATURATING)


def grid(plot: Path | None) -> None:
    print("| Simulated links |", " | ".join(map(str, STAGES)), "| Busiest link |\n|---|---|" + "---|" * len(STAGES))
    with ProcessPoolExecutor() as pool:
        links = {each: Link(each[0], each[1] / 1000) for each in itertools.product(GIGABITS, DELAYS_MS)}
        results = {each: pool.map(_saturated, STAGES, itertools.repeat(link)) for each, link in links.items()}
    rows = {}
    for (gigabits, delay), (*loads,) in results.items():
        rows[gigabits, delay] = [100 * load.stage_busy for load in loads]
        cells = (f"{share:.1%}" for share in (*(x.stage_busy for x in loads), max(x.link_busy for x in loads)))
        print(f"| {gigabits} Gbit/s, {delay} ms |", " | ".join(cells), "|", flush=True)
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((7, 3.6), layout="constrained")
        axes = figure.subplots()
        for (gigabits, delay), busy in rows.items():
            style = f"C{DELAYS_MS.index(delay)}o{'-' if gigabits == 10 else '--'}"
            axes.plot(STAGES, busy, style, label=f"{gigabits} Gbit/s, {delay} ms")
        axes.set_xscale("log", base=2)
        axes.set_xticks(STAGES, map(str, STAGES))
        axes.set(title="Simulated: stages under saturating load", xlabel="Stages", ylabel="Busy, % of the time")
        axes.grid(alpha=0.3)
        axes.legend(ncols=2)
        figure.savefig(plot)


def llama() -> None:
    print("| Simulated links | single | batch | prefill | Saturated | Stages busy |\n|---|---|---|---|---|---|")
    links = [Link(gigabits, delay / 1000) for gigabits, delay in itertools.product(GIGABITS, DELAYS_MS)]
    for link in Link(1, 0.0002, activation_bits=8.5), *links:
        ring = Ring(LLAMA_70B_AWQ, RTX_4090, LLAMA_SPLIT, link, CACHE_TOKENS)
        cells, load = " | ".join(f"{rate:,.1f}" for rate in _rates(ring, 1)), ring.saturate(**SATURATING)
        name = f"{link.gigabits} Gbit/s, {1000 * link.delay:g} ms"
        if link.activation_bits < 16:
            name += ", int8"
        print(f"| {name} | {cells} | {load.tokens_per_second:,.0f} | {load.stage_busy:.1%} |", flush=True)


def drafts() -> None:
    """Replay the recorded traces on one stream: through the real scheduler, and as fixed chains and trees."""
    setups = {
        f"Four 4090s, {gigabits} Gbit/s, {delay:g} ms": Setup(
            LLAMA_70B_AWQ, RTX_4090, LLAMA_SPLIT, Link(gigabits, delay / 1000), GPU_GUESS_SECONDS
        )
        for gigabits, delay in ((10, 0.2), (1, 0.2), (1, 2), (1, 20))
    }
    for name, split, delay in ("two stages", (13, 11), 0), ("four stages, 20 ms", (6, 6, 7, 5), 0.02):
        setup = Setup(SMOL_1_7B, TWO_CORES, split, Link(10, delay), CPU_GUESS_SECONDS, shared_device=True)
        setups[f"Two CPU cores, {name}"] = setup
    recorded = traces.recorded()
    print("| Simulated ring | Plain | Drafting | Tokens a trip | Router beside stage 0 | Fixed chain | Fixed tree |")
    for name, setup in setups.items():
        ring = DraftingRing(setup)
        rings = DraftingRing(setup, draft_tokens=0), ring, DraftingRing(replace(setup, router_beside_first=True))
        plain, drafting, beside = (each.tokens_per_second(recorded) for each in rings)
        tokens_per_trip = sum(len(trace.reply) for trace in recorded) / ring.trips
        shapes = [best_shape(setup, recorded, branches) for branches in (1, 3)]
        fixed = " | ".join(f"{each.tokens_per_second:.1f} ({each.guesses} guesses)" for each in shapes)
        print(f"| {name} | {plain:.1f} | {drafting:.1f} | {tokens_per_trip:.2f} | {beside:.1f} | {fixed} |", flush=True)


def _rates(engine: Engine, runs: int) -> list[float]:
    workloads = Workloads(20000)
    engine.generate(workloads.prompts(2, 64), 8)
    measures = workloads.single, workloads.batch, workloads.prefill
    return [statistics.median(measure(engine) for _ in range(runs)) for measure in measures]


def _fitted_core(single: float, prefill: float) -> Device:
    """Return the device on which one simulated stage has these two speeds."""
    device = Device(30e9, 100e9, step_seconds=CPU_STEP_SECONDS, launch_seconds=0, step_tokens=512)
    for _ in range(8):
        ring, workloads = Ring(SMOL, device, [32], Link(10, 0), CACHE_TOKENS), Workloads(20000)
        bandwidth = device.bytes_per_second * single / workloads.single(ring)
        device = replace(device, bytes_per_second=bandwidth, flops=device.flops * prefill / workloads.prefill(ring))
    return device


def _fit_while_all_run(engines: Sequence[Engine], workloads: Workloads) -> Device:
    """Fit a device to unsplit servers with a core each, which all run at once and so share the memory's bandwidth."""
    with ThreadPoolExecutor(len(engines)) as pool:
        single = statistics.mean(pool.map(workloads.single, engines))
        prefill = statistics.mean(pool.map(workloads.prefill, engines))
    return _fitted_core(single, prefill)


def check(rounds: int = 5) -> None:
    """Predict two real stages from unsplit ones. The machine's speed drifts, so the fit is renewed for each ring.

    A lone stream uses one core at a time, and is predicted from one server alone. The other loads keep both cores
    busy, and are predicted from two servers side by side. The last of them is the hardest case for the formula, since
    its steps wait as long on arithmetic as on memory.
    """
    flags, workloads = (SMOL_360M, *PLAIN, "--kv-cache-tokens", 8192), Workloads(20000)
    loads = {"single": workloads.single, "batch": workloads.batch, "prefill": workloads.prefill}
    loads["6 streams decoding"] = lambda engine: workloads.decode(engine, 6, 128, 64)
    with ExitStack() as stack:
        unsplit = [stack.enter_context(ring_of(1, *flags, threads=1)) for _ in range(2)]
        split = {
            delay: stack.enter_context(ring_of(2, *flags, "--split", "18,14", threads=1, delay=delay))
            for delay in (0, 0.01)
        }
        for engine in *unsplit, *split.values():
            engine.generate(workloads.prompts(2, 64), 8)
        pairs = defaultdict(list)
        for _, (delay, engine) in itertools.product(range(rounds), split.items()):
            alone, beside = _fit_while_all_run(unsplit[:1], workloads), _fit_while_all_run(unsplit, workloads)
            print(f"A core reads {alone.bytes_per_second / 1e9:.1f} GB/s alone,", end=" ")
            print(f"and {beside.bytes_per_second / 1e9:.1f} beside another.", flush=True)
            for name, load in loads.items():
                ring = Ring(SMOL, alone if name == "single" else beside, [18, 14], Link(10, delay), CACHE_TOKENS)
                ring.generate(workloads.prompts(2, 64), 8)
                pairs[delay, name].append((load(ring), load(engine)))

    print("\n| Delay on each link |", " | ".join(loads), "|\n|---|---|---|---|---|")
    for delay in split:
        errors = [sorted(simulated / real - 1 for simulated, real in pairs[delay, name]) for name in loads]
        cells = (f"{statistics.median(each):+.0%} ({each[0]:+.0%} to {each[-1]:+.0%})" for each in errors)
        print(f"| {1000 * delay:g} ms |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["grid", "llama", "drafts", "check"])
    parser.add_argument("--plot", type=Path, help="where to draw the grid")
    args = parser.parse_args()
    {"grid": lambda: grid(args.plot), "llama": llama, "drafts": drafts, "check": check}[args.study]()


if __name__ == "__main__":
    main()
