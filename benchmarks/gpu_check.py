"""Checks and times the GPU path, offline and straight from a checkout, and writes a report.

Every part is a process of its own with a time limit, so one that fails or hangs does not hide the others.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu import FULL, REHEARSAL, Scale

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (
    "stagewise",
    "proto/stagewise_proto",
    "router/stagewise_router",
    "stage_server/stagewise_stage",
    "kernels/stagewise_kernels",
)
HYBRIDS = "warm_up or (real_stages and (deepseek or llama4 or gpt_oss or qwen3_next))"
# Each part's arguments to pytest, and the few of its tests that a rehearsal runs: `make test` runs them all.
TESTS = {
    "kernels": (["tests/gpu/test_triton_kernels.py", "-n", "4"], "test_gate"),
    "flash": (["tests/gpu/test_flash.py"], "gathered"),
    "recurrence": (["tests/gpu/test_recurrence.py"], "torch"),
    "graphs": (["tests/gpu/test_graphs.py", "-n", "3"], "pinned"),
    "backends": (["tests/gpu/test_backends.py"], "each_layer"),
    "quantized": (["tests/gpu/test_quantized_path.py"], "int4 and eager"),
    "parity": (["tests/test_parity.py"], "4_mib"),
    "families": (["tests/test_families.py", "-n", "2", "-k", HYBRIDS], "warm_up"),
}
# Seconds. The tests run side by side and the timings in turn, so the whole check ends within ten minutes.
TEST_LIMIT = 200
TIMINGS = {"card": 25, "one-stage": 90, "two-stages": 90, "awq-stage": 90, "transformers": 100}


@dataclass(frozen=True)
class Outcome:
    passed: bool
    last_line: str
    seconds: float


def run_part(command: list[str], log: Path, environment: dict[str, str], limit: float) -> Outcome:
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *command], cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            print(f"\ntimed out after {limit} s", file=file, flush=True)
        finally:
            process.send_signal(signal.SIGINT)  # Unlike a kill, this lets it stop the servers that it started.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
    lines = log.read_text().strip().splitlines() or ["no output"]
    passed = process.wait() == 0
    figures = [line for line in lines if passed and line.startswith('{"')]  # A warning at exit may follow them.
    outcome = Outcome(passed, (figures or lines)[-1], time.monotonic() - start)
    print(f"{log.stem}: {'passed' if outcome.passed else 'FAILED'} in {outcome.seconds:.0f} s", flush=True)
    return outcome


def report(outcomes: dict[str, Outcome], scale: Scale) -> str:
    lines = ["| Part | Result | Seconds | |", "|---|---|---|---|"]
    for name, outcome in outcomes.items():
        detail = "" if outcome.passed and name in TIMINGS else outcome.last_line[:200]
        lines.append(f"| {name} | {'passed' if outcome.passed else 'FAILED'} | {outcome.seconds:.0f} | {detail} |")
    figures = {name: json.loads(each.last_line) for name, each in outcomes.items() if name in TIMINGS and each.passed}
    card = figures.pop("card", None)
    if card:
        limits = f"copies {card['bytes_per_second'] / 1e9:.0f} GB/s, multiplies {card['flops'] / 1e12:.0f} TFLOP/s"
        lines += ["", f"{card['name']}, torch {card['torch']}: {limits}."]
    lines += ["", "| Tokens/s | single | decode | batch | prefill |", "|---|---|---|---|---|"]
    for name, rates in figures.items():
        cells = {workload: f"{rate:,.0f}" for workload, rate in rates.items()}
        if card:
            own = scale.for_part(name)
            cells["single"] += f" ({rates['single'] * own.decode_bytes() / card['bytes_per_second']:.0%} of bandwidth)"
            cells["prefill"] += f" ({rates['prefill'] * 2 * own.layer_parameters() / card['flops']:.0%} of matmul rate)"
        lines.append(f"| {name} | {' | '.join(cells.values())} |")
    if {"one-stage", "two-stages"} <= figures.keys():
        ratios = (f"{rate / figures['one-stage'][workload]:.2f}x" for workload, rate in figures["two-stages"].items())
        lines.append(f"| two / one | {' | '.join(ratios)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for report.md and the logs")
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *TIMINGS], default=[*TESTS, *TIMINGS])
    parser.add_argument("--rehearse", action="store_true", help="run at toy size on the CPU")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    scale = REHEARSAL if args.rehearse else FULL

    with tempfile.TemporaryDirectory() as links, ThreadPoolExecutor() as pool:
        for package in PACKAGES:  # The checkout itself stays off the path: its kernels/ would pose as a package.
            (Path(links) / Path(package).name).symlink_to(ROOT / package)
        path = os.pathsep.join(filter(None, [links, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TEST_DEVICE": scale.device, "HF_HUB_OFFLINE": "1"}
        environment.pop("TRITON_INTERPRET", None)

        def run_tests(name: str) -> Outcome:
            arguments, sample = TESTS[name]
            command = [
                "-P",
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "-p",
                "no:cacheprovider",
                f"--basetemp={links}/{name}-tmp",
            ]
            command += [*arguments, *(["-k", sample, "-n", "0"] if args.rehearse else [])]
            return run_part(command, args.out / f"{name}.log", environment | {"OMP_NUM_THREADS": "2"}, TEST_LIMIT)

        tests = [name for name in TESTS if name in args.only]
        outcomes = dict(zip(tests, pool.map(run_tests, tests), strict=True))
        for name in (name for name in TIMINGS if name in args.only):
            command = ["benchmarks/gpu.py", name, *(["--rehearse"] if args.rehearse else [])]
            outcomes[name] = run_part(command, args.out / f"{name}.log", environment, TIMINGS[name])

    text = report(outcomes, scale)
    (args.out / "report.md").write_text(text)
    print(f"\n{text}\nThe report and each part's log are in {args.out}.")
    sys.exit(not all(outcome.passed for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
