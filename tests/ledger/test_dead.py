"""A holder's rows are freed at once if its death is proved, and otherwise by the lease."""

import os
import subprocess
import sys

import pytest

from looper import Outbox, next_for_delivery
from looper.processes import presence
from tests.support import LEDGER, eventually, keys

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives a proof")

HOLDER = """
    import sys, time
    {before}
    from looper import Outbox, next_for_delivery

    claims = next_for_delivery(sys.argv[1], Outbox("mailings", lease=600), limit=2)
    print("holding")
    time.sleep(600)
"""


@pytest.fixture
def holder(db, spawn):
    def start(before="", around=()):
        db.add(2)
        code = "if True:" + HOLDER.format(before=before)
        process = spawn([*around, sys.executable, "-c", code], db.url)
        process.says("holding")
        return process

    return start


def successor(db):
    """What a process that has just started would get."""
    successor.lease += 1  # another outbox, so that it has not looked for the dead yet
    return next_for_delivery(db.engine, Outbox("mailings", lease=successor.lease), limit=10)


successor.lease = 600


def test_a_successor_on_the_same_host_has_the_rows_at_once(db, holder):
    process = holder()
    assert not successor(db)
    process.kill()  # and left as a zombie, as a container's first process may leave it
    claims = eventually(lambda: successor(db))
    assert [(claim.key, claim.attempt) for claim in claims] == [(1, 2), (2, 2)]


@pytest.mark.only("postgresql")
def test_a_row_that_was_locked_at_the_first_look_is_not_left_to_the_lease(db, holder):
    process = holder()
    process.kill()
    process.wait()
    with db.engine.connect() as application:
        application.exec_driver_sql("SELECT 1 FROM mailings WHERE id = 1 FOR UPDATE")
        assert keys(first := next_for_delivery(db.engine, "mailings", limit=10)) == [2]
    assert keys(eventually(lambda: next_for_delivery(db.engine, "mailings"))) == [1] and first


REBOOT = (
    "import pathlib; read = pathlib.Path.read_text; "
    "pathlib.Path.read_text = lambda p, **k: 'other' if p.name == 'boot_id' else read(p, **k)"
)
CLONE = "clock = time.clock_gettime; time.clock_gettime = lambda which: clock(which) + (not which)"
ELSEWHERE = "import socket; socket.gethostname = lambda: 'elsewhere'"


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("before", [REBOOT, CLONE, ELSEWHERE], ids=["boot", "clone", "host"])
def test_a_pid_that_is_free_here_proves_nothing_of_another_boot_or_host(db, holder, before):
    process = holder(before)
    process.kill()
    process.wait()
    assert not successor(db)
    db.expire()
    assert not successor(db)
    db.expire()
    assert keys(successor(db)) == [1, 2]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("own_proc", [["--mount-proc"], []])
def test_a_container_with_the_same_hostname_keeps_its_rows(db, holder, own_proc):
    container = ["unshare", "--pid", "--fork", "--kill-child", *own_proc]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this user can't make a pid namespace")
    holder(around=container)
    (name,) = db.column(f"SELECT DISTINCT holder FROM {LEDGER}")
    assert presence.shown(name) == presence.shown(presence.own_name(0)).rpartition(":")[0] + ":1"
    assert not successor(db)


def test_a_reused_pid_is_told_from_its_first_owner():
    name = presence.own_name(0)
    assert not presence.has_died(name)
    earlier_birth = f"{int(name[-6:-1], 16) ^ 1:05x}"
    assert presence.has_died(f"{name[:-6]}{earlier_birth}0")
    # While its supervisor lives, only that may say so.
    assert not presence.has_died(f"{name[:-6]}{earlier_birth}{os.getppid():x}")
    assert not presence.has_died("host:99999999")  # as earlier releases wrote it


def test_a_name_fits_the_ledger(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "h" * 255)
    assert len(presence.own_name(4_194_304)) == presence.LONGEST_NAME
