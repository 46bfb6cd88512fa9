"""A worker process under test. It records each handler's start and end in a file of its own."""

import asyncio
import os
import signal
import sys
import time

from sqlalchemy import create_engine
from sqlalchemy.exc import DBAPIError

from looper import AGAIN, Backoff, Looper, Outbox, Worker, current_claim, next_for_delivery
from tests.support import effects, mailings

url, style, record_path, provider_flag, lease, sabotage = sys.argv[1:]
record = os.open(record_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
outbox = Outbox("mailings", lease=float(lease), max_attempts=4, backoff=Backoff(first=0.1, cap=0.5))
application = create_engine(url, isolation_level="AUTOCOMMIT", pool_size=8, max_overflow=-1)


def break_looper(part):
    """Shows that the checks can fail. Nothing else in the chaos run knows Looper's internals."""
    from looper.delivery import leases, session

    if part == "renewal":
        leases.renew = lambda *_: None
    if part == "fencing":
        write = session.write_outcomes

        def never_lost(*args, **kwargs):
            result = write(*args, **kwargs)
            result.lost.clear()
            return result

        session.write_outcomes = never_lost


def note(event, row):
    os.write(record, f"{event} {row.id} {time.time()}\n".encode())


def begin(row):
    """Returns how long the row should take."""
    note("start", row)
    # The wide worker has to live for a while, to gather tokens. There the row only fails.
    if row.body == "fatal" and style != "wide":
        os.kill(os.getpid(), signal.SIGKILL)
    if row.body == "long":
        # In any other worker, a few of them would take every slot.
        return max(0, float(row.recipient) - time.time()) if style == "wide" else 0
    return float(row.recipient)


def scrub(row):
    """Overwrite the row's content. It outlasts any fault, so no attempt is spent on that."""
    update = mailings.update().where(mailings.c.id == row.id).values(body="gone", recipient="0.0")
    while True:
        try:
            with application.connect() as connection:
                connection.execute(update)
            return
        except DBAPIError:
            application.dispose()  # its connections may be read-only
            time.sleep(0.1)


def end(row):
    claim = current_claim()
    try:
        if os.path.exists(provider_flag):
            raise ConnectionError("the provider is down")
        if row.body in ("poison", "fatal") or (row.body == "flaky" and claim.attempt == 1):
            raise ValueError(row.body)
        if row.body == "effect":
            claim.session.execute(effects.insert().values(mailing_id=row.id))
        if row.body == "scrub":
            scrub(row)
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
    if row.body in ("effect", "scrub"):
        await asyncio.to_thread(end, row)
    else:
        end(row)


def job():
    for claim in (claims := next_for_delivery(url, outbox, limit=20)):
        with claim as row:
            deliver(row)
    return AGAIN if claims else None


if sabotage != "none":
    break_looper(sabotage)
if style == "helper":
    Looper().loopme(job, sleep=0.1, backoff=Backoff(first=0.1, cap=0.1))
else:
    handler = deliver if style == "threads" else deliver_async
    slots = 200 if style == "wide" else 8
    Worker(url, outbox, deliver=handler, concurrency=slots, sleep=0.1).run()
