"""Who may add and drain hosts. A caller that is let in is told that the address is not in the cluster, with a 409."""

import httpx
import pytest

from support.network import Network
from support.processes import Stage, router

TOKEN, KEY = "of this cluster", "of a client"
STRANGER = {"address": "127.0.0.1:1"}
FLAGS = "--api-key", KEY, "--allowed-origins", "*"


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


@pytest.fixture(scope="module")
def open_server(model, stages):
    with router(model, stages[:1], *FLAGS) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def guarded_server(model):
    env = {"STAGEWISE_TOKEN": TOKEN}
    with Stage(env=env) as stage, router(model, [stage], *FLAGS, env=env) as server:
        yield server.ready()


def status_of(server, headers):
    return server.http.post("/cluster/drain", json=STRANGER, headers=headers).status_code


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (bearer(TOKEN), 409),
        (bearer(TOKEN) | {"Host": "router.example", "X-Forwarded-For": "192.0.2.1"}, 409),
        (bearer(TOKEN) | {"Host": "router.example:80", "Origin": "http://router.example:80"}, 409),
        (bearer(TOKEN) | {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 409),
        ({}, 403),
        (bearer(KEY), 403),
        ({"x-api-key": TOKEN}, 403),
        ({"Authorization": "Bearer é".encode()}, 403),
        (bearer(TOKEN) | {"Origin": "http://page.example"}, 403),
    ],
)
def test_with_a_token_only_the_token_counts(guarded_server, headers, status):
    assert status_of(guarded_server, headers) == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 409),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 409),
        ({"Host": "[::1]:9"}, 409),
        ({"Host": "0.0.0.0:9"}, 409),
        ({"Origin": "http://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"X-Forwarded-For": "127.0.0.1"}, 403),
        ({"Forwarded": "for=192.0.2.1"}, 403),
    ],
)
def test_without_a_token_only_a_direct_local_caller_counts(open_server, headers, status):
    assert status_of(open_server, headers) == status


def test_adding_is_guarded_like_draining(guarded_server):
    assert guarded_server.http.post("/cluster/add", json={"address": ""}, headers=bearer(KEY)).status_code == 403


def test_without_a_token_another_host_is_refused_whatever_it_claims(model):
    with Network([1, 2]) as network:
        with network.on(1):
            stage = network.enter_context(Stage())
            server = network.enter_context(router(model, [stage], "--host", "0.0.0.0", *FLAGS)).ready()
        url = f"http://10.99.0.1:{httpx.URL(server.url).port}"
        with network.on(2), httpx.Client(base_url=url, headers=bearer(KEY), trust_env=False) as client:
            assert client.get("/status").status_code == 200
            for claim in {}, {"Host": "localhost"}, {"Host": "localhost", "X-Forwarded-For": "127.0.0.1"}:
                assert client.post("/cluster/drain", json=STRANGER, headers=claim).status_code == 403


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not JSON with an address"),
        (b'{"address": 5}', 400, "not JSON with an address"),
        (b'{"address": " , "}', 400, "is empty"),
        (b'{"address": "http://a"}', 400, "is not an address"),
        (b" " * 5000, 413, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_explained(open_server, body, status, message):
    response = open_server.http.post("/cluster/add", content=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)
