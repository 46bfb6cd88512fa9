"""A worker process under test. It records each handler's start and end in a file of its own."""

import asyncio
import os
import signal
import sys
import time

from looper import AGAIN, Backoff, Looper, Outbox, Worker, current_claim, next_for_delivery
from looper.outbox import ledger, session
from tests.support import effects

url, style, record_path, lease, sabotage = sys.argv[1:]
record = os.open(record_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
outbox = Outbox("mailings", lease=float(lease), max_attempts=4, backoff=Backoff(first=0.1, cap=0.5))

if sabotage == "renewal":
    ledger.Ledger.renew = lambda *_: None
if sabotage == "fencing":
    write = session.write
    session.write = lambda *args: (write(*args)[0], set())  # never finds its claim lost


def note(event, row):
    os.write(record, f"{event} {row.id} {time.time()}\n".encode())


def begin(row):
    """Returns how long the row should take."""
    note("start", row)
    if row.body == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    return float(row.recipient)


def end(row):
    claim = current_claim()
    try:
        if row.body == "poison" or (row.body == "flaky" and claim.attempt == 1):
            raise ValueError(row.body)
        if row.body == "effect":
            claim.session.execute(effects.insert().values(mailing_id=row.id))
    except Exception:
        note("fail", row)
        raise
    note("ok", row)


def deliver(row):
    if seconds := begin(row):
        time.sleep(seconds)
    end(row)


async def deliver_async(row):
    await asyncio.sleep(begin(row))
    await asyncio.to_thread(end, row) if row.body == "effect" else end(row)


def job():
    for claim in (claims := next_for_delivery(url, outbox, limit=20)):
        with claim as row:
            deliver(row)
    return AGAIN if claims else None


if style == "helper":
    Looper().loopme(job, sleep=0.1, backoff=Backoff(first=0.1, cap=0.1))
else:
    handler = deliver_async if style == "async" else deliver
    Worker(url, outbox, deliver=handler, concurrency=8, sleep=0.1).run()
