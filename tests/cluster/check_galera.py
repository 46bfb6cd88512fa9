"""What Galera changes, one thing at a time. As root: pytest tests/cluster/check_galera.py"""

import contextlib
import itertools
import json
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError

from looper import (
    Limit,
    Outbox,
    TaskWorker,
    cancel,
    next_for_delivery,
    offload,
    offload_many,
    task,
    task_status,
)
from looper.ledger.flow.gate import Gate
from looper.outbox import inspect
from tests.cluster.network import Network, partition
from tests.cluster.nodes import start_galera
from tests.django.conftest import PRELUDE, django_database
from tests.flow import support as flow
from tests.internals import let_all_lapse
from tests.schedule.test_shared import HOST, stop_and_check_ticks
from tests.support import LEDGER, Database, Mailing, effects, eventually, keys

noted = []


@task
def note(number):
    noted.append(number)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Network() as network:
        yield start_galera(network, tmp_path_factory.mktemp("servers"))


@pytest.fixture
def dbs(nodes):
    """One database, by way of each node."""
    name = nodes[0].new_database().rpartition("/")[2]
    dbs = [Database("mariadb", node.url(name), node) for node in nodes]
    dbs[0].create().execute("CREATE TABLE ballast (id INT PRIMARY KEY)")
    catch_up(dbs)
    yield dbs
    let_all_lapse()
    for db in dbs:
        db.engine.dispose()


def catch_up(dbs):
    for db in dbs:
        db.server.admin("SET wsrep_sync_wait = 1", "SELECT 1")


@contextlib.contextmanager
def ahead_of(behind, db):
    """What the block commits through `db` has yet to be applied on the other node."""
    db.execute("INSERT INTO ballast SELECT seq FROM seq_1_to_100000")
    yield
    assert not behind.execute("SELECT id FROM ballast LIMIT 1"), "it has caught up too soon"


def behind_a_proxy(db):
    """An engine, and a function that sends its new connections to another node."""
    engine, targets = create_engine(db.url), [db]

    @event.listens_for(engine, "do_connect")
    def redirect(_dialect, _record, _args, options):
        options["host"] = targets[-1].server.address

    return engine, targets.append


def at_once(function, items):
    start = threading.Barrier(len(items))

    def call(item):
        start.wait()
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


def test_a_claim_finds_a_row_that_another_node_has_just_committed(dbs):
    a, b, _ = dbs
    assert next_for_delivery(b.engine, "mailings") == []
    with ahead_of(b, a):
        a.add()
    assert len(next_for_delivery(b.engine, "mailings")) == 1


def test_a_waiting_row_that_was_cancelled_on_another_node_is_not_sent(dbs):
    a, b, _ = dbs
    b.add(2)
    claims = next_for_delivery(b.engine, "mailings", limit=2)
    first, second = keys(claims)
    with ahead_of(b, a):
        a.edit(first, scheduled_at=None)
    assert keys(claims) == [second]


def test_a_session_on_another_node_than_its_claim_sees_the_claim(dbs):
    a, b, _ = dbs
    engine, move_to = behind_a_proxy(a)
    assert next_for_delivery(engine, "mailings") == []
    with ahead_of(b, a):
        a.add()
        (claim,) = next_for_delivery(engine, "mailings")
    move_to(b)
    with claim:
        assert claim.session.scalar(text("SELECT count(*) FROM mailings")) == 1
        claim.session.execute(effects.insert().values(mailing_id=claim.key))
    assert b.effects() == b.delivered() == [claim.key]


@pytest.mark.parametrize("then", ["nothing", "statement", "flush", "commit", "nested"])
def test_a_session_that_loses_a_conflict_costs_no_attempt_and_writes_nothing(dbs, then):
    a, b, _ = dbs
    a.add()
    a.execute("INSERT INTO ballast VALUES (1)")
    (claim,) = next_for_delivery(a.engine, Mailing)
    with contextlib.suppress(DBAPIError), claim as row:
        session = claim.session
        session.execute(effects.insert().values(mailing_id=row.id))
        session.execute(text("UPDATE ballast SET id = 2"))
        catch_up(dbs)
        b.execute("UPDATE ballast SET id = 3")
        catch_up(dbs)
        if then == "statement":
            session.execute(text("SELECT 1 FROM ballast"))
        elif then == "flush":
            row.body = "edited"
            session.flush()
        elif then == "commit":
            session.commit()
        elif then == "nested":
            with session.begin_nested():
                session.execute(effects.insert().values(mailing_id=row.id))
    assert a.effects() == a.delivered() == []
    assert a.execute(f"SELECT token, attempts FROM {LEDGER}") == [(None, 0)]


