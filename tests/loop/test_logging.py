"""Logs are visible with no set-up, follow the application's, and leak nothing."""

import os
import re
import traceback

import pytest
from sqlalchemy import text

from looper import Looper, Outbox, Worker, current_claim, log
from tests.support import mailings

FAILS = """
from looper import Looper

looper = Looper()

def work():
    secret = "hunter" + "2"
    looper.stop()
    raise OSError("\\x1b[2Jcannot reach smtp://me:" + secret + "@mail/")

looper.loopme(work)
"""
SET_UPS = {
    "none": ("", "[error] loop.failed"),
    "stdlib": ("import logging; logging.basicConfig()", "ERROR:looper:loop.failed"),
    "structlog": (
        "import structlog as s; s.configure(processors="
        "[s.processors.dict_tracebacks, s.processors.JSONRenderer()])",
        '"event": "loop.failed"',
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_failure_is_logged_with_its_traceback_and_no_secret(spawn, name):
    set_up, expected = SET_UPS[name]
    output = spawn(set_up + FAILS).ends()
    assert (
        expected in output
        and re.search(r'in work|"name": "work"', output)
        and "smtp://me:***@mail/" in output
    )
    assert "hunter2" not in output and "\x1b" not in output


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_stop_the_loop(spawn):
    script = (
        "import sys; sys.stderr = open('/dev/full', 'w')" + FAILS + "sys.stderr = None; print('ok')"
    )
    assert "ok" in spawn(script).ends()


def test_a_database_error_is_reported_without_the_values_in_it(db, logs):
    db.execute("CREATE TABLE names (name VARCHAR(50) PRIMARY KEY)")
    db.execute("INSERT INTO names VALUES ('private')")
    db.add(body="private")

    def deliver(row):
        current_claim().session.execute(text("INSERT INTO names VALUES (:n)"), {"n": row.body})

    Worker(db.engine, mailings, deliver=deliver).drain()
    stored = Outbox(mailings).failed(db.engine)[0].error
    assert "IntegrityError" in stored and "private" not in stored + "".join(logs())


def test_a_handler_gets_the_exception_with_its_cause_and_lines(caplog):
    def work():
        looper.stop()
        try:
            {}["missing"]
        except KeyError as error:
            raise TimeoutError("too slow") from error

    looper = Looper()
    looper.loopme(work)
    [record] = [record for record in caplog.records if record.levelname == "ERROR"]
    kind, error, stack = record.exc_info
    assert kind is TimeoutError and isinstance(error, TimeoutError) and str(error) == "too slow"
    assert isinstance(error.__cause__, KeyError)
    assert traceback.extract_tb(stack)[-1].line.startswith("raise TimeoutError")
    assert not any(frame.f_locals for frame, _ in traceback.walk_tb(stack))


@pytest.mark.parametrize("name", ["none", "stdlib"])
def test_a_line_break_in_an_error_cannot_forge_a_log_line(spawn, name):
    script = SET_UPS[name][0] + FAILS.replace("cannot reach", "\\nFORGED\\rFORGED")
    lines = spawn(script).ends().splitlines()
    assert any("FORGED" in line for line in lines)
    assert not any(line.startswith("FORGED") for line in lines)


def test_failures_along_different_paths_each_get_their_own_traceback():
    def send(way):
        if way:
            raise OSError(f"one way, {way}")
        raise OSError(f"another way, {way}")

    for way in (0, 1, 0, 2):
        with pytest.raises(OSError) as caught:
            send(way)
        assert log.trace(caught.value) == "".join(traceback.format_exception(caught.value)).rstrip()
