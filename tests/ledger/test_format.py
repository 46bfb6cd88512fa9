"""What 0.1 stored opens whole, 0.1 can run beside this version, and a ledger is kept up to date."""

import re

import pytest
from sqlalchemy import inspect, make_url

from looper import (
    Backoff,
    ConfigError,
    Flag,
    GiveUp,
    Outbox,
    TaskWorker,
    Worker,
    current_claim,
    next_for_delivery,
    offload,
    task,
    task_status,
)
from tests.support import LEDGER, eventually, utc
from tests.table.support import PAST, create, insert, raising, send_all

servers = pytest.mark.only("postgresql", "mariadb")


def run_out(db, ledger):
    """End every lease and every wait, short of parking."""
    db.execute(f"UPDATE {ledger} SET held_until = held_until - 1e6 WHERE held_until < 1e11")


LEAVE_ROWS = """
    import os, sys
    from looper import Backoff, Flag, GiveUp, Outbox, Postpone, next_for_delivery

    mark = Flag("state", pending="new", done="sent") if sys.argv[2] == "state" else None
    outbox = Outbox("events", delivered=mark, lease=3600, backoff=Backoff(first=3600))
    parked, waiting, postponed, held = next_for_delivery(sys.argv[1], outbox, limit=4)
    with parked:
        raise GiveUp("no such address: é")
    with waiting:
        waiting.fail("provider is down")
    with postponed:
        raise Postpone(3600)
    with held:
        os._exit(0)
"""
SHAPES = {
    "a time mark": ("{id}, delivered_at {time}", "delivered_at"),
    "a creation time": (
        f"{{id}}, delivered_at {{time}}, created_at {{time}} DEFAULT '{PAST}'",
        "delivered_at",
    ),
    "a flag and two keys": (
        "id INT, part VARCHAR(5) DEFAULT 'a', state VARCHAR(5) DEFAULT 'new'",
        "state",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_that_the_release_left_are_as_it_left_them(empty, spawn_old, shape):
    columns, mark = SHAPES[shape]
    key = ", PRIMARY KEY (id, part)" if mark == "state" else ""
    create(empty, "events", f"{columns}, payload TEXT, scheduled_at {{time}}{key}")
    for number in range(1, 6):
        insert(empty, "events", id=number, payload=f"row {number}", scheduled_at=PAST)
    spawn_old(LEAVE_ROWS, empty.url, mark).ends()

    flag = Flag("state", pending="new", done="sent") if mark == "state" else None
    outbox = Outbox("events", delivered=flag, timezone="UTC", lease=1)
    status = outbox.status(empty.engine)
    counts = status.parked, status.retrying, status.scheduled, status.running, status.due
    assert counts == (1, 1, 1, 1, 1)
    parked, waiting = outbox.failed(empty.engine)
    assert (parked.parked, parked.attempts, waiting.parked, waiting.attempts) == (True, 1, False, 1)
    assert "no such address: é" in parked.error and "provider is down" in waiting.error

    runs = []

    def deliver(row):
        runs.append((row.id, current_claim().attempt))

    send_all(empty.engine, outbox, deliver)
    assert runs == [(5, 1)]
    run_out(empty, f"looper_events_{mark}")
    with Worker(empty.engine, outbox, deliver=deliver, sleep=0.02).background():
        eventually(lambda: len(runs) >= 4)
    assert sorted(runs) == [(2, 2), (3, 1), (4, 2), (5, 1)]
    assert outbox.retry(empty.engine, parked.key) == 1
    assert send_all(empty.engine, outbox) == [parked.key]


def test_an_edit_does_not_start_a_row_that_the_release_parked(db, spawn_old):
    script = """
        import sys
        from looper import GiveUp, next_for_delivery

        for claim in next_for_delivery(sys.argv[1], "mailings", limit=3):
            with claim:
                raise GiveUp("no")
    """
    db.add(3)
    spawn_old(script, db.url).ends()
    db.execute("UPDATE mailings SET body = 'removed'")
    db.edit(2, scheduled_at=utc(-30))
    assert send_all(db.engine, "mailings") == [2]


@pytest.fixture
def old_task_tables(empty, spawn_old):
    """On MySQL the release could not create them on first use, so they came from a migration."""
    script = """
        import sys
        from sqlalchemy import MetaData, create_engine

        looper.declare_tasks(metadata := MetaData())
        metadata.create_all(create_engine(sys.argv[1]))
    """
    if empty.kind == "mysql":
        spawn_old(script, empty.url).ends()


TASKS = """
    import sys
    from looper import Backoff, GiveUp, TaskWorker, offload, task

    @task(name="shop.add", backoff=Backoff(first=3600))
    def add(a, b=0):
        if sys.argv[2] == "store":
            raise GiveUp("no") if a == "parked" else OSError("down")
        print("ran", repr(a), b)

    url = sys.argv[1]
    if sys.argv[2] == "store":
        offload(url, add, args=("parked",))
        offload(url, add, args=("waiting",))
        TaskWorker(url).drain()
        offload(url, add, args=(["é", {"n": 1}],), kwargs={"b": 2})
        offload(url, add, args=("later",), delay=3600, key="once")
    else:
        print("id", offload(url, add, args=("again",), key="once"))
        TaskWorker(url).drain()
"""


@pytest.mark.usefixtures("old_task_tables")
def test_tasks_that_the_release_stored_are_run_and_reported(empty, spawn, spawn_old):
    def states():
        return [task_status(empty.engine, number).state for number in (1, 2, 3, 4)]

    spawn_old(TASKS, empty.url, "store").ends()
    assert states() == ["parked", "retrying", "due", "scheduled"]
    output = spawn(TASKS, empty.url, "run", env={"PYTHONUTF8": "1"}).ends()
    said = [line for line in output.splitlines() if line.startswith(("id ", "ran "))]
    assert said == ["id 4", "ran ['é', {'n': 1}] 2"]
    assert states() == ["parked", "retrying", "done", "scheduled"]
    assert "down" in task_status(empty.engine, 2).error


SCHEDULES = """
    import sys
    from looper import Scheduler, cron, every

    class Jobs(Scheduler):
        db = sys.argv[1]

        @every(0.1)
        def often(self):
            print("ran often")

        @cron("@yearly")
        def missed(self):
            print("ran missed")

        @cron("@yearly")
        def ahead(self):
            print("ran ahead")

    Jobs().run()
"""


@pytest.mark.usefixtures("old_task_tables")
def test_schedules_that_the_release_stored_go_on_from_their_rows(empty, spawn, spawn_old):
    rows = "SELECT id, name FROM looper_tasks ORDER BY id"
    old = spawn_old(SCHEDULES, empty.url)
    old.says("ran often")
    old.terminate()
    old.ends()
    stored = empty.execute(rows)
    empty.execute(f"UPDATE looper_tasks SET scheduled_at = '{PAST}' WHERE name LIKE '%.missed'")
    new = spawn(SCHEDULES, empty.url)
    new.says("ran missed")
    eventually(lambda: new.output.count("ran often") >= 3)
    new.terminate()
    output = new.ends()
    assert (output.count("ran missed"), output.count("ran ahead")) == (1, 0)
    assert len(stored) == 3 and empty.execute(rows) == stored


DEPLOYED = """
    import os, sys, time
    from looper import Backoff, GiveUp, Outbox, Worker, current_claim

    url, version, troubled = sys.argv[1:]
    runs = os.open("runs", os.O_WRONLY | os.O_APPEND)

    def deliver(row):
        attempt = current_claim().attempt
        os.write(runs, f"{version} {row.id} {attempt}\\n".encode())
        # Neither version gets on until the other has a row too.
        while len({line.split()[0] for line in open("runs")}) < 2:
            time.sleep(0.01)
        time.sleep(0.002)
        if troubled == "True" and row.id % 10 == 0:
            raise GiveUp("no")
        if troubled == "True" and row.id % 10 == 1 and attempt < 3:
            raise OSError("down")

    outbox = Outbox("mailings", backoff=Backoff(first=0.02))
    Worker(url, outbox, deliver=deliver, concurrency=2, sleep=0.02).run()
"""


@pytest.mark.parametrize("troubled", [False, True], ids=["plain", "with failures"])
def test_the_release_and_this_version_share_a_table(db, spawn, spawn_old, tmp_path, troubled):
    (tmp_path / "runs").touch()
    workers = [
        spawn_old(DEPLOYED, db.url, "old", troubled),
        spawn(DEPLOYED, db.url, "new", troubled),
    ]
    for worker in workers:
        worker.says("loop.started")
    db.add(300)
    parked = list(range(10, 301, 10)) if troubled else []
    outbox = Outbox("mailings")
    eventually(
        lambda: db.pending() == parked and outbox.status(db.engine).parked == len(parked), 60
    )
    for worker in workers:
        worker.terminate()
    for worker in workers:
        assert "claim.lost" not in worker.ends()
    runs = [line.split() for line in (tmp_path / "runs").read_text().splitlines()]
    expected = [(key, 1) for key in range(1, 301)]
    if troubled:
        expected += [(key, attempt) for key in range(1, 301, 10) for attempt in (2, 3)]
    assert sorted((int(key), int(attempt)) for _, key, attempt in runs) == sorted(expected)
    assert {version for version, _, _ in runs} == {"old", "new"}


def test_the_release_respects_what_this_version_left(db, spawn_old):
    def end(row):
        raise GiveUp("no") if row.id == 1 else OSError("down")

    script = """
        import sys
        from looper import Outbox, Worker

        Worker(sys.argv[1], "mailings", deliver=lambda row: print("sent", row.id)).drain()
        print("failed", [each.key for each in Outbox("mailings").failed(sys.argv[1])])
    """
    db.add(2)
    send_all(db.engine, Outbox("mailings", backoff=Backoff(first=3600)), end)
    db.add(2)
    with next_for_delivery(db.engine, "mailings")[0]:
        lines = spawn_old(script, db.url).ends().splitlines()
    assert [line for line in lines if line.startswith(("sent", "failed"))] == [
        "sent 4",
        "failed [1, 2]",
    ]
    assert db.delivered() == [3, 4]


def damage(db, how):
    """Park row 1, leave the ledger unfit for the table, and add a row. Returns that row's key."""
    db.add()
    send_all(db.engine, "mailings", raising(GiveUp, "no such address"))
    if how == "key":
        verb = db.pick(postgresql="ALTER id TYPE", mariadb="MODIFY id")
        db.execute(f"ALTER TABLE mailings {verb} BIGINT")
    else:
        db.execute(f"ALTER TABLE {LEDGER} DROP COLUMN {how}")
    key = 3_000_000_000 if how == "key" else 2
    insert(db, "mailings", id=key, scheduled_at=PAST)
    return key


def still_parked(db):
    (failure,) = Outbox("mailings").failed(db.engine)
    return (failure.key, failure.parked) == (1, True) and "no such address" in failure.error


BRIEF = Outbox("mailings", lease=5)


@pytest.mark.parametrize("column", ["deaths", "replaced", "holder"])
def test_a_ledger_that_lacks_a_column_gets_it(db, column):
    key = damage(db, column)
    assert send_all(db.engine, BRIEF) == [key] == db.delivered()
    assert column in [each["name"] for each in inspect(db.engine).get_columns(LEDGER)]
    assert still_parked(db)


@servers
def test_a_ledger_whose_key_is_too_narrow_is_widened(db):
    key = damage(db, "key")
    assert send_all(db.engine, BRIEF) == [key] == db.delivered()
    assert still_parked(db)


STARTER = """
    import os, sys, time
    from looper import Outbox, Worker

    outbox = Outbox("mailings", lease=5)
    worker = Worker(sys.argv[1], outbox, deliver=lambda row: print("sent", row.id))
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.001)
    worker.drain()
"""


def test_many_that_start_at_once_upgrade_the_ledger_safely(db, spawn, tmp_path):
    key = damage(db, "key" if db.server else "holder")
    db.execute(f"ALTER TABLE {LEDGER} DROP COLUMN deaths")
    workers = [spawn(STARTER, db.url) for _ in range(4)]
    for worker in workers:
        worker.says("ready")
    (tmp_path / "go").touch()
    output = "".join(worker.ends() for worker in workers)
    assert [line for line in output.splitlines() if line.startswith("sent")] == [f"sent {key}"]
    assert db.delivered() == [key] and still_parked(db)


def plain_user(db):
    """The URL of an account that may read and write the table and its ledger, and no more."""
    role = f"u{db.name}"
    account = f"{role}@'127.0.0.1'" if db.mysql else role
    db.execute(f"CREATE USER {account}")
    db.execute(f"GRANT SELECT, UPDATE ON mailings TO {account}")
    db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {LEDGER} TO {account}")
    return make_url(db.url).set(username=role)


@servers
@pytest.mark.parametrize("how", ["deaths", "key"])
def test_a_role_that_may_not_alter_gets_the_ddl_before_any_handler_runs(db, how):
    key = damage(db, how)
    url, sent = plain_user(db), []
    with pytest.raises(ConfigError, match="ALTER TABLE") as raised:
        send_all(url, BRIEF, sent.append)
    assert sent == []
    for statement in re.findall(r"^\s*(ALTER TABLE[^;]*)", str(raised.value), re.MULTILINE):
        db.execute(statement)
    assert send_all(url, BRIEF) == [key] == db.delivered()
    assert still_parked(db)


@servers
def test_a_role_that_may_not_alter_goes_on_with_the_releases_ledger(db, spawn_old):
    script = """
        import sys
        from looper import next_for_delivery

        next_for_delivery(sys.argv[1], "mailings")
    """
    spawn_old(script, db.url).ends()
    db.add(2)
    assert send_all(plain_user(db), BRIEF) == [1, 2] == db.delivered()


@servers
@pytest.mark.usefixtures("old_task_tables")
def test_a_role_that_may_not_alter_goes_on_with_the_releases_tasks(empty, spawn_old):
    script = """
        import sys
        from looper import TaskWorker

        TaskWorker(sys.argv[1], tasks=[]).drain()
    """
    spawn_old(script, empty.url).ends()
    role = f"u{empty.name}"
    account = f"{role}@'127.0.0.1'" if empty.mysql else role
    empty.execute(f"CREATE USER {account}")
    for table in ("looper_tasks", "looper_looper_tasks_delivered_at"):
        empty.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {account}")
    if not empty.mysql:
        empty.execute(f"GRANT USAGE ON looper_tasks_id_seq TO {account}")
    url = make_url(empty.url).set(username=role)
    offload(url, nothing)
    with pytest.raises(ConfigError, match="ADD COLUMN priority"):
        offload(url, nothing, priority=1)
    assert TaskWorker(url, tasks=[nothing]).drain().delivered == 1
    TaskWorker(empty.url, tasks=[nothing]).drain()  # which may, and does
    offload(url, nothing, priority=1)
    assert TaskWorker(url, tasks=[nothing]).drain().delivered == 1


@task
def nothing():
    pass
