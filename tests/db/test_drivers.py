"""What the drivers' minimum versions are there for. CI also runs these on those versions."""

import pytest
from sqlalchemy import create_engine, event, make_url

from looper import Outbox, Worker
from tests.support import deliver_all


@pytest.mark.only("mariadb")
def test_an_account_with_a_password_works_at_its_first_login(db):
    # MySQL caches a password once it has been used, and later logins take a simpler way.
    account = f"{db.name}@'127.0.0.1'"
    db.server.admin(
        f"CREATE USER {account} IDENTIFIED BY 'secret'", f"GRANT ALL ON {db.name}.* TO {account}"
    )
    url = make_url(db.url).set(username=db.name, password="secret")
    db.add()
    Worker(url.render_as_string(hide_password=False), "mailings", deliver=id).drain()
    assert db.delivered() == [1]


@pytest.mark.only("mariadb")
@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES"])
def test_a_key_stays_text_whatever_a_backslash_means(empty, mode):
    names = ["back\\slash", "ends\\", "it's", "new\nline", 'say "hi"']
    empty.execute(
        "CREATE TABLE notes "
        "(name VARCHAR(20) PRIMARY KEY, scheduled_at DATETIME, delivered_at DATETIME)"
    )
    empty.execute("INSERT INTO notes VALUES (:n, '2020-01-01', NULL)", [{"n": n} for n in names])
    empty.engine.dispose()
    empty.engine = create_engine(empty.url)

    @event.listens_for(empty.engine, "connect", insert=True)
    def set_mode(connection, _record):
        with connection.cursor() as cursor:
            cursor.execute("SET SESSION sql_mode = %s", [mode])

    assert sorted(deliver_all(empty, Outbox("notes", timezone="UTC"))) == names
    assert empty.column("SELECT name FROM notes WHERE delivered_at IS NULL") == []
