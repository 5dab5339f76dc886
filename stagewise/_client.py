"""HTTP calls to a running server, with errors that a person can act on."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from stagewise_proto.errors import StagewiseError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """What a server or a model says must not drive the terminal."""
    return _CONTROLS.sub("", text)


class Refused(StagewiseError):
    """The server answered with an error status."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self.url = url if "://" in url else f"http://{url}"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def get(self, route: str) -> Any:
        with self._request(route, timeout=10) as response:
            return json.load(response)

    def model(self) -> str:
        with self._request("v1/models", timeout=10) as response:
            return str(json.load(response)["data"][0]["id"])

    def events(self, route: str, body: dict[str, Any], timeout: float | None = None) -> Iterator[dict[str, Any]]:
        with self._request(route, body | {"stream": True}, timeout) as response:
            for line in response:
                if line.startswith(b"data:") and b"{" in line:
                    event = json.loads(line[5:])
                    if "error" in event:
                        raise StagewiseError(printable(event["error"]["message"]))
                    yield event

    @contextlib.contextmanager
    def _request(self, route: str, body: object = None, timeout: float | None = None) -> Iterator[Any]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(f"{self.url}/{route}", data, self._headers)
            with urllib.request.urlopen(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            message = f"{self.url} answered {error.code}. Check --url."
            with contextlib.suppress(ValueError, LookupError, TypeError):
                message = json.load(error)["error"]["message"]
            if error.code == 401:
                message = f"{self.url} refuses the API key. Give the right one with --api-key."
            raise Refused(printable(str(message))) from error
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise StagewiseError(f"Cannot talk to {self.url} ({cause}). Start a server, or set --url.") from error
