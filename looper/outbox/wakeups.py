"""Hints that a table has changed. They only shorten a sleep: polling still finds every row."""

import contextlib
import select
import threading
import time
from collections.abc import Callable

from sqlalchemy import Connection

from looper.outbox.dialects.base import raw, unescape
from looper.outbox.janitor import hang_up
from looper.outbox.keeper import Keeper
from looper.outbox.ledger import Ledger
from looper.outbox.private import PrivateLink
from looper.outbox.schema import short_name

_SQLITE_POLL_SECONDS = 0.03
_RECHECK_SECONDS = 30


def notify_ddl(ledger: Ledger) -> str | None:
    """The optional trigger that wakes workers on PostgreSQL. None on other databases."""
    table = ledger.sql.table
    if ledger.link.engine.name != "postgresql":
        return None
    quote = table.dialect.quote
    function = quote(table.ledger.schema, "looper_notify")
    events = (
        "INSERT"
        if table.scheduled is None
        else f"INSERT OR UPDATE OF {quote(table.scheduled.name)}"
    )
    trigger = quote(short_name(f"{table.ledger.name}_notify"))
    # Once for each statement: for each row, it would cut the rate of inserts to a third.
    return unescape(
        f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS $$\n"
        "BEGIN PERFORM pg_notify('looper_' || TG_RELID, ''); RETURN NULL; END $$;\n"
        f"CREATE TRIGGER {trigger} AFTER {events} ON {table.name}\n"
        f"FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
    )


def watch(keeper: Keeper, wake: Callable[[], None]) -> Callable[[], None]:
    """Call `wake` when rows may have arrived. Returns the function that ends the watch."""
    over, link = threading.Event(), keeper.ledger.link
    watcher = {"sqlite": _poll_version, "postgresql": _listen}.get(link.engine.name)

    def run() -> None:
        assert watcher and isinstance(link, PrivateLink)
        while not over.is_set():
            pause = 1
            with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
                connection = link.connect()
                stack.callback(hang_up, connection)
                watcher(keeper, connection, wake, over)
                pause = _RECHECK_SECONDS
            over.wait(pause)

    if watcher:
        threading.Thread(target=run, name="looper-wake", daemon=True).start()
    return over.set


def _poll_version(
    keeper: Keeper, connection: Connection, wake: Callable[[], None], over: threading.Event
) -> None:
    version_sql, database, seen = keeper.ledger.sql.version, raw(connection), None
    assert version_sql
    while not over.is_set():
        time.sleep(_SQLITE_POLL_SECONDS)
        with contextlib.suppress(database.OperationalError):  # locked: look again next time
            version = database.execute(version_sql).fetchall()
            if version != seen:
                seen = version
                keeper.claimer.note_write()
                wake()


def _listen(
    keeper: Keeper, connection: Connection, wake: Callable[[], None], over: threading.Event
) -> None:
    ledger, database = keeper.ledger, raw(connection)
    database.autocommit = True
    cursor = database.cursor()
    cursor.execute(
        "SELECT tgrelid FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid "
        "WHERE tgrelid = to_regclass(%s) AND proname = 'looper_notify'",
        [unescape(ledger.sql.table.name)],
    )
    if (found := cursor.fetchone()) is None:
        return
    cursor.execute(f"LISTEN looper_{found[0]:d}")
    wake()
    while not over.is_set():
        if select.select([database.fileno()], [], [], 0.5)[0]:
            wake()
            if ledger.link.engine.driver == "psycopg2":
                database.poll()
                database.notifies.clear()
            else:
                list(database.notifies(timeout=0))
