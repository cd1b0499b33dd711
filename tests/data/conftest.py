import http.server
import io
import tarfile
import threading
from contextlib import suppress

import numpy as np
import pytest

from unmask.data import download

TRICKLE_INTERVAL_SECONDS = 0.002


class ScriptedHandler(http.server.BaseHTTPRequestHandler):
    """Answers each request with the next behavior in `server.script`, and afterwards with the file."""

    def do_GET(self):
        self.server.requests.append(self.path)
        behavior = self.server.script.pop(0) if self.server.script else "serve"
        content = self.server.files.get(self.path)
        if content is None:
            behavior = (404, {})
        with suppress(ConnectionError):
            if isinstance(behavior, tuple):
                self.send_headers(*behavior)
            else:
                getattr(self, f"respond_{behavior}")(content)

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def respond_serve(self, content):
        self.send_headers(200, {"Content-Length": len(content)})
        self.wfile.write(content)

    def respond_wrong_bytes(self, content):
        self.respond_serve(b"<html>Please log in</html>")

    def respond_cut(self, content):
        self.send_headers(200, {"Content-Length": len(content)})
        self.wfile.write(content[: len(content) // 2])

    def respond_stall(self, content):
        self.respond_cut(content)
        self.server.stop_event.wait()

    def respond_silence(self, content):
        self.server.stop_event.wait()

    def respond_trickle(self, content):
        self.send_headers(200, {"Content-Length": len(content)})
        while not self.server.stop_event.wait(TRICKLE_INTERVAL_SECONDS):
            self.wfile.write(b"x")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    """A loopback server of `files`, a dictionary from URL paths to contents. It records `requests`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as http_server:
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        http_server.files = {}
        http_server.script = []
        http_server.requests = []
        http_server.stop_event = threading.Event()
        threading.Thread(
            target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        yield http_server
        http_server.stop_event.set()
        http_server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    """Records the delays between download attempts, instead of waiting."""
    recorded = []
    monkeypatch.setattr(download, "sleep", recorded.append)
    return recorded


@pytest.fixture(scope="session")
def cifar_archive(cifar):
    """A CIFAR-10 archive in the official layout, whose test batch repeats the sample images."""
    planes = cifar.pixels.transpose(0, 3, 1, 2).reshape(len(cifar), -1)
    content = np.column_stack([cifar.labels, planes]).astype(np.uint8).tobytes() * (10_000 // len(cifar))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=0) as archive:
        member = tarfile.TarInfo("cifar-10-batches-bin/test_batch.bin")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
