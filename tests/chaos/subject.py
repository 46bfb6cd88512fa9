"""A worker process under test. It records each handler's start and end in a file of its own."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

from sqlalchemy import create_engine
from sqlalchemy.exc import DBAPIError

from looper import AGAIN, Backoff, Looper, Worker, current_claim, main, next_for_delivery
from tests.chaos import sabotage
from tests.chaos.shapes import SHAPES
from tests.support import effects

url, shape_name, style, record_path, provider_flag, lease, broken_part = sys.argv[1:]
record = os.open(f"{record_path}-{os.getpid()}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
application = create_engine(url, isolation_level="AUTOCOMMIT", pool_size=8, max_overflow=-1)
shape = SHAPES[shape_name](application.name)
outbox = shape.outbox(lease=float(lease), max_attempts=4, backoff=Backoff(first=0.1, cap=0.5))
leaked = []


def number(row):
    return getattr(row, shape.number.name)


def note(event, row):
    os.write(
        record, f"{event} {number(row)} {time.time()} {getattr(row, 'tenant', None)}\n".encode()
    )


def begin(row):
    """Returns how long the row should take."""
    # The wide worker has to live for a while, to gather tokens. There the row only fails.
    if row.body == "fatal" and style != "wide":
        os.kill(os.getpid(), signal.SIGKILL)
    if row.body == "long":
        # In any other worker, a few of them would take every slot.
        return max(0, float(row.recipient) - time.time()) if style == "wide" else 0
    return float(row.recipient)


def misbehave(row):
    """Do what the run has asked of the next row that the family starts."""
    for kind in ("hang", "hog", "leak", "segfault"):
        try:
            Path(provider_flag).with_name(kind).unlink()
        except FileNotFoundError:
            continue
        while kind == "hang":
            note("alive", row)
            time.sleep(0.02)
        if kind == "hog":
            Path(provider_flag).with_name(f"frozen-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(1000)
        if kind == "segfault":
            ctypes.string_at(0)
        leaked.append(b"x" * 200_000_000)


def write(update):
    """Write as the application. It outlasts any fault, so no attempt is spent on that.

    Returns False if it certainly changed no row.
    """
    may_have_landed = False
    while True:
        try:
            with application.connect() as connection:
                return bool(connection.execute(update).rowcount) or may_have_landed
        except DBAPIError:
            may_have_landed = True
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
            claim.session.execute(effects.insert().values(mailing_id=number(row)))
        if row.body == "scrub":
            write(shape.update(number(row), body="gone", recipient="0.0"))
    except Exception:
        note("fail", row)
        raise
    note("ok", row)


def deliver(row):
    note("start", row)
    if shape.writes_running and not write(shape.running(number(row))):
        note("skip", row)
        return
    if style == "family":
        misbehave(row)
    if seconds := begin(row):
        time.sleep(seconds)
    end(row)


async def deliver_async(row):
    note("start", row)
    if shape.writes_running and not await asyncio.to_thread(write, shape.running(number(row))):
        note("skip", row)
        return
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


if broken_part != "none":
    getattr(sabotage, broken_part)()
if style in ("async", "wide"):  # no one can prove their deaths, so there the lease decides
    socket.gethostname = lambda: f"host-{os.getpid()}"
if style == "family":
    worker = Worker(
        url, outbox, deliver=deliver, concurrency=4, sleep=0.1, timeout=2 * float(lease)
    )
    main(worker, ["--processes", "2", "--max-memory", "200M", "--log-format", "json"])
elif style == "helper":
    Looper().loopme(job, sleep=0.1, backoff=Backoff(first=0.1, cap=0.1))
else:
    handler = deliver if style == "threads" else deliver_async
    slots = 200 if style == "wide" else 8
    Worker(url, outbox, deliver=handler, concurrency=slots, sleep=0.1).run()
