"""The examples of flow control, each in three processes, against endpoints on loopback."""

import json
import re
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from looper import Outbox
from tests.flow.support import most_in_a_second
from tests.servers import free_port
from tests.support import ROOT, eventually

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.alone]


@pytest.fixture
def serve():
    """Start a server, given a function from a path and a body to a status, headers and a reply."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, headers, reply = answer(self.path, body)
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode() if reply else b"")

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 100

        servers.append(server := Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def create_tables(db, name):
    for statement in re.findall(r"CREATE .*?;", (ROOT / "examples" / name).read_text(), re.S):
        db.execute(statement)


def start_three(spawn, db, name, **env):
    env |= {"DATABASE_URL": db.url, "no_proxy": "127.0.0.1"}
    workers = [spawn([sys.executable, ROOT / "examples" / name], env=env) for _ in range(3)]
    for worker in workers:
        worker.says("loop.started")
    return workers


def stop(workers):
    for worker in workers:
        worker.terminate()
    assert not any("table.unindexed" in worker.ends() for worker in workers)


def test_webhooks(empty, spawn, serve):
    arrivals, refused_at = defaultdict(list), []

    def answer(path, body):
        if path == "/limited" and body == 3 and not refused_at:
            refused_at.append(time.monotonic())
            return 429, {"Retry-After": "2"}, None
        arrivals[path].append((body, time.monotonic()))
        time.sleep(1.5 if path == "/slow" else 0)
        return 204, {}, None

    def add(url, numbers):
        rows = "SELECT :url, n FROM generate_series(CAST(:first AS int), :last) n"
        params = {"url": url, "first": numbers[0], "last": numbers[-1]}
        empty.execute(f"INSERT INTO events (url, body) {rows}", params)

    base = serve(answer)
    create_tables(empty, "ordered_webhooks.py")
    add(f"{base}/flood", range(50_000))
    add(f"{base}/slow", range(1000))
    add(f"http://127.0.0.1:{free_port()}/down", range(1000))
    add(f"{base}/limited", range(10))
    workers = start_three(spawn, empty, "ordered_webhooks.py")
    others, added_at = [f"/other{n}" for n in range(10)], []
    for number in range(20):
        added_at.append(time.monotonic())
        for path in others:
            add(base + path, [number])
        time.sleep(0.15)
    eventually(lambda: all(len(arrivals[path]) == 20 for path in others))
    eventually(lambda: len(arrivals["/limited"]) == 10)
    stop(workers)

    for path, events in arrivals.items():
        assert [number for number, _ in events] == list(range(len(events))), path
    assert 100 < len(arrivals["/flood"]) < 50_000 and len(arrivals["/slow"]) > 1
    assert max(at - added_at[number] for path in others for number, at in arrivals[path]) < 1
    assert arrivals["/limited"][3][1] - refused_at[0] >= 2
    assert empty.column("SELECT count(*) FROM looper_events_delivered_at") == [1]  # the one down


def test_mail(empty, spawn, serve):
    requests = []

    def answer(_path, mails):
        requests.append((time.monotonic(), [mail["to"] for mail in mails]))
        time.sleep(0.02)
        results = {"7@": "rejected", "9@": "mailbox full"}
        return 200, {}, [results.get(mail["to"], "sent") for mail in mails]

    create_tables(empty, "mail_batches.py")
    add = "INSERT INTO mails (recipient, body, priority) "
    empty.execute(f"{add} SELECT n || '@', 'offer', 0 FROM generate_series(1, 100000) n")
    workers = start_three(spawn, empty, "mail_batches.py", MAIL_API=serve(answer))
    eventually(lambda: len(requests) > 14)
    empty.execute(f"{add} VALUES ('reset@', 'your link', 9)")
    before = len(requests)
    eventually(lambda: len(requests) > 100)
    stop(workers)

    times, batches = zip(*sorted(requests), strict=True)
    assert most_in_a_second(times) <= 14
    assert 86 / (times[100] - times[14]) >= 13
    assert next(n for n, batch in enumerate(batches) if "reset@" in batch) < before + 4
    # A retry goes in a batch of its own kind.
    assert {len(batch) for batch in batches[:50]} == {50}
    failures = {each.key: each.parked for each in Outbox("mails").failed(empty.engine)}
    assert failures == {7: True, 9: False}
    sent = [to for batch in batches for to in batch if to not in ("7@", "9@")]
    marked = empty.column("SELECT recipient FROM mails WHERE delivered_at IS NOT NULL")
    assert sorted(sent) == sorted(marked)
