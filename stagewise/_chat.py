"""`stagewise chat`: a streaming terminal client for any OpenAI-compatible server."""

import contextlib
import sys

from stagewise._client import Client, printable
from stagewise_proto.errors import StagewiseError

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Chat:
    def __init__(self, client: Client, system_prompt: str | None) -> None:
        self._client, self.model = client, client.model()
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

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
            events = self._client.events("v1/chat/completions", {"model": self.model, "messages": messages})
            for delta in (choice["delta"] for event in events for choice in event["choices"]):
                if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                    print(f"{dim}{printable(reasoning)}{plain}", end="", flush=True)
                    reasoned = True
                if content := delta.get("content"):
                    print("\n\n" * (reasoned and not reply) + printable(content), end="", flush=True)
                    reply += content
        print()
        self._messages = [*messages, {"role": "assistant", "content": reply}]
