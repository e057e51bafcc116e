"""The stable port. It stays open while no model is behind it, and says why."""

import json
import select
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from gatelab.backends.protocol import PAUSED_HEADER

_MOST_READ = 64 << 20


def error_body(message: str, status: int) -> dict[str, object]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "code": status}}


class _Unavailable(BaseHTTPRequestHandler):
    server: Door
    timeout = 10

    def do_POST(self) -> None:
        # A client that is still sending would see a reset in place of the answer.
        length = self.headers.get("Content-Length", "")
        self.rfile.read(min(int(length), _MOST_READ) if length.isdecimal() else 0)
        body = json.dumps(error_body(self.server.reason, 503)).encode()
        self.send_response(503)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), "Connection": "close"}
        for name, value in (
            headers | ({PAUSED_HEADER: "1", "Retry-After": "5"} if self.server.back_soon else {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        pass


class Door(ThreadingHTTPServer):
    """While a model is ready, its process accepts on this same socket instead."""

    request_queue_size = 1024
    timeout = 0.1
    block_on_close = False

    def __init__(self, host: str, port: int, listening: socket.socket | None = None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.wanted, self.reason, self.back_soon = (host, port), "", True
        super().__init__(self.wanted, _Unavailable, bind_and_activate=not listening)
        if listening:
            self.socket.close()
            self.socket = listening

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own looks the host's name up

    def turn_away(self, name: str, state: str) -> None:
        """Wait a moment for a request. The socket does not block, as the model's process may take it first."""
        self.reason, self.back_soon = f"{name} is not ready ({state}). `gatelab serve` says more.", state != "failed"
        self.socket.setblocking(False)
        if select.select([self], [], [], self.timeout)[0]:
            self.handle_request()

    def handle_error(self, *_: object) -> None:
        pass
