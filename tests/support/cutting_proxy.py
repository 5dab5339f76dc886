"""An HTTP proxy that passes for one router, and breaks off every reply after a few batches of tokens."""

import contextlib
import itertools
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from stagewise_router.api.relay.relay_frames import FRAMES_TYPE, JOURNAL_HEADER, FrameKind, FrameReader, frame


class CuttingProxy(ThreadingHTTPServer):
    """Sends each POST to the next of `routers`. It cuts a reply at a random byte, after `most_batches` at most."""

    def __init__(self, routers, most_batches=3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.probed = routers[0]
        self.turns = itertools.cycle(routers)
        self.most_batches = most_batches
        self.generator = random.Random(0)
        self.journals = []  # Those that requests have brought.
        self.http = httpx.Client(timeout=60, trust_env=False)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.http.close()
        super().__exit__()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._forward(self.server.probed, b"")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if length := int(self.headers[JOURNAL_HEADER]):
            self.server.journals.append(body[:length])
        self._forward(next(self.server.turns), body)

    def log_message(self, *_):
        pass

    def _forward(self, router, body):
        request = self.server.http.stream(self.command, router + self.path, headers=dict(self.headers), content=body)
        with contextlib.suppress(ConnectionError), request as response:
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            if response.headers["content-type"] == FRAMES_TYPE:
                self._send_some_frames(response)
            else:
                self.wfile.write(response.read())

    def _send_some_frames(self, response):
        generator, reader = self.server.generator, FrameReader()
        batches_left = generator.randint(1, self.server.most_batches)
        for data in response.iter_raw():
            for kind, payload in reader.feed(data):
                whole = frame(kind, payload)
                # A whole BODY may still pass. The gateway must drop it, since no entry of the journal follows.
                if not batches_left and (kind != FrameKind.BODY or generator.random() < 0.5):
                    self.wfile.write(whole[: generator.randrange(len(whole))])
                    return
                self.wfile.write(whole)
                batches_left -= kind == FrameKind.TOKENS
