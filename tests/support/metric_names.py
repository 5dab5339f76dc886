"""The names of the metrics that servers have, and of those that the manual lists."""

import re

from prometheus_client.parser import text_string_to_metric_families

from support.programs import ROOT

# Only a gateway has metrics with the first of these prefixes, and only a router with named keys has the second.
OF_A_GATEWAY, OF_KEYS = "stagewise_gateway_", "stagewise_key_"


def names_of(families):
    return {each.name + "_total" * (each.type == "counter") for each in families if not each.name.endswith("_created")}


def served_names(server, prefix):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {name for name in names_of(families) if name.startswith(prefix)}


def documented_names(prefix=""):
    names = re.findall(r"`((?:vllm:|stagewise_)\w+)`", (ROOT / "docs/metrics.md").read_text())
    return {name for name in names if name.startswith(prefix)}