@pytest.mark.parametrize(
    "options",
    [{"limit": Limit(running=1)}, {"group_by": "tenant", "group_limit": Limit(running=1)}],
    ids=["limit", "group_limit"],
)
def test_claims_on_different_nodes_do_not_pass_the_gate_together(dbs, options):
    """Each takes different rows, so that nothing but the gate can set them against each other."""
    flow.make(dbs[0], **options)
    flow.add(dbs[0], [1] * 90)
    boxes = [(db, flow.outbox(where=f"id % 3 = {n}", **options)) for n, db in enumerate(dbs)]
    for _ in range(20):
        (claim,) = itertools.chain(*at_once(lambda each: flow.take(*each, limit=1), boxes))
        flow.deliver(claim)


def test_two_nodes_do_not_book_one_turn_of_a_rate(dbs):
    """The second books its call after the first has read the timetable, and before it writes."""
    a, b, _ = dbs
    box = flow.make(a, limit=Limit(rate=1, per=600))
    assert flow.take(a, box) == []
    ledgers = [inspect(box, db.engine, lambda ledger, _tx: ledger) for db in (a, b)]
    first, second = (Gate(ledger, paced=True) for ledger in ledgers)
    book, booked = first.book, {}

    def book_after_the_other(*args, **kwargs):
        booked.update(second.ledger.run(lambda tx: second.book_more(tx, {2: ""}))[0])
        catch_up(dbs)
        return book(*args, **kwargs)

    first.book = book_after_the_other
    booked.update(first.ledger.run(lambda tx: first.book_more(tx, {1: ""}))[0])
    assert list(booked) == [2]


def test_a_mark_on_another_node_undoes_the_transaction_that_has_the_row_locked(dbs):
    a, b, _ = dbs
    a.add()
    (claim,) = next_for_delivery(b.engine, "mailings")
    with pytest.raises(DBAPIError, match="1213"), a.engine.begin() as application:
        application.execute(text("UPDATE mailings SET body = 'edited'"))
        flow.deliver(claim)
        catch_up(dbs)
    assert a.delivered() == [claim.key]


def test_djangos_transaction_on_another_node_than_its_claim_sees_the_claim(
    dbs, copy, spawn, tmp_path
):
    a, b, _ = dbs
    copy("tests/django/project")
    with open(tmp_path / "settings.py", "a") as settings:
        print(f"DATABASES = {dict(default=django_database(a))!r}", file=settings)
    code = f"""
        import contextlib

        @contextlib.contextmanager
        def fall_behind():
            if threading.current_thread().name.startswith("looper-slot") and not moved:
                moved.append(connection.cursor())
                moved[0].execute("INSERT INTO ballast SELECT seq FROM seq_1_to_100000")
                Owner.objects.create(name="last")
                connection.close()
                connection.settings_dict = dict(connection.settings_dict, HOST=behind)
            yield

        behind, moved, seen = "{b.server.address}", [], []
        Note.objects.create()
        deliver = lambda _: seen.append(Owner.objects.count())
        Worker(database(), outbox(Note), deliver=deliver, atomic=True, context=fall_behind).drain()
        assert moved and seen == [1], seen
    """
    spawn(PRELUDE + textwrap.dedent(code)).ends()


def test_workers_that_start_together_create_and_upgrade_the_ledger(dbs):
    grouped = Outbox("mailings", group_by="id", limit=Limit(running=5))
    for outbox in ["mailings", grouped]:
        dbs[0].add(3)
        found = at_once(lambda db, outbox=outbox: next_for_delivery(db.engine, outbox), dbs)
        assert len({claim.key for (claim,) in found}) == 3
        flow.deliver(*itertools.chain(*found))


