"""Tables of any shape, and ways to deliver them that can't hang a test."""

import asyncio
import contextlib
import threading

from sqlalchemy import create_engine, make_url

from looper import Worker, current_claim

PAST = "2020-01-02 03:04:05.678901"
LATER = "2021-06-07 08:09:10.123456"
FUTURE = "2037-01-02 03:04:05.678901"


def create(db, name, columns):
    """Make a table. In `columns`, {id} is a generated key and {time} a time without a zone."""
    key = db.pick(
        sqlite="id INTEGER PRIMARY KEY",
        postgresql="id serial PRIMARY KEY",
        mariadb="id INT AUTO_INCREMENT PRIMARY KEY",
    )
    time = db.pick(sqlite="DATETIME", postgresql="timestamp", mariadb="DATETIME(6)")
    db.execute(f"CREATE TABLE {name} ({columns.format(id=key, time=time)})")


def insert(db, name, count=1, **values):
    placeholders = ", ".join(f":{column}" for column in values)
    statement = f"INSERT INTO {name} ({', '.join(values)}) VALUES ({placeholders})"
    db.execute(statement, [values] * count)


def update(db, name, key, **values):
    changes = ", ".join(f"{column} = :{column}" for column in values)
    db.execute(f"UPDATE {name} SET {changes} WHERE id = :id", values | {"id": key})


def marked(db, name, column="delivered_at"):
    return db.column(f"SELECT id FROM {name} WHERE {column} IS NOT NULL ORDER BY id")


def refuse_mark(db, key, code=None):
    """Have a trigger refuse the mark of one mailing, with this SQLSTATE or error number."""
    head = "CREATE TRIGGER refuse BEFORE UPDATE ON mailings FOR EACH ROW"
    if db.mysql:
        db.execute(
            f"{head} IF NEW.id = {key} THEN SIGNAL SQLSTATE '45000' "
            f"SET MESSAGE_TEXT = 'not this one', MYSQL_ERRNO = {code or 1644}; END IF"
        )
    elif db.kind == "postgresql":
        db.execute(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"RAISE 'not this one' USING ERRCODE = '{code or 'P0001'}'; END $$"
        )
        db.execute(f"{head} WHEN (NEW.id = {key}) EXECUTE FUNCTION refuse()")
    else:
        db.execute(f"{head} WHEN NEW.id = {key} BEGIN SELECT RAISE(ABORT, 'not this one'); END")


def with_setting(url, setting):
    """The URL of a server, changed so that each session starts with `name=value`."""
    url = make_url(url)
    if url.get_backend_name() == "postgresql":
        return url.update_query_dict({"options": f"-c{setting}"}).render_as_string()
    return url.update_query_dict({"init_command": f"SET {setting}"}).render_as_string()


@contextlib.contextmanager
def engine_for(url, **options):
    engine = create_engine(url, **options)
    try:
        yield engine
    finally:
        engine.dispose()


def drain(worker, timeout=20):
    """`worker.drain()`, which fails the test if it has to be stopped."""
    overdue = threading.Event()

    def stop():
        overdue.set()
        worker.stop()

    timer = threading.Timer(timeout, stop)
    timer.start()
    try:
        counts = worker.drain()
    finally:
        timer.cancel()
    assert not overdue.is_set(), f"drain() was still going after {timeout} s"
    return counts


def send_all(bind, table, then=lambda row: None, **options):
    """Drain with a worker that calls `then` on each row. Returns the keys, once for each call."""
    sent = []

    def deliver(row):
        sent.append(current_claim().key)
        then(row)

    drain(Worker(bind, table, deliver=deliver, **options))
    return sent


def raising(error, *args):
    def deliver(row):
        raise error(*args)

    return deliver


class Together:
    """An async handler that holds its rows until `count` are running, and then calls `then`."""

    def __init__(self, count, then=lambda row: None):
        self.sent = []
        self._count, self._then = count, then
        self._all_started = asyncio.Event()

    async def deliver(self, row):
        self.sent.append(current_claim().key)
        if len(self.sent) >= self._count:
            self._all_started.set()
        await self._all_started.wait()
        self._then(row)
