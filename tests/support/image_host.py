"""A web server on loopback that serves pictures, well and badly."""

import contextlib
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class ImageHost(ThreadingHTTPServer):
    """Serves one file at /picture, and notes the path and the headers of every request."""

    def __init__(self, file):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.file, self.requests, self.closing = file, [], threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        _, route, *rest = self.path.split("/", 2)
        with contextlib.suppress(OSError):  # The client may hang up at any point.
            getattr(self, f"_{route}", self._missing)(*map(unquote, rest))

    def log_message(self, *_):
        pass

    def _answer(self, status=200, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def _picture(self):
        self._answer(body=self.server.file, content_type="text/plain", set_cookie="seen=1")

    def _missing(self):
        self._answer(404)

    def _redirect(self, target):
        self._answer(302, location=target)

    def _loop(self):
        self._answer(302, location="/loop")

    def _compressed(self):
        self._answer(body=gzip.compress(bytes(1 << 20)), content_encoding="gzip")

    def _announced(self):
        self._answer(content_length=1 << 40)

    def _short(self):
        self._answer(body=self.server.file[:10], content_length=len(self.server.file))

    def _endless(self):
        self._answer()
        while not self.server.closing.is_set():
            self.wfile.write(bytes(1 << 20))

    def _trickle(self):
        self._answer()
        while not self.server.closing.wait(0.02):
            self.wfile.write(b"\0")
