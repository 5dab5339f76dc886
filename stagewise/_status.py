"""`stagewise status`: prints a router's or a gateway's /status as tables in the terminal."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stagewise import _collective_time
from stagewise._terminal import printable
from stagewise_proto.errors import describe_layers, gib

_Json = dict[str, Any]
_Row = Sequence[object]
_COLOURS = {
    "serving": "green",
    "failed": "red",
    "error": "red",
    "changing": "yellow",
    "leaving": "yellow",
    "recovering": "yellow",
    "stalled": "yellow",
    "warning": "yellow",
}
# What each kind of `holdup` means, worded to follow the stage's address. The dashboard uses the same words.
_HOLDUPS = {"silent": "has stopped answering", "stuck": "is stuck in a step"}
# Only the latest events are shown, so that the whole status fits one screen.
_EVENTS_SHOWN = 5
# The width of the output when it goes to a file or a pipe: enough that no row wraps.
_PIPED_WIDTH = 200


def show(status: _Json) -> None:
    """Print each section of the status, with an empty line between them."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for index, section in enumerate(_gateway_sections(status) if "routers" in status else _sections(status)):
        if index > 0:
            console.line()
        console.print(section)


def _gateway_sections(status: _Json) -> Iterator[RenderableType]:
    yield Text.assemble(_text(f"A gateway on Stagewise {status['version']}: "), _text(status["state"]))
    rows = [
        (each["url"], each["state"], ", ".join(each["models"]), each["requests"], each["error"] or "")
        for each in status["routers"]
    ]
    yield _table(("router", "state", "model", "requests", "error"), rows)


def _sections(status: _Json) -> Iterator[RenderableType]:
    members = status["stages"] + status["spares"]
    yield Text.assemble(_text(f"{status['model']} on Stagewise {status['version']}: "), _text(_state(status)))
    if any(stage.get("model_path") == "generic" for stage in status["stages"]):  # An older router reports no path.
        yield Text("It takes the generic path: the layers are those of transformers, on Stagewise's kernels.", "dim")
    layer_count = status.get("layer_count")  # It is absent until the ring has first formed.
    headings = "rank", "address", "state", "device", "layers", "backends", "weights", "cache"
    yield _table(headings, [_stage_row(each, layer_count) for each in members])
    if change := status.get("change"):  # An older router reports neither this nor drained hosts.
        yield Text(printable(f"The router is {change}."), "yellow")
    if drained := status.get("drained"):
        yield Text(printable(f"Drained, and out until added again: {', '.join(drained)}"), "dim")
    yield from _rank_sections([each for each in members if _has_several_ranks(each)])
    if faults := _faults(status, members):
        yield Text(printable("\n".join(faults)), "red")
    if rejections := _rejected_kernels(members):
        yield Text(printable("\n".join(rejections)), "yellow")
    if "requests" in status:  # It is absent until the ring has first formed.
        yield _traffic(status)
        yield _cache_table(status["cache_groups"])
    if pace := status["pace"]:
        yield _table((f"mean of {pace['steps']} steps", "time", "", ""), _step_time_rows(pace))
    yield _table(("time", "level", "event"), map(_event_row, status["events"][-_EVENTS_SHOWN:]))


def _state(status: _Json) -> str:
    """Return the router's state, or "stalled" if it is serving but a stage holds up the ring."""
    is_held_up = any(stage.get("holdup") for stage in status["stages"])  # An older router reports no holdups.
    return "stalled" if status["state"] == "serving" and is_held_up else str(status["state"])


def _stage_row(stage: _Json, layer_count: int | None) -> _Row:
    state = "stalled" if stage.get("holdup") else stage["state"]
    if stage.get("leaving"):
        state = "leaving"
    if progress := stage["progress"]:
        state = f"{progress['phase']} {progress['done_bytes'] / progress['total_bytes']:.0%}"
    cache = stage.get("cache")
    return (
        "spare" if stage["rank"] is None else stage["rank"],
        stage["address"],
        state,
        f"{len(stage['ranks'])} ranks" if _has_several_ranks(stage) else _device(stage),
        describe_layers(range(*stage["layers"]), layer_count) if stage["layers"] else "",
        ", ".join(f"{count} {name}" for name, count in Counter(stage["backends"].values()).items()),
        gib(stage["weight_bytes"]) if stage["layers"] else "",
        f"{cache['held_bytes'] / cache['bytes']:.0%} of {gib(cache['bytes'])}" if cache else "",
    )


