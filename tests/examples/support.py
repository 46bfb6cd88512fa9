"""What the tests of the examples share."""

import sqlite3
from contextlib import closing


def never_reuses_keys(file, table):
    """Whether a SQLite table that has had a row is AUTOINCREMENT: only those get a sequence."""
    with closing(sqlite3.connect(file)) as database:
        return (table,) in database.execute("SELECT name FROM sqlite_sequence").fetchall()
