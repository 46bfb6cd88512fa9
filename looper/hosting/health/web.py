"""The optional HTTP port: /healthz and /metrics."""

import contextlib
import json
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from http.server import BaseHTTPRequestHandler
from importlib.util import find_spec

from looper.errors import ConfigError
from looper.forks import closed_in_children, skipped_in_children
from looper.hosting.health.hosted import Target
from looper.hosting.health.scrapes import Scrape

_TEXT = "text/plain; charset=utf-8"


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # there it would let two share the port
    request_queue_size = 64

    def __init__(self, hosted: Sequence[Target], scrape: Callable[[], Scrape]) -> None:
        self.hosted, self.metrics = hosted, None
        if find_spec("prometheus_client"):
            from looper.hosting.health.metrics import Metrics

            self.metrics = Metrics(hosted, scrape)
        host, port = hosted[0].settings.health_host, hosted[0].settings.health_port or 0
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), Handler)
        except (OSError, TypeError) as error:
            raise ConfigError(
                f"can't listen on {host} port {port} ({error}); see --health-port and --health-host"
            ) from None

    def answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/healthz":
            # Not the whole report: its errors and keys are not for whoever can reach the port.
            reports = [each.report() for each in self.hosted]
            healthy = all(report.healthy for report in reports)
            loopers = {
                r.name: {"state": r.state, "problems": r.problems}
                | ({"table_paused": True} if r.details.get("table_paused") else {})
                for r in reports
            }
            body = json.dumps({"healthy": healthy, "loopers": loopers}) + "\n"
            return 200 if healthy else 503, "application/json", body.encode()
        if path != "/metrics":
            return 404, _TEXT, b"there are /healthz and /metrics\n"
        if self.metrics is None:
            return 501, _TEXT, b"run: pip install 'looper-worker[metrics]'\n"
        return 200, *self.metrics.page()


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a probe that hung up
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        """Probes would fill the log."""


@contextlib.contextmanager
def listening(hosted: Sequence[Target], scrape: Callable[[], Scrape]) -> Iterator[None]:
    with Server(hosted, scrape) as server, contextlib.ExitStack() as stack:
        # A child that outlived this process would keep the next one from the port.
        closed_in_children(server.socket)
        threading.Thread(
            target=server.serve_forever, args=(0.05,), name="looper-http", daemon=True
        ).start()
        stack.callback(skipped_in_children(server.shutdown))
        yield
