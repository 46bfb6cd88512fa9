"""What a cluster needs, as far as one server can show it. `tests/cluster` has the rest."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError, OperationalError

from looper import Limit, next_for_delivery, offload, offload_many, task
from looper.db.dialects import dialect_for
from looper.ledger.flow.gate import Gate
from looper.outbox import inspect
from tests.flow import support as flow
from tests.support import LEDGER, Mailing, eventually


@task
def note(number):
    pass


def gate_notes(db):
    return db.column("SELECT note FROM looper_flow WHERE kind = 'gate'")


@pytest.fixture
def local_locks(empty, monkeypatch):
    empty.execute("SELECT 1")  # or the engine would not know which server it has
    monkeypatch.setattr(dialect_for(empty.engine).flow_ops, "locks_are_local", lambda *_: True)


@pytest.mark.only("mariadb")
@pytest.mark.parametrize("options", [{}, {"group_by": "tenant", "in_order": True}])
def test_where_locks_are_local_each_claim_that_wins_rows_changes_the_gate(
    empty, local_locks, options
):
    box, notes = flow.make(empty, limit=Limit(running=9), **options), []
    flow.add(empty, [1, 2])
    for _ in range(3):
        flow.deliver(*flow.take(empty, box, limit=1))
        notes += gate_notes(empty)
    assert notes[0] != notes[1] == notes[2]


@pytest.mark.only("mariadb")
def test_where_locks_are_local_booking_a_call_changes_the_gate(empty, local_locks):
    box = flow.make(empty, limit=Limit(rate=10))
    assert flow.take(empty, box) == []
    before, gate = gate_notes(empty), inspect(box, empty.engine, lambda it, _: Gate(it, paced=True))
    assert gate.ledger.run(lambda tx: gate.book_more(tx, {1: ""}))[0]
    assert gate_notes(empty) != before


def test_on_one_server_a_claim_only_locks_the_gate(empty):
    box = flow.make(empty, limit=Limit(running=9))
    flow.add(empty, [1])
    flow.deliver(*flow.take(empty, box))
    assert not any(gate_notes(empty))


def lose_conflicts(db, count):
    """The next inserts of tasks fail, as they do when another node has inserted their key."""
    offload(db.engine, note, args=[0])
    db.execute("CREATE TABLE tries (n INT) ENGINE=MEMORY")  # which no rollback undoes
    db.execute(
        "CREATE TRIGGER lose BEFORE INSERT ON looper_tasks FOR EACH ROW BEGIN "
        f"INSERT INTO tries VALUES (1); IF (SELECT count(*) FROM tries) <= {count} THEN "
        "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END IF; END"
    )


@pytest.mark.only("mariadb")
def test_an_offload_that_loses_a_conflict_in_its_own_transaction_is_tried_again(empty):
    lose_conflicts(empty, 3)
    task_id = offload(empty.engine, note, args=[1], key="k")
    assert empty.column("SELECT id FROM looper_tasks ORDER BY id")[1:] == [task_id]


@pytest.mark.only("mariadb")
def test_an_offload_does_not_try_for_ever(empty):
    lose_conflicts(empty, 1000)
    with pytest.raises(DBAPIError, match="1213"):
        offload(empty.engine, note, args=[1])


@pytest.mark.only("mariadb")
def test_a_conflict_in_the_callers_transaction_is_the_callers_to_retry(empty):
    lose_conflicts(empty, 1)
    with pytest.raises(DBAPIError, match="1213"), empty.engine.begin() as connection:
        offload(connection, note, args=[1])


@pytest.mark.only("mariadb")
def test_a_conflict_is_not_taken_for_there_being_no_transaction(empty):
    offload(empty.engine, note, args=[0])

    @event.listens_for(empty.engine, "before_cursor_execute")
    def lose(_connection, _cursor, statement, *_):
        if statement.startswith("RELEASE"):
            raise OperationalError(statement, None, Exception(1213, "Deadlock found"))

    with empty.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("BEGIN")
        with pytest.raises(DBAPIError, match="1213"):
            offload_many(connection, note, [(1,)])


@pytest.mark.only("mariadb")
def test_many_calls_get_their_ids_though_the_step_between_ids_changes(empty):
    offload(empty.engine, note, args=[0])
    event.listen(empty.engine, "before_cursor_execute", lambda *_: None)  # or Looper goes past both

    @event.listens_for(empty.engine, "after_cursor_execute")
    def as_when_a_node_joins(_connection, cursor, statement, *_):
        if statement.startswith("INSERT") and empty.kind == "mariadb":  # MySQL has no Galera
            cursor.connection.cursor().execute("SET auto_increment_increment = 3")

    ids = offload_many(empty.engine, note, [(1,), (2,), (3,)])
    assert ids == empty.column("SELECT id FROM looper_tasks ORDER BY id")[1:]


@pytest.mark.only("mariadb")
def test_a_flush_that_loses_a_deadlock_costs_no_attempt(db):
    db.add()
    db.execute("CREATE TABLE stock (id INT PRIMARY KEY, n INT)")
    db.execute("INSERT INTO stock VALUES (:id, 0)", [{"id": n} for n in range(100)])
    (claim,) = next_for_delivery(db.engine, Mailing)
    waits = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'UPDATE stock%id = 0'"
    with ThreadPoolExecutor(1) as pool, db.engine.connect() as rival:
        rival.execute(text("UPDATE stock SET n = 1 WHERE id > 0"))  # the larger one wins
        rival.execute(text("UPDATE mailings SET body = 'locked'"))
        with contextlib.suppress(DBAPIError), claim as row:
            claim.session.execute(text("UPDATE stock SET n = 2 WHERE id = 0"))
            done = pool.submit(rival.execute, text("UPDATE stock SET n = 1 WHERE id = 0"))
            done.add_done_callback(lambda _: rival.rollback())
            eventually(lambda: db.execute(waits))
            row.body = "edited"
            claim.session.flush()
    eventually(lambda: db.execute(f"SELECT token, attempts FROM {LEDGER}") == [(None, 0)])
    assert db.delivered() == []
