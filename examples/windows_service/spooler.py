"""Write each due report to a file. `python spooler.py TEXT` queues one."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from looper import Worker

SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    body TEXT NOT NULL,
    scheduled_at DATETIME DEFAULT CURRENT_TIMESTAMP,
    delivered_at DATETIME
);
CREATE INDEX IF NOT EXISTS due ON reports (scheduled_at, id) WHERE delivered_at IS NULL;
"""


class Spooler(Worker):
    db = "sqlite:///reports.db"
    table = "reports"

    def on_start(self):
        Path("spool").mkdir(exist_ok=True)
        print(f"Spooling to {Path('spool').resolve()} with {sys.prefix}")

    def deliver(self, report):
        Path("spool", f"{report.id}.txt").write_text(report.body, encoding="utf-8")

    def on_pause(self):
        print("Paused")

    def on_resume(self):
        print("Resumed")

    def on_stop(self):
        print("Stopped")


if __name__ == "__main__":
    with closing(sqlite3.connect("reports.db")) as database, database:
        database.executescript(SCHEMA)
        database.execute("INSERT INTO reports (body) VALUES (?)", [" ".join(sys.argv[1:])])
