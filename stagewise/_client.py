"""Makes HTTP calls to a running server, and turns their failures into errors that a person can act on.

httpx takes a tenth of a second to import, so the commands import this module only when they run.
"""

import contextlib
import ipaddress
import json
import os
import ssl
import urllib.request
from collections.abc import Iterable, Iterator
from typing import Any

import httpx

from stagewise._terminal import printable
from stagewise._variables import VLLM_API_KEY
from stagewise_proto.channels import is_ip
from stagewise_proto.credentials import check_secret
from stagewise_proto.errors import StagewiseError

# How long to wait for a route that answers from memory, such as /status.
_QUERY_TIMEOUT_SECONDS = 10


class RefusedError(StagewiseError):
    """The server answered with an error status."""


class _DirectOrProxied(httpx.BaseTransport):
    """Sends each request on a connection of its own, through a proxy if the environment names one for its URL.

    A request to this machine never goes to a proxy, which would see its key and could not deliver it.

    httpx's own pool looks at every open connection for each request, which is slow with thousands of streams. And its
    own reading of the environment fails on settings that are meant for other programs, such as a SOCKS `ALL_PROXY`.
    """

    def __init__(self, may_use_proxy: bool = True) -> None:
        self._tls = ssl.create_default_context()  # It trusts the system's authorities, where httpx trusts certifi's.
        self._proxies = urllib.request.getproxies() if may_use_proxy else {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Send the request. Its connection closes with the response, so there is nothing else to close."""
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        transport = httpx.HTTPTransport(verify=self._tls, proxy=self._proxy_for(request.url), limits=no_reuse)
        return transport.handle_request(request)

    def _proxy_for(self, url: httpx.URL) -> str | None:
        proxy = self._proxies.get(url.scheme)
        if not proxy or _is_this_machine(url) or urllib.request.proxy_bypass(url.netloc.decode()):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


class ApiClient:
    """A client of a router, or of any other OpenAI-compatible server. Several threads may use it at once."""

    def __init__(self, url: str, api_key: str | None, may_use_proxy: bool = True) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self.url = url if "://" in url else f"http://{url}"
        if api_key is None:
            api_key = _key_of_another_tool(self.url)
        check_secret(api_key, "--api-key")
        self._transport = _DirectOrProxied(may_use_proxy)
        self._headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",  # Compression would hold back the chunks of a stream.
            "Connection": "close",
        }
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def get(self, route: str) -> Any:
        """Return the JSON that the server answers at a route."""
        with self._request("GET", route, timeout=_QUERY_TIMEOUT_SECONDS) as response:
            return json.loads(response.read())

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Send JSON to a route, and return the JSON of its answer, however long that takes."""
        with self._request("POST", route, json.dumps(body)) as response:
            return json.loads(response.read())

    def first_model(self) -> str:
        """Return the name of the first model that the server lists."""
        with self._request("GET", "v1/models", timeout=_QUERY_TIMEOUT_SECONDS) as response:
            return str(json.loads(response.read())["data"][0]["id"])

    def events(self, route: str, body: dict[str, Any], timeout: float | None = None) -> Iterator[dict[str, Any]]:
        """Ask for a streamed reply, and yield its events. `timeout` is the longest silence to put up with."""
        content = json.dumps(body | {"stream": True})
        with self._request("POST", route, content, timeout) as response:
            for line in _lines(response.iter_bytes()):
                if not line.startswith(b"data:") or b"{" not in line:  # It is empty, a comment, or the final [DONE].
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise StagewiseError(printable(event["error"]["message"]))
                yield event

    @contextlib.contextmanager
    def _request(
        self, method: str, route: str, content: str | None = None, timeout: float | None = None
    ) -> Iterator[httpx.Response]:
        """Yield a successful response with its body unread. A body that the block cannot parse is explained too."""
        try:
            # A new httpx client is cheap, and carries no cookie over that would tie requests to one replica.
            with (
                httpx.Client(transport=self._transport, follow_redirects=True, timeout=timeout) as http,
                http.stream(method, f"{self.url}/{route}", content=content, headers=self._headers) as response,
            ):
                if not response.is_success:
                    raise RefusedError(printable(self._explain_refusal(response)))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, ImportError, OSError, ValueError, LookupError, TypeError) as error:
            # httpx raises ImportError for a SOCKS proxy, unless a further package is installed.
            cause = printable(str(error))
            raise StagewiseError(f"Cannot talk to {self.url} ({cause}). Start a server, or set --url.") from error

    def _explain_refusal(self, response: httpx.Response) -> str:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return f"{self.url} refuses the API key. Give the right one with --api-key."
        try:
            return str(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return f"{self.url} answered {response.status_code}. Check --url."


def _is_this_machine(url: httpx.URL) -> bool:
    """Say whether the URL leads to loopback. So does 0.0.0.0, which people copy from a server's --host."""
    if not is_ip(url.host):
        return url.host.removesuffix(".") == "localhost"
    address = ipaddress.ip_address(url.host)
    return address.is_loopback or address.is_unspecified


def _key_of_another_tool(server: str) -> str | None:
    """Return a key from the variables of OpenAI's clients or of vLLM, but only if it was meant for this server."""
    with contextlib.suppress(httpx.InvalidURL):  # The first request explains a bad --url.
        url = httpx.URL(server)
        openai_url = os.environ.get("OPENAI_BASE_URL", "").rstrip("/").removesuffix("/v1")
        if openai_url == server and (key := os.environ.get("OPENAI_API_KEY")):
            return key
        if _is_this_machine(url):  # A server that was started from this environment requires vLLM's key.
            return os.environ.get(VLLM_API_KEY)
    return None


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split a stream at each newline. httpx's `iter_lines` also splits at U+2028 and the like, which JSON may hold."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines
    yield unfinished
