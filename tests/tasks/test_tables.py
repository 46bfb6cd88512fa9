"""`looper_tasks`: where it is made, how it is upgraded, and what a snapshot does to a key."""

import contextvars

import pytest
from sqlalchemy import Delete, Update, create_engine, event, inspect, make_url, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from looper import ConfigError, TaskWorker, offload, task, task_status
from tests.support import mailings


@task
def nothing(): ...


def delivered(db):
    return TaskWorker(db, tasks=[nothing]).drain().delivered


def tables_of(db, schema=None):
    return inspect(db.engine).get_table_names(schema)


def drop_index(db, name):
    on_table = " ON looper_tasks" if db.kind in ("mariadb", "mysql") else ""
    db.execute(f"DROP INDEX {name}{on_table}")


@pytest.mark.parametrize("first", ["worker", "offload"])
def test_a_damaged_table_is_upgraded_and_keeps_its_tasks(empty, first):
    offload(empty.url, nothing)
    drop_index(empty, "looper_tasks_key")
    drop_index(empty, "looper_tasks_due")
    empty.execute("ALTER TABLE looper_tasks DROP COLUMN key_lock")
    empty.execute("ALTER TABLE looper_tasks DROP COLUMN created_at")
    if first == "worker":
        assert delivered(empty.url) == 1
    else:
        assert offload(empty.engine, nothing, key=1) == offload(empty.engine, nothing, key=1)
    found = inspect(empty.engine)
    assert {"key_lock", "created_at"} <= {c["name"] for c in found.get_columns("looper_tasks")}
    indexes = {index["name"] for index in found.get_indexes("looper_tasks")}
    assert indexes == {f"looper_tasks_{n}" for n in ("key", "due", "done", "priority", "group")}
    assert delivered(empty.url) == (0 if first == "worker" else 2)


def test_a_key_still_holds_after_its_index_was_dropped(empty):
    offload(empty.url, nothing)
    drop_index(empty, "looper_tasks_key")
    assert offload(empty.engine, nothing, key=1) == offload(empty.engine, nothing, key=1)


@pytest.mark.only("postgresql")
def test_without_the_right_to_upgrade_the_error_has_the_ddl(empty):
    offload(empty.url, nothing)
    drop_index(empty, "looper_tasks_due")
    user = f"u{empty.name}"
    empty.execute(f"CREATE ROLE {user} LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO {user}")
    url = make_url(empty.url).set(username=user)
    with pytest.raises(ConfigError, match="can't upgrade looper_tasks") as refusal:
        delivered(url)
    empty.execute(str(refusal.value).partition("it:\n")[2])
    assert delivered(url) == 1


@pytest.mark.only("mariadb")
def test_looking_for_the_tables_does_not_block_their_creation(empty):
    with empty.engine.connect() as reader, empty.engine.begin() as writer:
        assert task_status(reader, 1) is None
        offload(writer, nothing)
    assert delivered(empty.url) == 1


@pytest.mark.only("mariadb")
def test_a_task_that_finished_after_the_snapshot_leaves_the_transaction_whole(db):
    first = offload(db.url, nothing, key="k")
    with db.engine.begin() as connection:
        if connection.execute(text("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'")).all():
            connection.execute(text("SET SESSION innodb_snapshot_isolation = ON"))
        connection.execute(text("SELECT * FROM looper_tasks")).all()
        connection.execute(mailings.insert().values(body="mine"))
        assert delivered(db.url) == 1
        assert offload(connection, nothing, key="k") != first
    assert len(db.pending()) == 1 and delivered(db.url) == 1


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("chosen_by", ["statement", "listener"])
def test_under_a_requests_search_path_a_task_goes_where_workers_look(empty, chosen_by):
    empty.execute("CREATE SCHEMA tenant")
    path = contextvars.ContextVar("path", default="public")

    def choose(connection):
        connection.exec_driver_sql(f"SET LOCAL search_path = {path.get()}")

    def request():
        path.set("tenant, public")
        with empty.engine.begin() as connection:
            if chosen_by == "statement":
                choose(connection)
            offload(connection, nothing)

    if chosen_by == "listener":
        event.listen(empty.engine, "begin", choose)
    contextvars.copy_context().run(request)
    assert tables_of(empty, "tenant") == []
    assert delivered(empty.engine) == 1


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("used_before", [False, True])
def test_a_search_path_that_hides_the_workers_table_is_refused(empty, used_before):
    empty.execute("CREATE SCHEMA tenant")
    with empty.engine.connect() as connection:
        if used_before:
            offload(connection, nothing)
        connection.execute(text("SET LOCAL search_path = tenant"))
        with pytest.raises(ConfigError, match="search path"):
            offload(connection, nothing)
    assert tables_of(empty, "tenant") == []


@pytest.mark.only("postgresql")
def test_a_schema_with_a_worker_of_its_own_keeps_its_tasks(empty):
    empty.execute("CREATE SCHEMA tenant")
    sessions = sessionmaker(empty.engine)

    @event.listens_for(sessions, "after_begin")
    def choose(session, transaction, connection):
        connection.exec_driver_sql("SET LOCAL search_path = tenant")

    assert delivered(sessions) == 0
    with sessions.begin() as session:
        offload(session, nothing)
    offload(sessions, nothing)
    assert delivered(sessions) == 2
    assert tables_of(empty) == []


@pytest.mark.parametrize("tells_writes_by", ["flushing", "statement"])
def test_a_session_that_reads_from_a_replica_stores_on_the_primary(
    empty, tmp_path, tells_writes_by
):
    replica = create_engine(f"sqlite:///{tmp_path}/replica.db")

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            signs = {"flushing": self._flushing, "statement": isinstance(clause, Update | Delete)}
            return empty.engine if signs[tells_writes_by] else replica

    sessions = sessionmaker(class_=Routing)
    for session in (sessions(), scoped_session(sessions)):
        offload(session, nothing)
        session.rollback()
        offload(session, nothing)
        session.commit()
    offload(sessions, nothing)
    assert delivered(sessions) == 3
    assert not (tmp_path / "replica.db").exists()
