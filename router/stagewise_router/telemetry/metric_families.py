"""Builds the metrics that are made only when someone asks, most of them from the router's status."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

_STATES = "starting", "serving", "changing", "recovering", "failed", "draining"


def family(name: str, meaning: str, labels: Sequence[str], rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Make a gauge, or a counter if the name ends in `_total`. Each row has its labels' values, and then its own."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, meaning, labels=labels)
    for *label_values, value in rows:
        metric.add_metric(list(map(str, label_values)), value)
    return metric


def from_status(status: Mapping[str, Any]) -> Iterator[Metric]:
    """Yield the metrics that repeat what /status says. During start-up, much of that is absent and counts as 0."""
    states = [(state, state == status["state"]) for state in _STATES]
    yield family("stagewise_state", "1 for the router's state.", ["state"], states)
    yield family("stagewise_up", "1 while the whole ring can serve.", [], [(status["state"] == "serving",)])
    changes = [(status.get("changes", 0),)]
    yield family("stagewise_ring_changes_total", "Planned changes of the ring's hosts.", [], changes)
    members = status["stages"] + status["spares"]
    answering = [(member["address"], member["state"] not in ("waiting", "failed")) for member in members]
    yield family("stagewise_member_up", "1 while a stage or spare answers.", ["address"], answering)
    yield from _of_ranks(members)

    def of_the_model(name: str, meaning: str, value: float) -> Metric:
        return family(f"vllm:{name}", meaning, ["model_name"], [(status["model"], value)])

    requests = status.get("requests", {})
    yield of_the_model("num_requests_running", "Requests running.", requests.get("running", 0))
    yield of_the_model("num_requests_waiting", "Requests waiting.", requests.get("waiting", 0))
    drafts = status.get("speculation", {})
    yield of_the_model("spec_decode_num_draft_tokens_total", "Tokens drafted.", drafts.get("drafted", 0))
    yield of_the_model("spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", drafts.get("accepted", 0))
    yield of_the_model("spec_decode_num_drafts_total", "Windows of guesses sent.", drafts.get("windows", 0))

    groups = status.get("cache_groups", [])
    usage = max((group["held"] / group["pages"] for group in groups), default=0)
    yield of_the_model("kv_cache_usage_perc", "The share of pages that requests hold, in the fullest group.", usage)
    pages = [
        (index, group["kind"], use, group[use])
        for index, group in enumerate(groups)
        for use in ("held", "cached", "free")
    ]
    yield family("stagewise_cache_pages", "Pages of each cache group.", ["group", "kind", "use"], pages)


def _of_ranks(members: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    """Yield the metrics of each stage's ranks. The label `rank` is taken: it is a stage's place in the ring."""
    ranks = [(member, rank) for member in members for rank in member["ranks"]]
    seconds = [
        (member["address"], rank["rank"], member["collectives"] or "none", rank["collective_seconds"])
        for member, rank in ranks
    ]
    meaning = "Time that a rank spent in collectives. With NCCL, it is estimated from timings at start-up."
    yield family("stagewise_rank_collective_seconds_total", meaning, ["address", "tp_rank", "library"], seconds)
    weights = [(member["address"], rank["rank"], rank["weight_bytes"]) for member, rank in ranks]
    yield family("stagewise_rank_weight_bytes", "Weights that a rank holds.", ["address", "tp_rank"], weights)
