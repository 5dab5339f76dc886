"""Runs the three workloads on Stagewise and llama.cpp in turn, on the same cores, and prints the ratios."""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import snapshot_download

from llamacpp import LlamaCpp, write_f16_gguf, write_q4_0_gguf
from workloads import Engine, Workloads, serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--int4", action="store_true", help="--quantization int4 against Q4_0")
    args = parser.parse_args()
    folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))

    with ExitStack() as stack:
        converted = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "f16.gguf"
        write_f16_gguf(folder, converted)
        if args.int4:
            write_q4_0_gguf(converted, converted := converted.with_name("q4_0.gguf"))
        peer, peer_name = LlamaCpp(converted, args.threads), f"llama.cpp {converted.stem.upper()}"
        engines: dict[str, Engine] = {peer_name: peer}
        for count in args.stages:
            flags = ["--stages", count, "--threads", args.threads, "--device", "cpu"]
            flags += ["--quantization", "int4"] * args.int4
            engines[f"Stagewise --stages {count}"] = stack.enter_context(serve(folder, *flags))
        workloads = Workloads(peer.vocab)
        for engine in engines.values():
            engine.generate(workloads.prompts(2, 64), 8)

        measures = workloads.single, workloads.batch, workloads.prefill
        samples: dict[str, list[list[float]]] = {name: [] for name in engines}
        for run in range(args.runs):  # Taking turns within each run spreads the machine's drift over all engines.
            for name, engine in engines.items():
                samples[name].append([measure(engine) for measure in measures])
                print(f"run {run + 1}, {name}:", *(f"{x:.1f}" for x in samples[name][-1]), file=sys.stderr)

    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()
    }
    print(f"{args.model}, {args.threads} threads, tokens/s, median of {args.runs}. {peer.description}\n")
    print("| Engine | single | batch | prefill |\n|---|---|---|---|")
    for name, figures in medians.items():
        cells = (f"{ours:.1f} ({ours / theirs:.2f}x)" for ours, theirs in zip(figures, medians[peer_name], strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
