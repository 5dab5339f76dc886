"""Real `stagewise` processes on loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from support.zygote import Forked

COMMAND = (sys.executable, "-P", "-m", "stagewise")


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def cached_tokens(completion):
    return completion["usage"]["prompt_tokens_details"]["cached_tokens"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    def __init__(self, *arguments, command=None, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with the process)
        arguments, env = list(map(str, arguments)), env or {}
        ordinary = command is None and all(name.startswith("STAGEWISE_") for name in env)
        if ordinary and arguments[0] in ("stage", "router"):
            self.process = Forked(arguments, self._log.name, env, str(cwd or Path.cwd()))
        else:
            self.process = subprocess.Popen(
                [*(command or COMMAND), *arguments],
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=os.environ | env,
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output)  # pytest shows it if the test failed.
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def said(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_for(found, 240 if os.environ.get("TEST_DEVICE") else 90)

    def refusal(self):
        """The one message of a command that must fail."""
        assert self.process.wait(120) != 0, self.output
        assert "Traceback" not in self.output
        (message,) = re.findall(r"^Error: (.*)$", self.output, re.MULTILINE)
        return message


class Stage(Process):
    def __init__(self, *flags, port=0, device="cpu", **options):
        super().__init__(
            "stage", "--listen", f"127.0.0.1:{port}", "--threads", 1, "--device", device, *flags, **options
        )

    @property
    def address(self):
        return self.said(r"listening on ([^\s\"]+)[\n\"]")[1]


class Server(Process):
    """A `serve`, `router` or `gateway` command."""

    def __init__(self, *arguments, port=0, **options):
        super().__init__(*arguments, "--port", port, **options)
        self.http = httpx.Client(timeout=200, trust_env=False, limits=httpx.Limits(max_connections=None))

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    @property
    def url(self):
        return self.said(r"Starting at ([^\s\"]+)[\n\"]")[1]

    def ready(self):
        self.said("Serving ")
        self.http.base_url = self.url
        return self

    def complete(self, prompt, max_tokens=8, **options):
        body = {"temperature": 0, "logprobs": 3, "ignore_eos": True, "return_tokens_as_token_ids": True} | options
        response = self.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": max_tokens} | body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete_all(self, prompts, max_tokens=8, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, max_tokens, **options), prompts))

    def status(self):
        return self.http.get("/status").json()

    def wait_until_idle(self):
        def idle():
            status = self.status()
            return not (
                any(group["held"] for group in status["cache_groups"])
                or status["steps_in_flight"]
                or any(status["requests"].values())
            )

        wait_for(idle)


def gateway(routers, *flags, **options):
    urls = ",".join(each if isinstance(each, str) else each.url for each in routers)
    return Server("gateway", "--router", urls, *flags, **options)


def router(model, stages, *flags, dtype="float32", **options):
    addresses = ",".join(stage if isinstance(stage, str) else stage.address for stage in stages)
    return Server("router", model, "--stage", addresses, "--dtype", dtype, *flags, **options)