def test_offloads_with_one_key_on_every_node_store_one_task(dbs):
    for key in range(30):
        ids = at_once(lambda db, key=key: offload(db.engine, note, args=[key], key=key), dbs)
        assert len(set(ids)) == 1
    assert dbs[0].column("SELECT count(*) FROM looper_tasks") == [30]


def test_a_task_that_has_just_finished_on_another_node_has_freed_its_key(dbs):
    a, b, _ = dbs
    first = offload(a.engine, note, args=[1], key="k")
    catch_up(dbs)
    assert offload(b.engine, note, args=[1], key="k") == first
    with ahead_of(b, a):
        a.execute("UPDATE looper_tasks SET delivered_at = UTC_TIMESTAMP()")
    assert offload(b.engine, note, args=[1], key="k") != first


def test_a_task_that_has_just_been_stored_on_another_node_has_a_status(dbs):
    a, b, _ = dbs
    offload(a.engine, note, args=[1])
    with ahead_of(b, a):
        task_id = offload(a.engine, note, args=[2])
    assert task_status(b.engine, task_id)


def test_the_first_offload_finds_the_tables_that_were_made_on_another_node(dbs):
    a, b, _ = dbs
    engine, move_to = behind_a_proxy(b)
    with engine.begin() as connection:
        move_to(a)
        with ahead_of(b, a):
            pass
        offload(connection, note, args=[1])
    assert b.column("SELECT count(*) FROM looper_tasks") == [1]


def test_a_task_is_either_cancelled_or_run(dbs):
    a, b, _ = dbs
    for n in range(30):
        task_id = offload(a.engine, note, args=[n])
        rivals = [
            lambda: TaskWorker(a.engine).drain().delivered,
            partial(cancel, b.engine, task_id),
        ]
        noted.clear()
        _, cancelled = at_once(lambda call: call(), rivals)
        assert noted == ([] if cancelled else [n])


def test_a_listener_may_still_choose_the_level_of_an_offloads_transaction(dbs):
    engine = dbs[0].engine
    offload(engine, note, args=[1])
    level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(level))
    assert offload(engine, note, args=[2]) and offload_many(engine, note, [(3,)])


def test_offload_many_gives_the_ids_that_each_node_chose(dbs):
    calls = [(n,) for n in range(600)]
    found = at_once(lambda db: offload_many(db.engine, note, calls), dbs)
    catch_up(dbs)
    stored = dict(dbs[0].execute("SELECT id, arguments FROM looper_tasks"))
    for ids in found:
        assert [tuple(json.loads(stored.pop(each))["args"]) for each in ids] == calls


def test_offload_many_gives_the_right_ids_though_their_step_changes_as_a_node_leaves(dbs):
    a, _, c = dbs
    offload(a.engine, note, args=[0])

    event.listen(a.engine, "before_cursor_execute", lambda *_: None)  # or Looper goes past both

    @event.listens_for(a.engine, "after_cursor_execute")
    def lose_a_node(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT"):
            c.server.crash()
            eventually(lambda: a.server.status("cluster_size") == "2")

    ids = offload_many(a.engine, note, [(1,), (2,), (3,)])
    c.server.start()
    assert ids == a.column("SELECT id FROM looper_tasks ORDER BY id")[1:]


def test_schedulers_on_every_node_run_each_tick_once(dbs, spawn, tmp_path):
    (record := tmp_path / "runs").touch()

    def runs(job):
        return [line.split()[1] for line in record.read_text().splitlines() if job in line]

    hosts = [spawn(HOST, db.url) for db in dbs]
    eventually(lambda: len(runs("quick")) > 25, timeout=40)
    stop_and_check_ticks(hosts, runs)


def test_a_node_without_a_majority_is_left_for_the_one_that_the_proxy_now_gives(dbs, nodes):
    a, b, c = dbs
    engine, move_to = behind_a_proxy(c)
    assert next_for_delivery(engine, "mailings") == []
    with partition([a.server.host, b.server.host], [c.server.host]):
        eventually(lambda: not c.server.is_synced())
        move_to(a)
        with contextlib.suppress(DBAPIError):  # 1047, unless the node has hung up
            next_for_delivery(engine, "mailings")
        a.add()
        assert len(next_for_delivery(engine, "mailings")) == 1
    eventually(c.server.is_synced, timeout=60)
