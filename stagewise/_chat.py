"""`stagewise chat`: a streaming terminal client for any OpenAI-compatible server."""

import contextlib
import http.client
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from stagewise_proto.errors import StagewiseError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's output must not drive the terminal.
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Chat:
    def __init__(self, url: str, api_key: str | None, system_prompt: str | None) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self._url = f"{url if '://' in url else f'http://{url}'}/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        with self._request("models") as response:
            self.model = json.load(response)["data"][0]["id"]

    def converse(self) -> None:
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (it gives input() editing and history)
            print(f"Chatting with {self.model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                if line := input("> " if sys.stdin.isatty() else "").strip():
                    try:
                        self.say(line)
                    except StagewiseError as error:
                        print(f"Error: {error}", file=sys.stderr)

    def say(self, text: str) -> None:
        messages, reply, reasoned = [*self._messages, {"role": "user", "content": text}], "", False
        dim, plain = (_DIM, _PLAIN) if sys.stdout.isatty() else ("", "")
        with contextlib.suppress(KeyboardInterrupt):
            for delta in self._deltas(messages):
                if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                    print(f"{dim}{_CONTROLS.sub('', reasoning)}{plain}", end="", flush=True)
                    reasoned = True
                if content := delta.get("content"):
                    print("\n\n" * (reasoned and not reply) + _CONTROLS.sub("", content), end="", flush=True)
                    reply += content
        print()
        self._messages = [*messages, {"role": "assistant", "content": reply}]

    def _deltas(self, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        with self._request("chat/completions", {"model": self.model, "messages": messages, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise StagewiseError(event["error"]["message"])
                    yield from (choice["delta"] for choice in event["choices"])

    @contextlib.contextmanager
    def _request(self, route: str, body: object = None) -> Iterator[Any]:
        try:
            data = None if body is None else json.dumps(body).encode()
            with urllib.request.urlopen(
                urllib.request.Request(f"{self._url}/{route}", data, self._headers)
            ) as response:
                yield response
        except urllib.error.HTTPError as error:
            message = f"{self._url} answered {error.code}. Check --url."
            with contextlib.suppress(ValueError, LookupError, TypeError):
                message = json.load(error)["error"]["message"]
            raise StagewiseError(_CONTROLS.sub("", message)) from error
        except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise StagewiseError(f"Cannot talk to {self._url} ({cause}). Start a server, or set --url.") from error
