"""Lists everything that a program may rely on in a release, by asking that release itself.

A surface maps each item, such as a flag or a field of a reply, to a set of facts about it. A later release may add
items and facts, but must keep them all.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.processes import Stage, router, wait_for

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4, "temperature": 0}
COMPLETION = {"prompt": "hello there", "max_tokens": 4, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TOOL = {"type": "function", "function": {"name": "now"}}
CALL = CHAT | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
POSTS = [
    ("/v1/completions", COMPLETION | {"logprobs": 2, "echo": True, "prompt_logprobs": 1}),
    ("/v1/completions", COMPLETION | STREAM),
    ("/v1/completions", COMPLETION | {"temperature": -1}),
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", CHAT | STREAM),
    ("/v1/chat/completions", CALL),
    ("/v1/chat/completions", CALL | STREAM),
    ("/tokenize", {"prompt": "hello", "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
GETS = "/", "/docs", "/health", "/version", "/status", "/status/timeline", "/metrics/targets", "/v1/models"
# In these the keys are data, such as tokens or layers, and not the names of fields.
MAPS = "backends", "top_logprobs[]", "prompt_logprobs[]"
CHOICES = "state", "outcome", "kind", "phase"  # The labels of metrics whose values are fixed words.


def describe(release, model):
    """Start a release on a tiny model, and return its surface."""
    surface = defaultdict(set)
    declared = json.loads(release.python(Path(__file__).with_name("declared_surface.py")))
    for item, facts in *declared.items(), *compose_variables(release), *served_items(release, model):
        surface[item].update(facts)
    return surface


def compose_variables(release):
    """Yield the variables that Compose reads from a user's .env file."""
    for file in "compose.yaml", "monitoring/services.yaml":
        yield "compose variables", re.findall(r"\$\{(\w+)", (release.root / "deploy" / file).read_text())


def served_items(release, model):
    with Stage("--metrics-port", 0, **release.options()) as stage, Stage(**release.options()) as spare:
        flags = "--spare", spare.address, "--served-model-name", "tiny"
        with router(model, [stage], *flags, **release.options()) as server:
            http = server.ready().http
            wait_for(lambda: server.status()["spares"][0]["state"] == "connected")
            for route, body in POSTS:
                yield from reply_items(f"POST {route}", http.post(route, json=body))
            for route in *GETS, "/v1/models/tiny":
                yield from reply_items(f"GET {route}", http.get(route))
            yield from request_items(http.get("/openapi.json").json())
            yield from metric_items(http.get("/metrics").text)
            yield from metric_items(httpx.get(stage.said(r"Metrics at (\S+)")[1], trust_env=False).text)


def reply_items(route, response):
    media_type = response.headers["content-type"].partition(";")[0]
    name = f"reply {route} {response.status_code} {media_type}"
    yield name, [f"header={header}" for header in response.headers if header.startswith("x-")]
    if media_type == "application/json":
        yield from json_items(f"{name} ", response.json())
    elif media_type == "text/event-stream":
        for event in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE):
            yield from json_items(f"{name} ", json.loads(event))


def json_items(path, value):
    """Yield the path and the type of every value within some JSON."""
    if isinstance(value, dict):
        is_map = path.endswith(MAPS) and "logprob" not in value
        for key, inner in value.items():
            yield from json_items(f"{path}.{'*' if is_map else key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from json_items(f"{path}[]", inner)
    else:
        yield path, [{str: "string", bool: "boolean", int: "number", float: "number"}.get(type(value), "null")]


def request_items(openapi):
    for route, methods in openapi["paths"].items():
        for method, operation in methods.items():
            name = f"request {method.upper()} {route}"
            yield name, [f"parameter={each['name']}" for each in operation.get("parameters", [])]
            if body := operation.get("requestBody"):
                yield from schema_items(f"{name} ", body["content"]["application/json"]["schema"], openapi)


def schema_items(path, schema, openapi):
    """Yield the path of every field that a JSON schema allows, with its types, choices and default."""
    if "$ref" in schema:
        schema = schema | openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    facts = [schema["type"]] if "type" in schema else []
    facts += [f"choice={choice}" for choice in schema.get("enum", [])]
    if "default" in schema and not isinstance(schema["default"], dict):
        facts.append(f"default={json.dumps(schema['default'])}")
    if "properties" in schema:
        facts.append(f"requires={','.join(sorted(schema.get('required', [])))}")
    yield path.rstrip(), facts
    for option in schema.get("anyOf", []):
        yield from schema_items(path, option, openapi)
    if "items" in schema:
        yield from schema_items(f"{path}[]", schema["items"], openapi)
    for name, inner in schema.get("properties", {}).items():
        yield from schema_items(f"{path}.{name}", inner, openapi)


def metric_items(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"metric {sample.name}", [family.type, f"labels={','.join(sorted(sample.labels))}"]
            choices = [f"{name}={value}" for name, value in sample.labels.items() if name in CHOICES]
            yield f"metric {sample.name}", choices


def to_text(surface):
    return "".join(f"{item} => {' '.join(sorted(surface[item]))}".rstrip() + "\n" for item in sorted(surface))


def from_text(text):
    lines = (line.partition(" =>") for line in text.splitlines())
    return {item: set(facts.split()) for item, _, facts in lines}


def lost(earlier, later):
    """List what an earlier surface has and a later one lacks."""
    gone = [item for item in earlier if item not in later]
    changed = [f"{item}: {fact}" for item in earlier if item in later for fact in sorted(earlier[item] - later[item])]
    return gone + changed
