"""The FastAPI example, under uvicorn with two processes."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.asyncio.conftest import async_url
from tests.examples.support import never_reuses_keys
from tests.servers import free_port
from tests.support import eventually


class Subscriber(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Hook)
        self.calls = []  # the payload, the time and the client's port
        self.release = threading.Event()

    def times(self, name):
        return [at for payload, at, _ in self.calls if payload["name"] == name]


class Hook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.server.probed_from = self.client_address[1]
        self.answer(200)

    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((payload, time.monotonic(), self.client_address[1]))
        if payload["name"] == "slow":
            self.server.release.wait(60)
        limited = payload["name"] == "limited" and len(self.server.times("limited")) == 1
        self.answer(429 if limited else 200)

    def answer(self, status):
        self.send_response(status)
        self.send_header("Retry-After", "2")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def subscriber():
    with Subscriber() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture
def serve(empty, copy, spawn, subscriber):
    copy("examples/fastapi_webhooks")
    env = {
        "DATABASE_URL": str(async_url(empty.url)),
        "SUBSCRIBER_URL": f"http://127.0.0.1:{subscriber.server_port}/hook",
        "NO_PROXY": "127.0.0.1",
    }
    spawn([sys.executable, "app.py"], env=env).ends()
    port, started = free_port(), []

    def start(workers):
        command = [sys.executable, "-m", "uvicorn", "app:app", "--port", port, "--workers", workers]
        started.append(server := spawn(command, env=env, process_group=0))
        eventually(lambda: server.output.count("Application startup complete") == workers, 60)
        eventually(lambda: "Uvicorn running" in server.output)
        return server, client

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as client:
        yield start
    for server in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def publish(client, name):
    return client.post("/events", json={"name": name}).raise_for_status().json()["id"]


@pytest.mark.only("sqlite", "postgresql")
def test_two_processes_deliver_each_webhook_once_and_stop_cleanly(serve, empty, subscriber):
    server, client = serve(2)
    names = ["limited", "slow", *map(str, range(60))]
    for name in names:
        publish(client, name)
    eventually(lambda: len(subscriber.calls) == len(names) + 1)
    first, second = subscriber.times("limited")
    assert second - first >= 2
    assert "row.failed" not in server.output

    server.terminate()
    eventually(lambda: server.output.count("Waiting for application shutdown") == 2)
    subscriber.release.set()
    assert server.ends().count("Application shutdown complete") == 2
    counts = Counter(payload["name"] for payload, *_ in subscriber.calls)
    assert counts == Counter([*names, "limited"])
    assert empty.column("SELECT id FROM webhooks WHERE delivered_at IS NULL") == []
    assert empty.kind != "sqlite" or never_reuses_keys(empty.name, "webhooks")


@pytest.mark.only("postgresql")
def test_the_app_shares_its_client_and_answers_while_the_database_hangs(serve, empty, subscriber):
    server, client = serve(1)
    publish(client, "first")
    eventually(lambda: empty.column("SELECT id FROM webhooks WHERE delivered_at IS NOT NULL"))
    assert client.get("/subscriber").json() == {"status": 200}
    assert subscriber.probed_from == subscriber.calls[0][2]  # one kept-alive connection

    publish(client, "slow")
    eventually(lambda: subscriber.times("slow"))
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    frozen = [empty.server.process.pid, *empty.column(query)]
    try:
        for pid in frozen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        subscriber.release.set()
        until = time.monotonic() + 1.5  # long enough for the mark and a poll to hang
        while time.monotonic() < until:
            assert client.get("/subscriber").json() == {"status": 200}
    finally:
        for pid in frozen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
    eventually(lambda: not empty.column("SELECT id FROM webhooks WHERE delivered_at IS NULL"))
    server.send_signal(signal.SIGINT)
    assert "Application shutdown complete" in server.ends()


def test_its_own_test_passes_and_leaves_nothing_behind(empty, copy, spawn):
    copy("examples/fastapi_webhooks")
    env = {"DATABASE_URL": str(async_url(empty.url))}
    spawn([sys.executable, "app.py"], env=env).ends()
    assert "1 passed" in spawn([sys.executable, "-m", "pytest", "test_app.py"], env=env).ends()
    assert empty.column("SELECT id FROM webhooks") == []
