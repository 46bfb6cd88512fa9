"""Looper changes nothing in the process that hosts it, and works however that is set up."""

import contextlib
import os
import re
import signal
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from sqlalchemy import event, make_url

from looper import Outbox, Worker, next_for_delivery
from looper.cli import cli
from tests import servers
from tests.support import eventually
from tests.table.support import drain, engine_for, send_all

on_servers = pytest.mark.only("postgresql", "mariadb")


def test_importing_and_running_patch_nothing(db, spawn):
    script = """
        import asyncio, gc, signal, socket, sys, threading, warnings
        import pymysql, psycopg, sqlalchemy.orm, structlog

        def state():
            attributes = {
                (module.__name__, name): value
                for module in (warnings, gc, signal, socket, asyncio)
                for name, value in vars(module).items()
            }
            return attributes | {
                "callbacks": list(gc.callbacks),
                "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
                "filters": list(warnings.filters),
                "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook),
                "signals": [signal.getsignal(each) for each in signal.valid_signals()],
            }

        def check(when):
            now = state()
            changed = [name for name, value in before.items() if now[name] != value]
            assert not changed, (when, changed)

        before = state()
        import looper
        looper.Worker, looper.next_for_delivery, looper.TaskWorker, looper.Scheduler
        check("imported")
        with looper.next_for_delivery(sys.argv[1], "mailings")[0]:
            check("in a claim")
        assert looper.Worker(sys.argv[1], "mailings", deliver=id).drain().delivered == 1
        check("drained")
    """
    db.add(2)
    spawn(script, db.url).ends()


@pytest.mark.only("sqlite")
def test_a_library_that_drops_a_coroutine_does_not_park_a_row_that_was_sent(db, handler):
    async def report_usage():
        pass

    def deliver(row):
        report_usage()

    db.add(2)
    with pytest.warns(RuntimeWarning, match="never awaited"):
        counts = drain(Worker(db.engine, "mailings", deliver=handler(deliver)))
    assert (counts.delivered, counts.parked, db.delivered()) == (2, 0, [1, 2])


@pytest.mark.only("sqlite")
def test_a_coroutine_that_a_handler_returns_is_still_awaited(db):
    async def send(row):
        sent.append(row.id)

    db.add(2)
    sent = []
    drain(Worker(db.engine, "mailings", deliver=lambda row: send(row)))
    assert sent == [1, 2] == db.delivered()


def test_workers_that_start_together_leave_the_warning_filters_alone(db):
    def start(_):
        together.wait()
        return len(send_all(db.url, "mailings"))

    db.add(8)
    together, before, added = threading.Barrier(8), list(warnings.filters), set()
    with ThreadPoolExecutor(8) as pool:
        starts = [pool.submit(start, number) for number in range(8)]
        while not all(each.done() for each in starts):
            added |= set(warnings.filters) - set(before)
            time.sleep(0.001)
    assert sum(each.result() for each in starts) == 8
    assert warnings.filters == before
    # One that is there for a moment may silence nothing but what is said to Looper itself.
    assert all(module and module.pattern.startswith("looper") for *_, module, _ in added)


FORK_IN_A_CLAIM = """
    import gc, os, sys
    from looper import Outbox, next_for_delivery

    running, waiting = next_for_delivery(sys.argv[1], "mailings", limit=2)
    with running:
        if child := os.fork():
            os.waitpid(child, 0)
            print("held", Outbox("mailings").status(sys.argv[1]).running)
        else:
            del waiting
            gc.collect()
            if sys.argv[2] == "exits":
                sys.exit()
    if child:
        with waiting:
            pass
"""


@pytest.mark.parametrize("child", ["exits", "runs on"])
def test_a_forked_child_that_leaves_its_parents_claim_settles_nothing(db, spawn, child):
    db.add(2)
    assert "held 2\n" in spawn(FORK_IN_A_CLAIM, db.url, child).ends()
    assert db.delivered() == [1, 2]


def test_a_handlers_children_leave_the_workers_connections_alone(db, spawn):
    script = """
        import gc, multiprocessing, sys
        from looper import Outbox, Worker

        def look():
            gc.collect()
            assert Outbox("mailings").status(sys.argv[1]).running >= 1

        def deliver(row):
            child = multiprocessing.get_context("fork").Process(target=look)
            child.start()
            child.join()
            print("sent", row.id, child.exitcode)

        Worker(sys.argv[1], "mailings", deliver=deliver).drain()
    """
    db.add(3)
    output = spawn(script, db.url).ends(timeout=30)
    assert re.findall(r"^sent .*", output, re.MULTILINE) == ["sent 1 0", "sent 2 0", "sent 3 0"]
    assert db.delivered() == [1, 2, 3] and "database.unavailable" not in output


def sessions(db):
    """How many sessions the database has, apart from the one that asks."""
    return db.column(
        db.pick(
            postgresql="SELECT count(*) - 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND backend_type = 'client backend'",
            mariadb="SELECT count(*) - 1 FROM information_schema.processlist WHERE db = DATABASE()",
        )
    )[0]


