"""What the benchmarks share: durable servers, filled tables, and rounds taken in turn."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sqlalchemy import NullPool, create_engine

from tests import servers
from tests.support import Database

BODY = "x" * 100


@contextlib.contextmanager
def databases():
    """Yields a function that opens a new, empty database of a kind for a `with` block."""
    with contextlib.ExitStack() as stack:
        started = {}

        @contextlib.contextmanager
        def new(kind):
            if kind != "sqlite" and kind not in started:
                started[kind] = servers.KINDS[kind](durable=True)
                stack.callback(started[kind].remove)
            with tempfile.TemporaryDirectory() as folder:
                if server := started.get(kind):
                    db = Database(kind, server.new_database(), server)
                else:
                    db = Database(kind, f"sqlite:///{folder}/app.db")
                    db.execute("PRAGMA journal_mode = WAL")  # as huey sets it
                yield db
                db.engine.dispose()
                if server:
                    server.drop_database(db.name)

        yield new


def series(db, rows, step="n", year=2020):
    """SQL for the numbers `n` from 1, and for a time that is `step` milliseconds into the year."""
    mysql_time = f"'{year}-01-01' + INTERVAL {step} * 1000 MICROSECOND"
    return db.pick(
        postgresql=(
            f"generate_series(1, {rows}) n",
            f"timestamp '{year}-01-01' + {step} * interval '1 ms'",
        ),
        mariadb=(f"(SELECT seq AS n FROM seq_1_to_{rows}) s", mysql_time),
        # MySQL has no sequence tables, and stops a recursive query at 1,000 rows.
        mysql=(
            f"JSON_TABLE(concat('[0', repeat(',0', {rows - 1}), ']'), "
            "'$[*]' COLUMNS (n FOR ORDINALITY)) s",
            mysql_time,
        ),
        sqlite=(
            "(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL "
            f"SELECT n + 1 FROM s WHERE n < {rows}) SELECT n FROM s)",
            f"strftime('%Y-%m-%d %H:%M:%f000', '{year}-01-01', ({step} / 1000.0) || ' seconds')",
        ),
    )


def fill(db, rows, *, delivered=False, equal=False, year=2020):
    """Insert rows of 100 bytes, a millisecond apart unless `equal`."""
    numbers, at = series(db, rows, "0" if equal else "n", year)
    db.execute(
        "INSERT INTO mailings (body, scheduled_at, delivered_at) "
        f"SELECT '{BODY}', {at}, {at if delivered else 'NULL'} FROM {numbers}"
    )


def rest(db):
    """Leave the server with fresh statistics and no writing still to do from the filling."""
    statements = db.pick(
        postgresql=["VACUUM ANALYZE", "CHECKPOINT"],
        mariadb=["ANALYZE TABLE mailings", "FLUSH TABLES mailings FOR EXPORT", "UNLOCK TABLES"],
        sqlite=["PRAGMA wal_checkpoint(TRUNCATE)"],
    )
    engine = create_engine(db.url, isolation_level="AUTOCOMMIT", poolclass=NullPool)
    with engine.connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def park(db, rows):
    """Put rows that have been given up on at the head of the queue."""
    from looper import next_for_delivery
    from tests.support import LEDGER

    fill(db, rows, year=2019)
    rest(db)
    isolated(_claim_and_die, db.url, rows)
    db.execute(f"UPDATE {LEDGER} SET token = NULL, held_until = 1e12, error = '{'e' * 500}'")
    assert not next_for_delivery(db.engine, "mailings")


def _claim_and_die(url, rows):
    from looper import next_for_delivery
    from tests.internals import let_all_lapse

    held = [next_for_delivery(url, "mailings", limit=1000) for _ in range(rows // 1000)]
    let_all_lapse()
    return len(held)


def isolated(function, *args, **kwargs):
    """Call a function in a new process, so that no contender inherits another's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def plain_url(url):
    return url.replace("+psycopg", "")


def main(groups, unit):
    """Run groups of contenders, and print each median with its ratio to the group's first.

    `groups` maps a name to a kind of database and `{contender: function(db)}`.
    """
    parser, names = argparse.ArgumentParser(), "; ".join(groups).replace("%", "%%")
    parser.add_argument("groups", nargs="*", help=f"words to look for in: {names}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only contenders with this in their name")
    parser.add_argument("--json", type=Path, help="also write the medians here")
    args = parser.parse_args()
    medians = {}
    with databases() as new:
        for group, (kind, contenders) in groups.items():
            if args.groups and not any(word in group for word in args.groups):
                continue
            results = {name: [] for name in contenders if args.only in name}
            for _ in range(args.rounds):
                for name, values in results.items():
                    with new(kind) as db:
                        values.append(contenders[name](db))
            medians[group] = {name: statistics.median(v) for name, v in results.items()}
            print(f"\n{group} ({unit}; median, ratio to the first, range)")
            for name, median in medians[group].items():
                ratio = median / (next(iter(medians[group].values())) or float("nan"))
                spread = f"{_number(min(results[name]))} to {_number(max(results[name]))}"
                print(f"  {name:46}{_number(median):>10}{ratio:8.2f}x   {spread}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(medians, indent=2))


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
