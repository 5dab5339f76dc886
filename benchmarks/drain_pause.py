"""The longest pause of any stream while a host is drained from a ring with no spare, and while it is added again."""

import argparse
import asyncio
import itertools
import statistics
import time

import httpx

from workloads import COMMON_VOCABULARY, PLAIN, SMOL_360M, CompletionsClient, Prompts, Workloads, route, stages_of

_POLL_SECONDS = 0.02
_TOKENS_AROUND_THE_CHANGE = 4  # Every stream has this many before the command, and as many after it has returned.
_ENDLESS = 4000  # No stream gets this far. Each is cancelled once the change is over.


async def longest_pause(router: CompletionsClient, prompts: Prompts, action: str, address: str) -> float:
    """Change the ring under running streams, and return the longest time between two tokens of one stream."""
    times: list[list[float]] = [[] for _ in prompts]
    streams = [asyncio.create_task(router.stream(*each)) for each in zip(prompts, itertools.repeat(_ENDLESS), times)]

    async def wait_for_tokens() -> None:
        wanted = [len(each) + _TOKENS_AROUND_THE_CHANGE for each in times]
        while any(len(each) < count for each, count in zip(times, wanted, strict=True)):
            if any(stream.done() for stream in streams):
                await asyncio.gather(*streams)
                raise RuntimeError("A stream ended before the change was over.")
            await asyncio.sleep(_POLL_SECONDS)

    await wait_for_tokens()
    began = time.perf_counter()
    async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
        response = await http.post(f"http://127.0.0.1:{router.port}/cluster/{action}", json={"address": address})
    if not response.is_success:
        raise RuntimeError(response.text)
    await wait_for_tokens()
    for stream in streams:
        stream.cancel()
    return max(later - earlier for each in times for earlier, later in itertools.pairwise(each) if later > began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_360M)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--stages", type=int, default=3, help="How many there are before a drain.")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=32, help="Tokens in each prompt. The pause recomputes them.")
    parser.add_argument("--rounds", type=int, default=3, help="Each drains the next stage, and adds it again.")
    args = parser.parse_args()
    workloads = Workloads(COMMON_VOCABULARY)
    pauses: dict[str, list[float]] = {"drain": [], "add": []}
    with stages_of(args.stages) as stages, route(stages, args.model, "--dtype", args.dtype, *PLAIN) as router:
        for address in itertools.islice(itertools.cycle(stages.split(",")), args.rounds):
            for action, measured in pauses.items():
                prompts = workloads.prompts(args.streams, args.prompt)
                measured.append(asyncio.run(longest_pause(router, prompts, action, address)))

    print("| Change | Longest pause of a stream, median (worst) |\n|---|---|")
    for action, measured in pauses.items():
        print(f"| {action} | {statistics.median(measured):.2f} s ({max(measured):.2f}) |")


if __name__ == "__main__":
    main()
