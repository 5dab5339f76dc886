"""The automatic split against the even one, with one of two stages three times slower.

Each stage has a core of its own. The slow one is stopped for 20 ms of every 30.
"""

import argparse
import os
import signal
import statistics
import threading
import time
from contextlib import ExitStack

import httpx
import psutil

from workloads import PLAIN, Command, Workloads, route


def throttle(command: Command, stopping: threading.Event) -> None:
    while not stopping.is_set():
        command.process.send_signal(signal.SIGSTOP)
        time.sleep(0.02)
        command.process.send_signal(signal.SIGCONT)
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        stages = [stack.enter_context(Command("stage", "--listen", "127.0.0.1:0", "--threads", 1)) for _ in range(2)]
        addresses = ",".join(stage.listens_on() for stage in stages)
        for stage, core in zip(stages, sorted(os.sched_getaffinity(0)), strict=False):
            for thread in psutil.Process(stage.process.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        stopping = threading.Event()
        stack.callback(stopping.set)
        threading.Thread(target=throttle, args=(stages[1], stopping), daemon=True).start()

        print("| Split | Layers | Measured speeds, GB/s | batch |\n|---|---|---|---|")
        rates, flags = [], list[str]()
        for name in "automatic", "even":
            with route(addresses, args.model, *PLAIN, *flags) as engine:
                workloads = Workloads(20000)
                engine.generate(workloads.prompts(2, 64), 8)
                rates.append(statistics.median(workloads.batch(engine) for _ in range(args.runs)))
                ring = httpx.get(f"http://127.0.0.1:{engine.port}/status", trust_env=False).json()["stages"]
            counts = [each["layers"][1] - each["layers"][0] for each in ring]
            speeds = ", ".join(f"{each['bytes_per_second'] / 1e9:.2f}" for each in ring if each["bytes_per_second"])
            print(f"| {name} | {counts[0]}, {counts[1]} | {speeds} | {rates[-1]:.1f} |", flush=True)
            flags = ["--split", f"{sum(counts) // 2},{sum(counts) - sum(counts) // 2}"]
    print(f"\nautomatic / even: {rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    main()