def _has_several_ranks(stage: _Json) -> bool:
    return len(stage.get("ranks", ())) > 1  # An older router reports no ranks.


def _device(stage_or_rank: _Json) -> str:
    return f"{stage_or_rank['device']} {stage_or_rank['device_description']}"


def _rank_sections(stages: Sequence[_Json]) -> Iterator[RenderableType]:
    """Yield a table with each rank of these stages, if there are any."""
    if stages:
        headings = "stage", "tp rank", "device", "process", "weights", "library", "in collectives"
        yield _table(headings, [_rank_row(stage, rank) for stage in stages for rank in stage["ranks"]])
    if any(_collective_time.is_estimate(stage["collectives"]) for stage in stages):
        yield Text(_collective_time.ESTIMATE_NOTE, "dim")


def _rank_row(stage: _Json, rank: _Json) -> _Row:
    library = stage["collectives"]
    return (
        stage["address"],
        rank["rank"],
        _device(rank),
        rank["process_id"],
        gib(rank["weight_bytes"]) if stage["layers"] else "",
        library,
        _collective_time.describe_share(rank["collective_seconds"], stage["compute_seconds"], library) or "",
    )


def _faults(status: _Json, members: Iterable[_Json]) -> list[str]:
    """Return the router's own error, if it has one, and the error or holdup of each stage."""
    faults = [status["error"]] if status.get("error") else []
    for stage in members:
        if stage["error"]:
            faults.append(f"{stage['address']} {stage['error']}")
        if holdup := stage.get("holdup"):
            cause = _HOLDUPS.get(holdup["kind"], "holds up the ring")
            faults.append(f"{stage['address']} {cause} ({holdup['seconds']:.0f} s so far).")
    return faults


def _rejected_kernels(members: Iterable[_Json]) -> list[str]:
    checked = (stage for stage in members if stage.get("kernel_check"))
    return [f"{stage['address']}: {each}" for stage in checked for each in stage["kernel_check"]["rejections"]]


def _traffic(status: _Json) -> str:
    traffic = status["traffic"]
    requests = status["requests"]
    window = f", last {traffic['window_seconds']:g} s" if "window_seconds" in traffic else ""
    lines = [
        f"Requests: {requests['running']} running, {requests['waiting']} waiting. "
        f"{status['preemptions']} preemptions, {status['recoveries']} recoveries.",
        f"Tokens/s{window}: {traffic['output_tokens_per_second']:.1f} out, "
        f"{traffic['prompt_tokens_per_second']:.1f} in.",
    ]
    for name, latency in ("First token", traffic["first_token_seconds"]), ("Token gap", traffic["token_gap_seconds"]):
        if latency:
            lines.append(f"{name}{window}: {_ms(latency['p50'])} median, {_ms(latency['p99'])} p99.")
    return "\n".join(lines)


def _cache_table(groups: Iterable[_Json]) -> Table:
    columns = "kind", "pages", "held", "cached", "free"
    rows = [(index, *map(group.get, columns)) for index, group in enumerate(groups)]
    return _table(("cache group", *columns), rows)


def _step_time_rows(pace: _Json) -> Iterator[_Row]:
    """Yield a row for each link and stage, in the order in which a step passes them. The last is a link."""

    def row(part: _Json, detail: str) -> _Row:
        remark = "slowest" if part["name"] == pace["slowest"] else ""
        return part["name"], _ms(part["seconds"]), detail, remark

    for link, stage in itertools.zip_longest(pace["links"], pace["stages"]):
        yield row(link, f"{link['bytes']:,} bytes")
        if stage:
            yield row(stage, f"{stage['busy']:.0%} busy, waited {_ms(stage['wait_seconds'])}")


def _event_row(event: _Json) -> _Row:
    return time.strftime("%X", time.localtime(event["time"])), event["level"], event["message"]


def _table(headings: Iterable[str], rows: Iterable[_Row]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object) -> Text:
    """Make a value safe to print, and colour it if it is a state or a log level."""
    return Text(printable(str(value)), _COLOURS.get(str(value), ""))


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"
