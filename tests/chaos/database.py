"""The faults that each database needs its own SQL for."""

import contextlib

from sqlalchemy import make_url, text
from sqlalchemy.exc import DBAPIError

TRIGGER_SECONDS = 0.02  # for each row, so that the statement timeout refuses a large set of marks


def with_statement_timeout(db, seconds):
    """The database's URL, with a limit on each statement if the server has one for writes."""
    limits = {
        "postgresql": {"options": f"-c statement_timeout={round(seconds * 1000)}"},
        "mariadb": {"init_command": f"SET max_statement_time = {seconds:.3f}"},
    }
    return make_url(db.url).update_query_dict(limits.get(db.kind, {})).render_as_string()


def create_slow_trigger(db, event):
    """It is made once and then switched, because DDL would queue behind a frozen worker."""
    switch = "CREATE TABLE slowdown (active INTEGER)"
    head = f"CREATE TRIGGER slow BEFORE {event} ON mailings FOR EACH ROW"
    deletes = event == "DELETE"
    row, marks = ("OLD", "TRUE") if deletes else ("NEW", "NEW.delivered_at IS NOT NULL")
    statements = db.pick(
        postgresql=[
            switch,
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
            f"'BEGIN PERFORM pg_sleep({TRIGGER_SECONDS}) FROM slowdown; RETURN {row}; END'",
            f"{head} EXECUTE FUNCTION slow()",
        ],
        # Here the switch is a named lock. A trigger that reads a table can lock its rows.
        mariadb=[
            f"CREATE TRIGGER slow BEFORE {event.split()[0]} ON mailings FOR EACH ROW "
            f"IF {marks} AND IS_USED_LOCK(database()) IS NOT NULL "
            f"THEN DO SLEEP({TRIGGER_SECONDS}); END IF"
        ],
        # SQLite can't sleep, and takes a few milliseconds over this.
        sqlite=[switch, f"{head} BEGIN SELECT length(randomblob(1000000)) FROM slowdown; END"],
    )
    for statement in statements:
        db.execute(statement)


@contextlib.contextmanager
def slow_marks(db, write):
    """Switch the trigger on. `write` runs a statement once the database can take it."""
    if not db.mysql:
        write("INSERT INTO slowdown VALUES (1)")
        yield
        write("DELETE FROM slowdown")
        return
    with contextlib.ExitStack() as stack:
        # A server that is down has no marks to slow.
        with contextlib.suppress(DBAPIError):
            connection = stack.enter_context(db.engine.connect())
            stack.callback(connection.invalidate)  # the lock goes with the connection
            connection.execute(text("SELECT GET_LOCK(database(), 0)"))
        yield


@contextlib.contextmanager
def read_only(db):
    """Connections made meanwhile are read-only for good, like those left on a demoted primary."""
    setting = {
        "postgresql": f"ALTER DATABASE {db.name} SET default_transaction_read_only",
        "mariadb": "SET GLOBAL tx_read_only",
        "mysql": "SET GLOBAL transaction_read_only",
    }[db.kind]
    db.server.admin(f"{setting} = on")
    try:
        yield
    finally:
        db.server.admin(f"{setting} = off")
        db.engine.dispose()
