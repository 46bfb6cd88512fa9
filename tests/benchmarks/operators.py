"""The page and the repairs on a huge table: python -m tests.benchmarks.operators [DATABASE...]

Ten million rows are due, behind 100,000 that are parked.
"""

import re
import statistics
import sys
import time

from werkzeug.test import Client

from looper import Outbox
from looper.web import app
from tests.benchmarks.footprint import cpu_seconds
from tests.benchmarks.harness import databases, fill, park, rest
from tests.support import LEDGER

ROWS, FAILURES, TAB_SECONDS = 10_000_000, 100_000, 30
TRACE = "Traceback (most recent call last):\\n" + '  File "app.py", line 1\\n' * 30


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def busy_seconds(db):
    """The CPU time of the server's processes or, with no server, of this one."""
    return cpu_seconds(db.server.process.pid) if db.server else time.process_time()


def measure(db):
    park(db.create(), FAILURES)
    own = db.pick(mariadb="concat(:trace, key_1)") or ":trace || key_1"
    db.execute(f"UPDATE {LEDGER} SET error = {own}", {"trace": f"{TRACE}GiveUp: no mailbox u"})
    fill(db, ROWS)
    rest(db)
    outbox = Outbox("mailings")
    client = Client(app((db.engine, outbox), authorize=lambda request: True))
    first, page = timed(lambda: client.get("/mailings/"))
    assert "100,000" in page.text
    visits = []
    for _ in range(5):
        time.sleep(1.5)  # or it would be given the last one's counts
        visits.append(timed(lambda: client.get("/mailings/"))[0])
    yield "the first visit (ms)", first * 1000
    yield "a later visit (ms)", statistics.median(visits) * 1000
    for key in (FAILURES + 500, ROWS):
        yield f"why, row {key:,} (ms)", timed(lambda k=key: outbox.explain(db.engine, k))[0] * 1000

    token = {"csrf": re.search(r'name="csrf" value="([^"]+)"', page.text)[1]}
    client.post("/mailings/watch", data=token)
    before = busy_seconds(db)
    for _ in range(TAB_SECONDS // 3):
        time.sleep(3)
        assert client.post("/mailings/watch", data=token).status_code == 200
    yield "an open tab (% of a core)", (busy_seconds(db) - before) / TAB_SECONDS * 100

    for name, call in {
        "group by error": lambda: outbox.errors(db.engine)[0].parked,
        "discard by error": lambda: outbox.discard(db.engine, error="no mailbox"),
        "retry by error": lambda: outbox.retry(db.engine, error="no mailbox", discarded=True),
    }.items():
        seconds, count = timed(call)
        assert count == FAILURES
        yield f"{name} (s)", seconds


if __name__ == "__main__":
    with databases() as new:
        for kind in sys.argv[1:] or ["postgresql", "sqlite", "mariadb"]:
            with new(kind) as db:
                for name, value in measure(db):
                    print(f"{kind:12}{name:32}{value:10.1f}", flush=True)
