"""looper table, drain and new."""

import contextlib
import functools
import json
import os
import pty
import socket
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from looper import Backoff, Clear, Delete, Flag, GiveUp, Outbox, Postpone, next_for_delivery
from looper.cli import cli
from tests.hosting.conftest import LOOPER
from tests.support import LEDGER, deliver_all, eventually, utc
from tests.table.support import create, insert

M = "mail:Mailer"
sqlite = pytest.mark.only("sqlite")


@pytest.fixture
def table(empty):
    """Run `looper table ...` in this process."""

    def run(*words, name="mailings", status=0):
        url = empty.engine.url.render_as_string(hide_password=False)
        result = CliRunner().invoke(
            cli, ["table", *words, "--table", name], env={"LOOPER_DB": url}, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in words else result.output

    return run


def settle(db, *errors, name="mailings", **options):
    outbox = Outbox(name, backoff=Backoff(first=600), **options)
    claims = next_for_delivery(db.engine, outbox, limit=len(errors))
    for claim, error in zip(claims, errors, strict=True):
        with contextlib.suppress(ValueError), claim:
            raise error


def test_status_counts_each_row_once_and_names_the_holder(db, table):
    db.add(5, at=utc(-9000))
    settle(db, ValueError(), GiveUp("no"), Postpone(600), GiveUp("edited"), GiveUp("deleted"))
    db.add(at=utc(-5000))
    [held] = next_for_delivery(db.engine, "mailings")
    db.edit(4, scheduled_at=utc(-300))
    db.execute("DELETE FROM mailings WHERE id = 5")
    db.add(2)
    db.add(at=utc(30))
    db.add(at=utc(1e6))
    db.add(scheduled_at=None)
    db.add(delivered_at=utc())
    found = table("status", "--json")
    assert 300 <= found.pop("lag") < 400
    holder = f"{socket.gethostname()[:60]}:{os.getpid()}"
    counts = {"due": 3, "scheduled": 3, "running": 1, "retrying": 1, "parked": 1}
    assert (found.pop("unscheduled"), found.pop("filtered")) == (1, 0)
    assert [found.pop(name) for name in ("held", "discarded", "paused")] == [[], 0, False]
    assert found == {"table": "mailings", **counts, "holders": {holder: [6]}, "missing_index": None}
    assert f"{holder}: 6" in table("status")
    only = table("status", "--json", "--where", "id < 3")
    assert ([only[name] for name in counts], only["holders"]) == ([0, 0, 0, 1, 1], {})
    db.expire()
    found = table("status", "--json")
    assert [found[name] for name in counts] == [6, 2, 0, 0, 1]
    held.release()


@sqlite
@pytest.mark.parametrize("hours", [0, 9, -9])
def test_status_reads_every_spelling_of_a_time(db, table, hours):
    zone = timezone(timedelta(hours=hours))
    for seconds in (-600, 600, -1e6, 1e6):
        at = datetime.now(UTC) + timedelta(seconds=seconds)
        naive = at.astimezone(zone).replace(tzinfo=None)
        far = at.astimezone(timezone(timedelta(hours=-11)))
        epoch = int(at.timestamp())
        for value in (str(naive), naive.isoformat(), far.isoformat(), epoch, epoch * 1000):
            db.execute("INSERT INTO mailings (scheduled_at) VALUES (:at)", {"at": value})
    found = table("status", "--json", "--timezone", f"Etc/GMT{-hours:+d}")
    assert (found["due"], found["scheduled"]) == (10, 10) and 1e6 <= found["lag"] < 1e6 + 100


def test_failed_says_when_a_retry_is_due(db, table):
    db.add()
    settle(db, ValueError("no route"))
    assert "retry in " in table("failed")
    db.execute(f"UPDATE {LEDGER} SET held_until = held_until - 1e6")
    assert "  retry due  ValueError: no route" in table("failed")
    assert table("failed", "1").startswith("1: retry due, after 1 attempt(s)")


def test_looking_never_writes_and_the_printed_schema_works(empty, table):
    db = empty.create(indexed=False)
    db.add()
    assert "CREATE INDEX" in table("status")
    assert table("failed", "--json") == []
    ddl = table("schema", "--json")
    assert LEDGER not in sa.inspect(db.engine).get_table_names()
    assert (ddl["trigger"] is not None) == (db.kind == "postgresql")
    printed = table("schema")
    with db.engine.begin() as connection:
        for statement in filter(None, ddl.values()):
            assert f"{statement};" in printed
            connection.exec_driver_sql(statement)
    assert table("status", "--json")["missing_index"] is None
    assert deliver_all(db, "mailings") == [1]


@sqlite
def test_looking_works_while_the_application_holds_the_write_lock(db, table):
    db.add()
    settle(db, ValueError())
    with db.engine.connect() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        assert table("status", "--json")["retrying"] == len(table("failed", "--json")) == 1


def test_failed_lists_rows_and_retry_starts_them_afresh(db, table):
    db.add(3)
    settle(db, ValueError("full \x1b[31m\nmore"), GiveUp("never"), GiveUp("nor this"))
    _, *lines = table("failed").partition("\n\n")[0].splitlines()
    assert [line.split()[:3] for line in lines] == [
        ["2", "1", "parked"],
        ["3", "1", "parked"],
        ["1", "1", "retry"],
    ]
    assert lines[2].endswith(r"ValueError: full \x1b[31m\nmore")
    assert "first 1" in table("failed", "--limit", "1")
    assert "raise error" in (whole := table("failed", "1")) and "never" not in whole
    assert [row["key"] for row in table("failed", "--json")] == [2, 3, 1]

    assert "--all" in table("retry", status=2)
    assert "no failed row '9', 'x'" in table("retry", "9", "x", status=1)
    assert deliver_all(db, "mailings") == []
    assert "1 row" in table("retry", "2")
    assert deliver_all(db, "mailings") == [2]
    assert "2 row" in table("retry", "--all")
    assert deliver_all(db, "mailings") == [1, 3]


@pytest.mark.parametrize(
    "key",
    [
        [(sa.Uuid(), uuid.UUID("a1b2c3d4-0000-4000-8000-00000000abcd"))],
        [(sa.LargeBinary().with_variant(sa.VARBINARY(8), "mysql"), b"\0\xff")],
        [(sa.String(20), "it's,1"), (sa.Integer(), 7), (sa.Date(), date(2027, 1, 2))],
    ],
    ids=["uuid", "binary", "composite"],
)
def test_any_key_can_be_retried_as_it_is_listed(empty, table, key):
    columns = [sa.Column(f"k{n}", kind, primary_key=True) for n, (kind, _) in enumerate(key)]
    jobs = sa.Table("jobs", sa.MetaData(), *columns, sa.Column("state", sa.String(9)))
    jobs.create(empty.engine)
    empty.execute(jobs.insert().values((*(value for _, value in key), "new")))
    flag = Flag("state", pending="new", done="sent")
    settle(empty, GiveUp("no"), name="jobs", scheduled_at=None, delivered=flag)
    words = ["--scheduled-at", "", "--flag", "state", "--pending", "new", "--done", "sent"]
    listed = table("failed", *words, name="jobs").splitlines()[1].split()[0]
    assert len(table("failed", listed, "--json", *words, name="jobs")) == 1
    assert "1 row" in table("retry", listed, *words, name="jobs")
    assert table("status", "--json", *words, name="jobs")["due"] == 1


def test_drains_exit_status_tells_whether_rows_failed(mailer, db):
    db.add(3)
    assert "3 delivered, 0 failed" in (output := mailer("drain", M)) and "\r" not in output
    db.add(body="hopeless")
    assert "1 parked" in mailer("drain", M, status=1)
    mailer.write("mail.py", mailer.read("mail.py"), "print('a banner')")
    assert mailer.json("table", "status", M)["parked"] == 1


@sqlite
def test_a_drain_that_was_stopped_does_not_claim_success(mailer, db, launch):
    db.add(5, body="slow")
    mailer.hold()
    drain = launch("drain", M)
    drain.says("sending")
    drain.terminate()
    drain.says("loop.stopping")
    mailer.release()
    assert "may still be due" in drain.ends(1)


@sqlite
def test_drain_shows_progress_on_a_terminal(mailer, db):
    db.add(30)
    screen, terminal = pty.openpty()
    options = {"cwd": mailer.path, "env": mailer.env, "stdout": subprocess.DEVNULL}
    subprocess.run([*LOOPER, "drain", M], stderr=terminal, check=True, **options)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while more := stream.read(1000):
            shown += more
    assert b"0/30" in shown and b"####]  30/30" in shown


def test_new_writes_a_worker_that_runs_and_overwrites_nothing(project, spawn):
    assert "looper run my_mailer:MyMailer" in project("new", "my-mailer")
    worker = spawn([sys.executable, "my_mailer.py"], env=project.env)
    worker.says("delivering 1: Hello")
    eventually(lambda: project.json("table", "status", "my_mailer:MyMailer")["running"] == 0)
    project("stop", "my_mailer:MyMailer")
    assert "warning" not in worker.ends()
    before = project.read("app.py")
    assert "exists already" in project("new", "app", status=1)
    assert project.read("app.py") == before


@sqlite
def test_a_wrong_column_is_answered_with_the_commands_own_options(db, table):
    output = table("status", "--scheduled-at", "send_at", status=1)
    assert "no column 'send_at'" in output and "--scheduled-at COLUMN" in output
    assert "--scheduled-at" not in table("status", name="nothing", status=1)


def test_retry_says_that_a_rescheduled_row_needs_none(db, table):
    db.add(body="wrong")
    settle(db, GiveUp("no"))
    db.edit(1, scheduled_at=utc(-1))
    assert "Row 1 is due" in table("retry", "1", status=1)
    assert deliver_all(db, "mailings") == [1]


STATUSES = Flag("status", pending=["new", "again"], running=["a", "b"], done="sent", failed="bad")


@pytest.mark.parametrize(
    ("options", "words", "ledger", "due"),
    [
        ({"delivered": Delete()}, "--delete", "looper_jobs_delete", 4),
        ({"delivered": Clear()}, "--clear", "looper_jobs_run_at", 4),
        (
            {"delivered": STATUSES, "null_is_due": True},
            "--flag status --pending new --pending again --running a --running b --done sent "
            "--failed bad --null-is-due",
            "looper_jobs_status",
            3,
        ),
    ],
    ids=["delete", "clear", "statuses"],
)
def test_the_commands_take_every_shape(empty, table, options, words, ledger, due):
    create(empty, "jobs", "n INT NOT NULL, m INT NOT NULL, run_at INT, priority INT, status TEXT")
    empty.execute("CREATE UNIQUE INDEX both_parts ON jobs (n, m)")
    for n, status in enumerate(["new", "new", "again", "a", "b"]):
        insert(empty, "jobs", n=n, m=0, run_at=1, priority=int(n == 1), status=status)
    insert(empty, "jobs", n=9, m=0, status="again")
    common = {"scheduled_at": "run_at", "key": ["n", "m"], "order_by": "priority desc"}
    settle(empty, GiveUp("no"), name="jobs", **common, **options)
    words = [*words.split(), "--scheduled-at=run_at", "--key=n,m", "--order-by=priority desc"]
    jobs = functools.partial(table, name="jobs")

    found = jobs("status", "--json", *words)
    assert (found["due"], found["parked"]) == (due, 1)
    assert found["running"] == (2 if "--running" in words else 0)
    assert [row["key"] for row in jobs("failed", "--json", *words)] == [[1, 0]]
    ddl = jobs("schema", "--json", *words)
    assert ledger in ddl["ledger"] and ledger in sa.inspect(empty.engine).get_table_names()
    assert found["missing_index"] == f"{ddl['index']};" and " DESC" in ddl["index"]
    with empty.engine.begin() as connection:
        connection.exec_driver_sql(ddl["index"])
    assert jobs("status", "--json", *words)["missing_index"] is None
    assert "1 row" in jobs("retry", "1,0", *words)
    delivered = deliver_all(empty, Outbox("jobs", **common, **options))
    assert (delivered[0], len(delivered)) == ((1, 0), due + 1)


def test_a_flags_value_may_be_null_a_truth_or_digits_as_text(empty, table):
    create(empty, "jobs", "{id}, dirty BOOLEAN, code VARCHAR(3)")
    for dirty, code in ((True, "0"), (True, None), (False, "0"), (False, "1")):
        insert(empty, "jobs", dirty=dirty, code=code)

    def due(words):
        return table("status", "--json", "--scheduled-at=", *words.split(), name="jobs")["due"]

    assert due("--flag dirty --pending True --done False") == 2
    assert due("--flag code --pending '0' --pending NULL --done '1'") == 3


@sqlite
def test_options_that_contradict_are_refused_in_the_commands_terms(db, table):
    assert "only one of" in table("status", "--delete", "--clear", status=2)
    assert "need --flag" in table("status", "--failed", "bad", status=2)
    assert "--null-is-due" in table("status", "--clear", "--null-is-due", status=1)
    assert "--key COLUMNS" in table("status", "--key", "body", status=1)


def test_why_discard_and_the_groups_of_errors(db, table):
    db.add(5)
    settle(db, GiveUp("no such user 'a'"), GiveUp("no such user 'b'"), ValueError("down"))
    assert "2       0         GiveUp: no such user *" in table("failed")
    assert [each["parked"] for each in table("failed", "--groups", "--json")] == [2, 0]
    assert "Row 4 is due, and next in line." in table("why", "4")
    found = table("why", "01", "x", "--json", status=1)
    assert [(each["key"], each["state"]) for each in found] == [("01", "parked"), ("x", "missing")]
    assert "Row 5 is due, with 1 row(s) ahead" in table("retry", "5", status=1)
    assert "give either" in table("discard", status=2)
    assert "needs some text" in table("discard", "--error", "", status=2)
    assert table("discard", "--error", "no such user") == "2 row(s) discarded\n"
    assert "1 row(s) discarded" in table("discard", "5", "1", status=1)
    assert [each["key"] for each in table("failed", "--discarded", "--json")] == [1, 2, 5]
    assert table("retry", "--all", "--discarded") == "3 row(s) will be retried\n"
    assert table("failed", "--discarded") == "No discarded rows.\n"
    assert [table(verb)[:7] for verb in ("resume", "pause", "pause")] == [
        "not pau",
        "paused ",
        "already",
    ]
    assert "paused on every host" in table("status") and table("status", "--json")["paused"] is True
    assert table("resume") == "resumed\n"


@sqlite
def test_a_pause_under_other_options_than_the_workers_is_refused(db, table):
    db.add(body="new")
    deliver_all(db, Outbox("mailings", delivered=Flag("body", pending="new", done="sent")))
    assert "use the ledger looper_mailings_body" in table("pause", status=1)


@pytest.mark.only("postgresql")
def test_infinite_times_and_keys_that_are_too_large(db, table):
    db.execute("INSERT INTO mailings (scheduled_at) VALUES ('-infinity'), ('infinity')")
    assert "lag" in table("status") and "beyond the calendar" in table("why", "2")
    assert "has no row 99999999999" in table("why", "99999999999", status=1)


@sqlite
def test_status_counts_the_missing_indexes(empty, table):
    create(empty, "events", "{id}, tenant INT, scheduled_at BIGINT, delivered_at BIGINT")
    assert "An index is missing" in table("status", name="events")
    *_, words, first, second = table("status", "--group-by", "tenant", name="events").splitlines()
    assert words.startswith("Two indexes are missing")
    assert first.startswith("  CREATE INDEX") and second.startswith("  CREATE INDEX")


@sqlite
def test_why_says_when_it_was_not_told_of_order(db, table):
    db.add(2)
    db.add(delivered_at=utc())
    assert "Without --in-order" in table("why", "2")
    assert "Without --in-order" not in table("why", "2", "--in-order") + table("why", "3")
