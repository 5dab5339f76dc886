"""Records how well a real draft model agrees with a real target, token by token, for the simulator to replay."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from workloads import PLAIN, SMOL_1_7B, SMOL_135M, CompletionsClient, serve

_FILE = Path(__file__).with_name("traces.jsonl")
_CHOICES = 3  # How many of the drafter's likeliest tokens are kept at each position.


class Trace(NamedTuple):
    """One greedy reply. The last three fields have an entry for each of its tokens."""

    prompt: list[int]
    reply: list[int]
    ranks: list[int]  # The token's place among the drafter's choices, from 0.
    probabilities: list[list[float]]  # Those of the drafter's likeliest choices.


def recorded() -> list[Trace]:
    """Return the traces that were last recorded."""
    return [Trace(**json.loads(line)) for line in _FILE.read_text().splitlines()]


def _complete(engine: CompletionsClient, **body: object) -> dict[str, Any]:
    url = f"http://127.0.0.1:{engine.port}/v1/completions"
    body |= {"temperature": 0, "return_tokens_as_token_ids": True}
    return httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status().json()["choices"][0]


def _reply(target: CompletionsClient, prompt: list[int], most_tokens: int) -> list[int]:
    tokens = _complete(target, prompt=prompt, max_tokens=most_tokens, logprobs=0)["logprobs"]["tokens"]
    return [int(token.removeprefix("token_id:")) for token in tokens]


def _trace(drafter: CompletionsClient, prompt: list[int], reply: list[int]) -> Trace:
    scores = _complete(drafter, prompt=prompt + reply, max_tokens=1, prompt_logprobs=_CHOICES)["prompt_logprobs"]
    trace = Trace(prompt, reply, [], [])
    for token, choices in zip(reply, scores[len(prompt) :], strict=True):
        trace.ranks.append(choices[str(token)]["rank"] - 1)
        logprobs = sorted((choice["logprob"] for choice in choices.values()), reverse=True)
        trace.probabilities.append([round(math.exp(logprob), 2) for logprob in logprobs[:_CHOICES]])
    return trace


def main() -> None:
    import chat_prompts  # It imports transformers, which the simulator does not need.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_1_7B)
    parser.add_argument("--drafter", default=SMOL_135M)
    args = parser.parse_args()
    prompts = chat_prompts.tokenized(args.model)
    with serve(args.model, "--stages", 1, *PLAIN) as target:
        replies = [_reply(target, prompt, chat_prompts.REPLY_TOKENS) for prompt in prompts]
    with serve(args.drafter, "--stages", 1, "--quantization", "int4", *PLAIN) as drafter:
        traces = [_trace(drafter, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
    _FILE.write_text("".join(json.dumps(trace._asdict(), separators=(",", ":")) + "\n" for trace in traces))
    ranks = [rank for trace in traces for rank in trace.ranks]
    for choices in range(1, _CHOICES + 1):
        print(f"Among its top {choices}: {sum(rank < choices for rank in ranks) / len(ranks):.0%} of {len(ranks)}")


if __name__ == "__main__":
    main()
