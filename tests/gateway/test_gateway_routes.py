"""A gateway in front of two replicas of one model, and one router of another."""

import http.client
import json
import subprocess
import sys

import httpx
import psutil
import pytest

from stagewise_proto.errors import StagewiseError
from stagewise_router.api.relay.relay_frames import JOURNAL_HEADER
from stagewise_router.gateway.gateway_settings import parse_router_urls
from support.metric_names import OF_A_GATEWAY, documented_names, served_names
from support.processes import COMMAND, cached_tokens, free_port, gateway, router, wait_for

KEY, OTHER_KEY, ORIGIN = "first-key", "second-key", "https://chat.example"


@pytest.fixture(scope="module")
def server(model, stages):
    replica = "--served-model-name", "m", "alias", "--api-key", KEY, OTHER_KEY, "--allowed-origins", ORIGIN
    with (
        router(model, stages[:1], *replica) as first,
        router(model, stages[1:2], *replica) as second,
        router(model, stages[2:3], "--served-model-name", "org/other", "--api-key", KEY) as other,
        gateway([each.ready() for each in (first, second, other)]) as server,
    ):
        server.replicas = first, second
        for each in server, first, second:
            each.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready()


def test_models_are_listed_and_chosen_by_name(server):
    def listed(key):
        response = server.http.get("/v1/models", headers={"authorization": f"Bearer {key}"})
        return sorted(card["id"] for card in response.json()["data"]) if response.is_success else response.status_code

    assert [listed(key) for key in (KEY, OTHER_KEY, "wrong")] == [["alias", "m", "org/other"], ["alias", "m"], 401]
    assert server.http.get("/v1/models/org/other").json()["id"] == "org/other"
    assert [server.complete("a", model=name)["model"] for name in ("alias", "org/other")] == ["m", "org/other"]
    assert server.http.post("/tokenize", json={"model": "m", "prompt": "a"}).json()["count"]

    unknown = server.http.post("/v1/messages", json={"model": "nope", "messages": []})
    assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "not_found_error")
    assert "'m', 'org/other'" in unknown.json()["error"]["message"]
    nameless = server.http.post("/v1/completions", json={"prompt": "a"})
    assert (nameless.status_code, nameless.json()["error"]["param"]) == (400, "model")


BAD_BODIES = b"", b"{", b"[]", b'{"model": "m"}', b'{"model": "m", "prompt": "a", "temperature": -1}'


@pytest.mark.parametrize("body", BAD_BODIES)
def test_a_routers_refusal_reaches_the_client_as_it_is(server, body):
    through, direct = (each.http.post("/v1/completions", content=body) for each in (server, server.replicas[0]))
    assert (through.status_code, through.json()) == (400, direct.json())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_finds_its_model(server, encoding):
    for name in "m", "org/other":
        body = json.dumps({"model": name, "prompt": "狐", "max_tokens": 1}, ensure_ascii=False).encode(encoding)
        assert server.http.post("/v1/completions", content=body).json()["model"] == name


def test_a_redirect_leads_back_to_the_gateway(server):
    body = {"model": "m", "prompt": "a", "max_tokens": 1}
    response = server.http.post("/v1/completions/", json=body, follow_redirects=True)
    assert (response.status_code, str(response.url)) == (200, f"{server.url}/v1/completions")


def test_headers_pass_both_ways(server):
    headers = {"origin": ORIGIN, "x-request-id": "mine", JOURNAL_HEADER: "7"}
    for stream in False, True:
        body = {"model": "m", "prompt": "a", "max_tokens": 2, "stream": stream, "keep_alive": 1}
        through, direct = (
            each.http.post("/v1/completions", json=body, headers=own).raise_for_status().headers
            for each, own in ((server, headers), (server.replicas[0], {"origin": ORIGIN, "x-request-id": "mine"}))
        )
        assert sorted(name for name, _ in through.multi_items()) == sorted(name for name, _ in direct.multi_items())
        assert (through["access-control-allow-origin"], through["x-request-id"]) == (ORIGIN, "mine")
    assert server.http.post("/v1/completions", json=body, headers={"authorization": "Bearer no"}).status_code == 401


@pytest.mark.parametrize("path", ["/", "/status/timeline", "/cluster/drain", "/v1/../status", "/v1/%2e%2e/status"])
def test_only_the_apis_are_passed_on(server, path):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", path, "{}", {"authorization": f"Bearer {KEY}"})
    response = connection.getresponse()
    assert (response.status, "This is a gateway" in json.load(response)["error"]["message"]) == (404, True)
    connection.close()


