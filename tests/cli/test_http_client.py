"""The HTTP calls of the client commands, against small servers on loopback."""

import json
import os
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from stagewise import _health
from stagewise._client import ApiClient, RefusedError, _DirectOrProxied
from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError
from support.processes import free_port


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.respond(self)

    do_POST = do_GET

    def answer(self, status, body="", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


class RoomyServer(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture(autouse=True)
def no_proxies_or_keys(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("OPENAI_", "VLLM_")):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """Return a function that starts a server, which passes each request to `respond`, and returns its address."""
    with ExitStack() as stack:

        def start(respond, tls=None):
            server = stack.enter_context(RoomyServer(("127.0.0.1", 0), Handler))
            server.respond = respond
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield start


def saying(value):
    return lambda request: request.answer(200, json.dumps(value))


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, '{"error": {"message": "Too long.\\u001b"}}', "^Too long.$"),
        (401, '{"error": {"message": "No."}}', "refuses the API key. Give the right one with --api-key"),
        (404, "<html>", "answered 404. Check --url"),
    ],
)
def test_a_refusal_is_explained(serve, status, body, message):
    with pytest.raises(RefusedError, match=message):
        ApiClient(serve(lambda request: request.answer(status, body)), None).get("status")


def test_other_failures_are_explained(serve):
    not_json = serve(lambda request: request.answer(200, "<html>"))
    for url in not_json, serve(saying({})), f"127.0.0.1:{free_port()}", "127.0.0.1:port", "ftp://127.0.0.1", "":
        with pytest.raises(StagewiseError, match=r"Cannot talk to .* \(.+\). Start a server"):
            ApiClient(url, None).first_model()


def test_a_key_that_no_header_can_hold_is_refused_without_being_shown():
    with pytest.raises(StagewiseError, match="--api-key must be printable ASCII") as refusal:
        ApiClient("http://127.0.0.1:1", "hunter2 ")
    assert "hunter2" not in str(refusal.value)


def test_only_a_newline_ends_an_event(serve):
    event = {"text": "a\u2028b\x85c"}
    stream = f": keep-alive\n\ndata: {json.dumps(event, ensure_ascii=False)}\r\n\r\ndata: [DONE]\n\n"
    client = ApiClient(serve(lambda request: request.answer(200, stream)), None)
    assert list(client.events("v1/completions", {})) == [event]


def test_a_redirect_is_followed_with_the_key(serve):
    def respond(request):
        if request.path == "/status":
            request.answer(302, Location="/moved")
        else:
            request.answer(200, json.dumps([request.path, request.headers["Authorization"]]))

    assert ApiClient(serve(respond), "key").get("status") == ["/moved", "Bearer key"]


def test_the_environment_chooses_the_proxy(serve, monkeypatch):
    """The remote name is never looked up: it only ever reaches the proxy on loopback."""
    remote = httpx.URL("http://router.test:8000")
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{free_port()}")
    assert ApiClient(serve(saying("direct")), None).get("status") == "direct"
    assert _DirectOrProxied()._proxy_for(remote) is None
    monkeypatch.setenv("http_proxy", serve(lambda request: request.answer(200, json.dumps(request.path))))
    assert ApiClient(str(remote), None).get("status") == "http://router.test:8000/status"
    monkeypatch.setenv("no_proxy", "fd00::/8,router.test")
    assert _DirectOrProxied()._proxy_for(remote) is None


def test_loopback_and_its_key_never_go_to_the_proxy(serve, monkeypatch, stagewise):
    status = {"state": "serving", "stages": [], "events": []}
    server = serve(lambda request: request.answer(200, json.dumps(status | {"key": request.headers["Authorization"]})))
    proxied = []
    monkeypatch.setenv("http_proxy", serve(proxied.append))
    outcome = stagewise(f"status --json --api-key K --url {server}")
    assert (json.loads(outcome.printed)["key"], proxied) == ("Bearer K", [])
    for host in "localhost", "LOCALHOST.", "127.0.0.2", "[::1]", "0.0.0.0", "[::]":
        assert _DirectOrProxied()._proxy_for(httpx.URL(f"http://{host}:8000")) is None
    for host in "localhost.test", "127.0.0.1.test":
        assert _DirectOrProxied()._proxy_for(httpx.URL(f"http://{host}:8000"))


def test_the_cluster_token_never_goes_to_the_proxy(serve, monkeypatch, stagewise):
    ring = json.dumps({"stages": [], "max_model_len": 5})
    direct, proxied = [], []

    def recording(seen):
        return serve(lambda request: seen.append(request.headers["Authorization"]) or request.answer(200, ring))

    monkeypatch.setenv("http_proxy", recording(proxied))
    monkeypatch.setattr("stagewise._client._is_this_machine", lambda url: False)
    stagewise(f"cluster drain b --url {recording(direct)}", STAGEWISE_TOKEN="T")
    assert (direct, proxied) == (["Bearer T"], [])


def echo_key(request):
    request.answer(200, json.dumps(request.headers["Authorization"]))


def test_another_tools_key_goes_only_to_the_server_that_it_was_meant_for(serve, monkeypatch):
    """The proxy on loopback stands in for the remote servers."""
    local = serve(echo_key)
    monkeypatch.setenv("http_proxy", serve(echo_key))
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    assert [ApiClient(url, None).get("status") for url in (local, "a.test")] == [None, None]
    monkeypatch.setenv("OPENAI_BASE_URL", "http://a.test/v1/")
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    keys = [ApiClient(url, None).get("status") for url in (local, "a.test", "a.test:81", "b.test")]
    assert keys == ["Bearer vllm", "Bearer openai", None, None]
    assert ApiClient("a.test", "own").get("status") == "Bearer own"


def test_a_redirect_to_another_server_loses_the_key(serve):
    elsewhere = f"http://{serve(echo_key)}/status"
    assert ApiClient(serve(lambda request: request.answer(302, Location=elsewhere)), "key").get("status") is None


def test_health_ignores_proxies(serve, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{serve(saying('ok'))}")
    router = serve(lambda request: request.answer(503, "stage 0 is lost"))
    with pytest.raises(StagewiseError, match="is not serving: stage 0 is lost"):
        _health.check_router(Address.parse(router), https=False)
    with pytest.raises(StagewiseError, match="does not answer"):
        _health.check_router(Address("127.0.0.1", free_port()), https=False)


def test_clients_verify_a_certificate_and_health_does_not(serve, monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=host -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    server = serve(saying("ok"), tls)

    _health.check_router(Address.parse(server), https=True)
    with pytest.raises(StagewiseError, match="CERTIFICATE_VERIFY_FAILED"):
        ApiClient(f"https://{server}", None).get("status")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert ApiClient(f"https://{server}", None).get("status") == "ok"


def test_more_streams_are_open_at_once_than_httpx_allows_by_default(serve):
    streams = 120
    all_open = threading.Barrier(streams, timeout=60)

    def respond(request):
        all_open.wait()
        request.answer(200, "data: {}\n\n")

    client = ApiClient(serve(respond), None)
    with ThreadPoolExecutor(streams) as pool:
        replies = pool.map(lambda _: list(client.events("v1/completions", {})), range(streams))
        assert list(replies) == [[{}]] * streams


def test_the_command_starts_without_importing_httpx():
    code = "import sys, stagewise.cli; assert 'httpx' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