@on_servers
def test_a_forked_child_does_not_keep_a_dead_parents_sessions_open(db, spawn):
    script = """
        import os, sys, time
        from looper import next_for_delivery

        with next_for_delivery(sys.argv[1], "mailings")[0]:
            if not os.fork():
                print("child", os.getpid(), "is waiting")
            time.sleep(100)
    """
    db.add()
    parent = spawn(script, db.url)
    parent.says("is waiting")
    child = int(re.search(r"child (\d+)", parent.output)[1])
    try:
        assert sessions(db) > 0
        parent.kill()
        eventually(lambda: sessions(db) == 0)
    finally:
        os.kill(child, signal.SIGKILL)


@on_servers
def test_a_default_socket_timeout_is_no_obstacle(db):
    db.add(2)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(60)
    try:
        with next_for_delivery(db.url, "mailings")[0]:
            pass
        assert send_all(db.url, "mailings") == [2]
    finally:
        socket.setdefaulttimeout(before)
    assert db.delivered() == [1, 2]


def create_notify_trigger(db):
    command = ["table", "schema", "--table", "mailings"]
    schema = CliRunner().invoke(cli, command, env={"LOOPER_DB": db.url}).stdout
    assert "pg_notify" in schema
    with db.engine.begin() as connection:
        connection.exec_driver_sql(schema[schema.index("CREATE OR REPLACE FUNCTION") :])


def test_a_worker_wakes_in_a_process_with_over_1024_open_files(db, spawn):
    script = """
        import os, resource, sys
        from looper import Worker

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard))
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        Worker(sys.argv[1], "mailings", deliver=id, sleep=float(sys.argv[2])).run()
    """
    if db.kind == "postgresql":
        create_notify_trigger(db)
    # MariaDB has no wake-ups. On the others, nothing else could bring these rows in time.
    spawn(script, db.url, 0.02 if db.mysql else 600).says("loop.started")
    for _ in range(2):
        db.add()
        eventually(lambda: not db.pending())
    if db.kind == "postgresql":
        # A listener that fails and starts again wakes the worker too, so see that it lasts.
        listeners = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
        first = eventually(lambda: db.column(f"{listeners} AND state = 'idle'"))
        db.add()
        eventually(lambda: not db.pending())
        assert db.column(listeners) == first


AFTER_MAIN = """
    import sys, threading
    from looper import Backoff, Outbox, Worker, current_claim

    def send(row):
        if row.id == 1 and current_claim().attempt == 1:
            raise OSError("down")

    async def send_async(row):
        send(row)

    def report():
        threading.main_thread().join()
        print("main has returned")

    deliver = send_async if sys.argv[2] == "async" else send
    outbox = Outbox("mailings", backoff=Backoff(first=0))
    worker = Worker(sys.argv[1], outbox, deliver=deliver, concurrency=2, sleep=0.02)
    threading.Thread(target=worker.run).start()
    threading.Thread(target=report).start()
"""


@pytest.mark.parametrize("runner", ["threads", "async"])
def test_a_worker_on_a_thread_goes_on_after_the_main_thread_returns(db, spawn, runner):
    process = spawn(AFTER_MAIN, db.url, runner)
    process.says("main has returned")
    db.add(5000)  # enough for it to claim ahead
    eventually(lambda: not db.pending() or "RuntimeError" in process.output)
    assert "RuntimeError" not in process.output


def test_a_row_running_on_a_daemon_thread_stays_held_while_the_process_exits(db, spawn):
    script = """
        import atexit, sys, threading, time

        @atexit.register  # before Looper's, so it runs after
        def linger():
            print("exiting")
            time.sleep(100)

        from looper import Outbox, Worker

        def deliver(row):
            started.set()
            time.sleep(100)

        started = threading.Event()
        worker = Worker(sys.argv[1], Outbox("mailings", lease=2), deliver=deliver)
        threading.Thread(target=worker.run, daemon=True).start()
        started.wait()
    """
    db.add()
    spawn(script, db.url).says("exiting")
    assert next_for_delivery(db.engine, "mailings") == []
    (entry,) = db.entries()
    eventually(lambda: db.entries()[0].held_until > entry.held_until)


def test_many_outboxes_on_one_engine_share_a_few_connections(db):
    db.add(70)
    opened = []
    with engine_for(db.url) as engine:
        event.listen(engine, "connect", lambda *_: opened.append(1))
        for key in range(1, 71):
            with next_for_delivery(engine, Outbox("mailings", where=f"id = {key}"))[0] as row:
                assert row.id == key
    assert db.pending() == []
    assert 1 <= len(opened) <= 12


@contextlib.contextmanager
def pgbouncer(db):
    """The URL of a PgBouncer that gives all of its clients one server connection in turn."""
    try:
        program = servers.program("pgbouncer")
    except servers.NotInstalled as error:
        pytest.skip(str(error))
    port = servers.free_port()
    (db.server.home / f"{db.name}.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={db.server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
    )
    process = db.server.spawn(program, f"{db.name}.ini")
    try:
        eventually(lambda: servers.listening(port))
        yield make_url(db.url).set(port=port)
    finally:
        process.kill()
        process.wait()


@pytest.mark.only("postgresql")
def test_behind_pgbouncer_the_applications_connections_hear_no_notifications(db):
    create_notify_trigger(db)
    with (
        pgbouncer(db) as url,
        engine_for(url) as application,
        Worker(url, "mailings", deliver=id, sleep=0.05).background(),
    ):
        for _ in range(5):
            db.add()
            eventually(lambda: not db.pending())
        with application.connect() as connection:
            assert connection.exec_driver_sql("SELECT pg_listening_channels()").all() == []