def test_each_turn_goes_to_the_replica_that_has_its_prefix(server):
    for conversation in range(8):
        messages, previous = [], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"{conversation} {turn} " * 10})
            body = {"model": "m", "messages": messages, "max_tokens": 1}
            completion = server.http.post("/v1/chat/completions", json=body).json()
            assert cached_tokens(completion) >= previous - 2 * 16
            previous = completion["usage"]["prompt_tokens"]
            messages.append({"role": "assistant", "content": "Yes."})
    metrics = server.http.get("/metrics").text
    assert all(f'stagewise_gateway_requests_total{{router="{each.url}"}}' in metrics for each in server.replicas)
    assert served_names(server, OF_A_GATEWAY) == documented_names(OF_A_GATEWAY)


def test_a_stored_response_is_found_on_whichever_replica_has_it(server):
    body = {"model": "m", "input": "Hello", "max_output_tokens": 16}
    for replica in server.replicas:
        stored = replica.http.post("/v1/responses", json=body).json()
        assert server.http.get(f"/v1/responses/{stored['id']}").json() == stored
        following = server.http.post("/v1/responses", json=body | {"previous_response_id": stored["id"]}).json()
        assert following["usage"]["input_tokens"] > stored["usage"]["input_tokens"]
        assert server.http.delete(f"/v1/responses/{stored['id']}").json()["deleted"]
        for key in KEY, OTHER_KEY, OTHER_KEY, OTHER_KEY:  # The other model's router does not know the second key.
            headers = {"authorization": f"Bearer {key}"}
            assert server.http.get(f"/v1/responses/{stored['id']}", headers=headers).status_code == 404
    lost = server.http.post("/v1/responses", json=body | {"previous_response_id": stored["id"]})
    assert lost.json()["error"]["code"] == "previous_response_not_found"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(server, stream):
    request_id = f"leaves-{stream}"
    body = {"model": "m", "prompt": "a", "n": 64, "ignore_eos": True, "max_tokens": 1000, "stream": stream}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": KEY, "x-request-id": request_id})
    wait_for(lambda: any(each.status()["requests"]["running"] for each in server.replicas))
    connection.close()
    wait_for(lambda: any(f"{request_id} outcome=cancelled" in each.output for each in server.replicas))
    wait_for(lambda: not any(each["own_requests"] for each in server.status()["routers"]))


def test_it_loads_no_model_library_and_shows_its_routers(server):
    mapped = " ".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "aiohttp" in mapped
    assert not [name for name in ("torch", "tokenizers", "sentencepiece") if f"/{name}/" in mapped]
    shown = subprocess.run([*COMMAND, "status", "--url", server.url], capture_output=True, text=True, check=True).stdout
    assert [line.split()[1] for line in shown.splitlines() if line.startswith("http")] == ["serving"] * 3


# The gateway, with a resolver that reads the addresses of every name from a file.
WITH_FILE_FOR_DNS = """
import pathlib, sys
from stagewise import cli
from stagewise_router.gateway import fleet

file = pathlib.Path(sys.argv.pop(1))
fleet.resolve = lambda host: set(file.read_text().split())
fleet._DNS_POLL_SECONDS = 0.1
cli.main()
"""


def test_a_name_may_stand_for_routers_that_come_and_go(model, stages, tmp_path):
    addresses, port = tmp_path / "addresses", free_port()
    addresses.write_text("")
    command = sys.executable, "-P", "-c", WITH_FILE_FOR_DNS, addresses
    with gateway([f"routers.test:{port}"], "--recovery-timeout", 0, command=command) as server:

        def states():
            return {httpx.URL(each["url"]).host: each["state"] for each in server.status()["routers"]}

        refused = server.ready().http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, "DNS" in refused.text) == (503, True)
        with router(model, stages[3:], "--host", "127.0.0.3", port=port):
            addresses.write_text("127.0.0.2 127.0.0.3")
            wait_for(lambda: states() == {"127.0.0.2": "down", "127.0.0.3": "serving"}, 90)
            addresses.write_text("127.0.0.3")
            wait_for(lambda: states() == {"127.0.0.3": "serving"})
            assert server.complete("a")["usage"]["completion_tokens"] == 8


def test_router_urls_are_read_as_people_write_them():
    given = ['"http://a:1/v1/", HTTPS://B', "c; [::1]:2\r\n", "http://d/llm/v1 http://a:1"]
    expected = ["http://a:1", "https://b:443", "http://c:8000", "http://[::1]:2", "http://d:80/llm"]
    assert list(map(str, parse_router_urls(given))) == expected
    for text in "", "grpc://a", "a:port", "a:99999", "http://", "a/?b", "http://me:secret@a":
        with pytest.raises(StagewiseError, match="--router") as refusal:
            parse_router_urls([text])
        assert "secret" not in str(refusal.value)
