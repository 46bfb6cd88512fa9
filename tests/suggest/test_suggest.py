"""looper table suggest."""

import json
import re
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from looper.cli import cli
from looper.suggest.survey import draft_for, likely_tables
from tests.suggest.shapes import PAST, POST_OFFICE, SECRET, SHAPES, THEN
from tests.support import deliver_all, utc
from tests.table.support import create, insert

sqlite = pytest.mark.only("sqlite")


@pytest.fixture
def suggest(empty):
    def run(*words, url=empty.url, status=0):
        result = CliRunner().invoke(
            cli, ["table", "suggest", *words], env={"LOOPER_DB": url}, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in words else result.output

    return run


def code_in(output):
    return output[: output.index("\n)\n") + 2]


def declared(code, **names):
    exec(code, names)
    return names["table"]


def options_in(code):
    return [re.sub(r",(  # .*)?$", "", line.strip()) for line in code.splitlines()[4:-1]]


def prose(output):
    return re.sub(r"\n +", " ", output)


def due_in(output):
    return int(re.search(r"(\d+) row\(s\) now", output)[1])


@pytest.fixture(autouse=True)
def away_from_utc(monkeypatch):
    """So that a time without a zone is undecided on SQLite too."""
    monkeypatch.setattr("looper.table.zones.local_zone", lambda: ZoneInfo("Asia/Kolkata"))


@pytest.mark.parametrize("name", SHAPES)
def test_the_printed_declaration_delivers_what_it_counted(empty, suggest, name):
    shape = SHAPES[name]
    shape.create(empty, name)
    output = suggest(name)
    assert options_in(code_in(output)) == shape.declared
    assert [words for words in shape.asked if words not in prose(output)] == []
    assert SECRET not in output
    warned = "only because no mark was found: it DELETES" in code_in(output)
    assert warned == ("and DELETE" in output) == ("delivered=Delete()" in shape.declared)
    assert deliver_all(empty, declared(code_in(output))) == shape.due
    assert due_in(output) == len(shape.due)


def test_numbered_statuses_are_left_blank_so_that_nothing_runs_on_a_guess(empty, suggest):
    POST_OFFICE.create(empty, "post_office_email")
    found = suggest("post_office_email", "--json")
    assert found["due"] is None and "2 (3), 0 (2), 1 (1)" in str(found["evidence"])
    asked = {question["option"] for question in found["undecided"]}
    assert asked == {"delivered", "timezone", "null_is_due", "order_by", "where"}
    with pytest.raises(NameError, match="PENDING"):
        declared(found["code"])
    assert deliver_all(empty, declared(found["code"], PENDING=2, DONE=0)) == POST_OFFICE.due


@sqlite
def test_a_value_for_done_is_not_made_up(empty, suggest):
    create(empty, "mails", "{id}, status VARCHAR(9) DEFAULT 'queued'")
    assert "Flag('status', pending='queued', done=DONE)" in suggest("mails")


@pytest.mark.only("postgresql", "mariadb")
def test_an_enum_shows_the_values_that_no_row_has_yet(empty, suggest):
    status = sa.Column("status", sa.Enum("new", "sent", "bounced", name="state"), nullable=False)
    sent = sa.Column("sent", sa.Enum("0", "1", name="bit_as_text"), nullable=False)
    for column, first in ((status, "new"), (sent, "0")):
        key = sa.Column("id", sa.Integer, primary_key=True)
        sa.Table(f"by_{column.name}", sa.MetaData(), key, column).create(empty.engine)
        insert(empty, f"by_{column.name}", **{column.name: first})
        assert deliver_all(empty, declared(code_in(suggest(f"by_{column.name}")))) == [1]
    assert empty.execute("SELECT status, sent FROM by_status, by_sent") == [("sent", "1")]
    assert "'bounced' (0) are left alone" in prose(suggest("by_status"))


def test_an_undecided_zone_has_both_lines_and_the_count_names_the_one_used(empty, suggest):
    create(empty, "mails", "{id}, send_at {time} NOT NULL, sent_at {time}")
    insert(empty, "mails", send_at=PAST)
    insert(empty, "mails", send_at=str(utc(3600)))
    found = suggest("mails", "--json")
    assert (found["due"], found["assumed_zone"]) == (1, "UTC")
    assert "counted with timezone='UTC'" in found["summary"]
    [question] = [each for each in found["undecided"] if each["option"] == "timezone"]
    line = next(line for line in found["code"].splitlines() if "timezone" in line)
    assert "undecided" in line
    choices = [declared(found["code"].replace(line, each)) for each in question["choices"]]
    assert [choice.status(empty.url).due for choice in choices[:2]] == [1, 2]


def test_a_marks_zone_is_taken_from_the_tables_other_times(empty, suggest):
    now = "(datetime('now', 'localtime'))" if empty.kind == "sqlite" else "CURRENT_TIMESTAMP(6)"
    create(empty, "mails", f"{{id}}, created_at {{time}} DEFAULT {now}, sent_at {{time}}")
    insert(empty, "mails", sent_at=PAST)
    found = suggest("mails", "--json")
    assert "timezone" not in found["code"]
    assert "'sent_at' is written in Asia/Kolkata" in str(found["evidence"]).replace(
        "UTC+05:30", "Asia/Kolkata"
    )


def test_a_zone_that_the_column_shows_is_not_asked_for(db, suggest):
    db.add(2)
    db.add(delivered_at=utc())
    found = suggest("mailings", "--json")
    assert (found["due"], found["assumed_zone"], found["undecided"]) == (2, None, [])
    assert options_in(found["code"]) == [
        "scheduled_at='scheduled_at'",
        "delivered_at='delivered_at'",
    ]


def test_each_line_to_choose_from_can_be_pasted_in(empty, suggest):
    create(
        empty,
        "jobs",
        "{id}, priority INT, locked_at {time}, claim_id INT NOT NULL, cancelled BOOLEAN",
    )
    insert(empty, "jobs", claim_id=0)
    insert(empty, "jobs", claim_id=5, locked_at=PAST, cancelled=True)
    found = suggest("jobs", "--json")
    lines = [c for q in found["undecided"] if q["option"] != "delivered" for c in q["choices"]]
    tables = [declared(f"{found['code'][:-1]}{line}\n)") for line in lines]
    assert [table.status(empty.url).due for table in tables] == [2, 2, 1, 1, 1]


@sqlite
def test_a_time_that_may_be_the_schedule_is_never_passed_over_in_silence(empty, suggest):
    create(empty, "posts", "{id}, embargo {time}, send_date INT, sent BOOLEAN")
    insert(empty, "posts", embargo="2037-01-01 00:00:00", send_date=20370101)
    output = prose(suggest("posts"))
    assert "'embargo' holds times in the future" in output and "scheduled_at='embargo'" in output
    assert "'send_date' is named as a schedule, but holds no times" in output
    assert "'sent' is NULL are taken to wait" in output


@sqlite
def test_a_time_that_every_new_row_gets_is_no_mark(empty, suggest):
    create(empty, "posts", "{id}, published_at {time} DEFAULT CURRENT_TIMESTAMP")
    assert "delivered_at" not in code_in(suggest("posts"))


@pytest.mark.only("postgresql", "mariadb")
def test_a_time_that_the_driver_cannot_decode_is_pointed_out(empty, suggest):
    create(empty, "jobs", "{id}, run_at {time} NOT NULL")
    at = empty.pick(postgresql="infinity", mariadb="2020-00-00")
    with empty.engine.begin() as connection:
        if empty.mysql:
            connection.exec_driver_sql("SET sql_mode = ''")  # or MySQL would store another value
        connection.exec_driver_sql(f"INSERT INTO jobs (run_at) VALUES ('{at}')")
    assert "In 1 sampled rows, 'run_at' does not look like a time" in prose(suggest("jobs"))


def test_a_table_with_no_key_gets_the_remedy_and_no_count(empty, suggest):
    create(empty, "loose", "run_at {time}, body TEXT")
    found = suggest("loose", "--json")
    assert found["due"] is None and "no primary key" in found["obstacles"][0]


@pytest.mark.only("mariadb")
def test_myisam_gets_the_remedy_beside_the_declaration(empty, suggest):
    empty.execute("CREATE TABLE old (id INT PRIMARY KEY, sent BOOL) ENGINE=MyISAM")
    output = prose(suggest("old"))
    assert "Flag('sent')" in output and "ENGINE=InnoDB" in output and "row(s) now" not in output


def test_names_and_values_stay_text(empty, suggest):
    name, column, value = "q'\"\x1b[31m%s:x pwd=1", "\x1b]0;'\\%s:a status", "');\n\x1b[2J\u202e"
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column(column, sa.String(30))
    table = sa.Table(name, sa.MetaData(), *columns)
    table.create(empty.engine)
    for status in ("new", "sent", value):
        empty.execute(table.insert().values({column: status}))
    output = suggest(name)
    assert ascii(value) in output and output.replace("\n", "").isprintable()
    assert deliver_all(empty, declared(code_in(output))) == [1]


@sqlite
@pytest.mark.parametrize("values", [[f"{SECRET} {n}" for n in range(13)], [SECRET * 4]])
def test_a_status_of_many_or_long_values_is_not_shown(empty, suggest, values):
    create(empty, "posts", "{id}, status TEXT")
    for value in values:
        insert(empty, "posts", status=value)
    output = suggest("posts")
    assert SECRET not in output and "'status' may be a status too" in output


def test_only_the_two_ends_of_a_large_table_are_read_but_all_of_it_is_counted(empty, suggest):
    create(empty, "mails", "{id}, status VARCHAR(9)")
    for status, count in (("sent", 1000), ("middle", 5), ("queued", 1200)):
        rows = ", ".join([f"('{status}')"] * count)
        empty.execute(f"INSERT INTO mails (status) VALUES {rows}")
    output = suggest("mails")
    assert "'sent' (1000), 'queued' (1000)" in output and "middle" not in output
    assert due_in(output) == 1200


def test_with_no_table_it_lists_the_likely_ones_and_reads_no_row(db, suggest):
    for name, shape in SHAPES.items():
        create(db, name, shape.columns)
    create(db, "post_office_email", POST_OFFICE.columns)
    create(db, "users", "{id}, email TEXT, status TEXT, created_at {time}, last_sent_at {time}")
    create(db, "looper_tasks", "{id}, scheduled_at {time}, delivered_at {time}")
    listed = {each["table"] for each in suggest("--json")}
    assert listed == {*SHAPES, "post_office_email", "mailings"}
    assert "'mailings': schedule 'scheduled_at', mark 'delivered_at'" in suggest()
    statements = []
    sa.event.listen(db.engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    likely_tables(db.engine)
    reads_rows = re.compile(r"FROM \W?(\w+\W+)?mailings")
    assert statements and not any(map(reads_rows.search, statements))
    draft_for(db.engine, "mailings")
    assert any(map(reads_rows.search, statements))


def test_it_needs_only_the_right_to_read(empty, suggest):
    create(empty, "jobs", "{id}, available_at INT")
    insert(empty, "jobs", available_at=THEN)
    if empty.kind == "sqlite":
        url = f"sqlite:///file:{Path(empty.name).as_posix()}?mode=ro&uri=true"
    else:
        user = f"reader_{empty.name}"
        account = f"'{user}'@'127.0.0.1'" if empty.mysql else user
        empty.execute(f"CREATE USER {account}")
        empty.execute(f"GRANT SELECT ON jobs TO {account}")
        if not empty.mysql:
            empty.execute(f"ALTER ROLE {user} SET default_transaction_read_only = on")
        url = sa.make_url(empty.url).set(username=user).render_as_string()
    with (
        pytest.raises(sa.exc.DBAPIError),
        sa.create_engine(url, poolclass=sa.NullPool).begin() as c,
    ):
        c.exec_driver_sql("DELETE FROM jobs")
    assert [each["table"] for each in suggest("--json", "--db", url)] == ["jobs"]
    assert suggest("jobs", "--json", "--db", url)["due"] == suggest("jobs", "--json")["due"] == 1
    assert sa.inspect(empty.engine).get_table_names() == ["jobs"]


@sqlite
def test_a_mistake_is_one_line(suggest, tmp_path):
    assert "No table here looks like a queue" in suggest()
    assert "no table 'nothing'" in suggest("nothing", status=1)
    assert "--db URL" in suggest(url="", status=2)
    assert "no SQLite file" in suggest(url=f"sqlite:///{tmp_path}/none.db", status=1)
    (tmp_path / "text.db").write_text("not a database" * 20)
    assert "can't use the database" in suggest(url=f"sqlite:///{tmp_path}/text.db", status=1)
