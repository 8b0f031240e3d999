"""A loopback HTTP server that serves images and receives webhooks."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


@dataclass
class RecordedRequest:
    target: str
    headers: dict
    body: bytes
    received_at: float


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # some test clients disconnect mid-response
            super().handle()

    def do_GET(self):
        self.body = body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(
            RecordedRequest(self.path, dict(self.headers), body, time.monotonic())
        )
        responses = self.server.routes.get(self.path.partition("?")[0], [404])
        response = responses.pop(0) if len(responses) > 1 else responses[0]
        if isinstance(response, bytes):
            self.send_reply(200, response)
        elif isinstance(response, int):
            self.send_reply(response)
        else:
            response(self)

    def do_POST(self):
        self.do_GET()

    def do_HEAD(self):
        self.do_GET()

    def send_reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class StubHttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.routes = {}
        self.requests = []
        self._path_indices = count()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_route(self, *responses, path=None):
        """Return a URL that serves `responses` in order, and then repeats the last response.

        A response is a body, a status code, or a function that takes the request handler.
        """
        path = path or f"/{next(self._path_indices)}.jpg"
        self.routes[path] = list(responses)
        return self.url + path

    def get_requests(self, url):
        return [request for request in self.requests if self.url + request.target == url]


def make_responder(status, body=b"", **headers):
    return lambda handler: handler.send_reply(status, body, **headers)
