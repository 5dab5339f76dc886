"""What images cost: a first and a second question about one, and a stream's pauses while one is encoded."""

import argparse
import base64
import io
import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx
from PIL import Image, ImageDraw

from workloads import PLAIN, serve

_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUIET_SECONDS = 3
_LONG_PROMPT_TOKENS = 2000


def new_picture() -> str:
    """Return the data URL of a 640 x 480 photo that the server has never seen."""
    picture = Image.new("RGB", (640, 480), "white")
    for _ in range(9):
        centre = random.randrange(640), random.randrange(480)
        ImageDraw.Draw(picture).circle(centre, 80, tuple(random.randbytes(3)))
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def seconds_to_first_token(client: httpx.Client, route: str, body: dict[str, Any]) -> float:
    started = time.perf_counter()
    client.post(route, json=body | {"max_tokens": 1}).raise_for_status()
    return time.perf_counter() - started


def ask(client: httpx.Client, url: str, question: str) -> float:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return seconds_to_first_token(client, "/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})


def send_long_prompt(client: httpx.Client) -> float:
    prompt = random.choices(range(100, 20000), k=_LONG_PROMPT_TOKENS)
    return seconds_to_first_token(client, "/v1/completions", {"prompt": prompt})


def gaps_during(client: httpx.Client, disturb: Callable[[], object]) -> tuple[float, ...]:
    """Return a stream's median, 99th percentile and longest gap in ms while `disturb` runs, and its seconds."""
    times: list[float] = []
    streaming, done = threading.Event(), threading.Event()

    def read() -> None:
        body = {"prompt": "Once upon a time", "max_tokens": 5000, "ignore_eos": True, "stream": True, "logprobs": 0}
        with client.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {") and json.loads(line.removeprefix("data: "))["choices"]:
                    times.append(time.perf_counter())
                    streaming.set()
                    if done.is_set():
                        return

    reader = threading.Thread(target=read)
    reader.start()
    streaming.wait()
    time.sleep(1)
    start = time.perf_counter()
    disturb()
    took = time.perf_counter() - start
    if not reader.is_alive():
        raise RuntimeError("The stream ended before the measurement did.")
    done.set()
    reader.join()
    gaps = sorted(1000 * (later - earlier) for earlier, later in itertools.pairwise(times) if later > start)
    return statistics.median(gaps), gaps[int(0.99 * len(gaps))], gaps[-1], took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_SMOLVLM)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with (
        serve(args.model, "--stages", args.stages, "--device", "cpu", *PLAIN) as engine,
        httpx.Client(base_url=f"http://{engine.host}:{engine.port}", timeout=None, trust_env=False) as client,
    ):
        firsts, seconds = [], []
        for url in (new_picture() for _ in range(args.runs)):
            firsts.append(ask(client, url, "What does this show?"))
            seconds.append(ask(client, url, "How many circles are there?"))
        first, second = statistics.median(firsts), statistics.median(seconds)
        print(f"First question {first:.2f} s, second {second:.3f} s: {first / second:.0f} times sooner")

        print("| Beside a stream | Its gaps: median, p99, longest (ms) | Takes (s) |")
        disturbances = {
            "Nothing": lambda: time.sleep(_QUIET_SECONDS),
            f"A prompt of {_LONG_PROMPT_TOKENS} tokens": lambda: send_long_prompt(client),
            "A new image": lambda: ask(client, new_picture(), "What does this show?"),
        }
        for name, disturb in disturbances.items():
            runs = [gaps_during(client, disturb) for _ in range(args.runs)]
            *gaps, took = (statistics.median(column) for column in zip(*runs, strict=True))
            print(f"| {name} | {', '.join(f'{gap:.0f}' for gap in gaps)} | {took:.1f} |")


if __name__ == "__main__":
    main()
